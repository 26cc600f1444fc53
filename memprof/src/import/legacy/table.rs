//! Parses CSV with any common delimiter, and with title lines above its header.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::{Map, Value};

/// Each layout has one of these columns.
pub const KEY_COLUMNS: [&str; 4] =
    ["allocator_allocated_bytes", "allocated_memory", "memory_allocated", "gpu_memory_mb"];
const MAX_LINES_TO_HEADER: usize = 50;

pub fn has_header(text: &str) -> bool {
    find_header(text).is_some()
}

/// Where the header starts, and its delimiter.
fn find_header(text: &str) -> Option<(usize, u8)> {
    let starts = text
        .split_inclusive(['\n', '\r'])
        .scan(0, |start, line| Some((std::mem::replace(start, *start + line.len()), line)));
    starts.filter(|(_, line)| !line.trim().is_empty()).take(MAX_LINES_TO_HEADER).find_map(
        |(start, line)| {
            let is_header = |&delimiter: &u8| {
                line.contains(char::from(delimiter))
                    && line
                        .split(char::from(delimiter))
                        .any(|cell| KEY_COLUMNS.contains(&&*name(cell)))
            };
            Some((start, b",;\t|".iter().copied().find(is_header)?))
        },
    )
}

pub fn parse(text: &str) -> Result<Value> {
    // Old Macs end lines with a carriage return alone.
    let text = &if text.contains('\n') { text.into() } else { text.replace('\r', "\n") };
    let (start, delimiter) = find_header(text)
        .with_context(|| format!("it has no header with one of {}", KEY_COLUMNS.join(", ")))?;
    let mut records = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(&text.as_bytes()[start..])
        .into_records();
    let mut names: Vec<_> = records.next().context("it has no header")??.iter().map(name).collect();
    while names.pop_if(|name| name.is_empty()).is_some() {}
    let mut seen = BTreeSet::new();
    if let Some(twice) = names.iter().find(|&name| !name.is_empty() && !seen.insert(name)) {
        bail!("it has two columns called {twice}. Remove one");
    }

    let (mut rows, lines_above) = (Vec::new(), text[..start].lines().count() as u64);
    for record in records {
        let record = record?;
        let line = record.position().map_or(0, csv::Position::line) + lines_above;
        let is_repeated_header =
            record.iter().map(name).zip(&names).all(|(cell, name)| cell == *name);
        if record.iter().all(|cell| cell.trim().is_empty()) || is_repeated_header {
            continue;
        }
        let has_extra = record.iter().skip(names.len()).any(|cell| !cell.trim().is_empty());
        ensure!(
            record.len() >= names.len() && !has_extra,
            "line {line} has {} cells, and the header {}. It may be cut off, or have decimal commas without quotes; save it again",
            record.len(),
            names.len()
        );
        let cells = names.iter().zip(&record).filter(|(_, cell)| !cell.trim().is_empty());
        rows.push(Value::Object(Map::from_iter(
            cells.map(|(name, cell)| (name.clone(), cell.trim().into())),
        )));
    }
    Ok(rows.into())
}

fn name(cell: &str) -> String {
    cell.trim().trim_matches('"').trim().to_lowercase().replace(' ', "_")
}
