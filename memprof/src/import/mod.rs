//! Reads the files of `gpu-memory-profiler` and `stormlog`, told apart by content, also as a
//! spreadsheet or an editor has saved them. What cannot be read exactly is refused.

mod events;
mod layouts;
mod number;
mod table;

use std::fs::{self, File};
use std::io::Read as _;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use serde_json::Value;

use crate::model::Event;

const LARGEST_FILE: u64 = 256 << 20;
const DEEPEST_NESTING: usize = 32;

/// False for a recording, and for what is better explained as a failed one.
pub fn is_text(path: &Path) -> bool {
    let mut start = Vec::new();
    let is_read = path.is_file()
        && File::open(path).and_then(|file| file.take(512).read_to_end(&mut start)).is_ok();
    let is_utf16 = start.starts_with(&[0xff, 0xfe]) || start.starts_with(&[0xfe, 0xff]);
    is_read && !start.is_empty() && (is_utf16 || !start.contains(&0))
}

pub fn may_hold_samples(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["csv", "json", "jsonl"].iter().any(|it| extension.eq_ignore_ascii_case(it)) && is_text(path)
}

/// The file that stands for a bundle or a sink, if `folder` is one.
pub fn main_file(folder: &Path) -> Option<PathBuf> {
    let named =
        ["events.json", "telemetry_timeline.json", "manifest.json"].map(|name| folder.join(name));
    let is_export = |path: &PathBuf| {
        path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"memory_profile"))
            && path.extension().is_some_and(|it| it == "json")
    };
    let exports = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path()).filter(is_export);
    named.into_iter().find(|path| path.is_file()).or_else(|| exports.max())
}

/// The events of each host in the file.
pub fn read(path: &Path) -> Result<Vec<Vec<Event>>> {
    let read = || from_bytes(path, &contents(path)?);
    read().map_err(|error| anyhow!("cannot read {}: {error:#}", path.display()))
}

/// A bundle's other files are looked for beside `path`.
pub(crate) fn from_bytes(path: &Path, bytes: &[u8]) -> Result<Vec<Vec<Event>>> {
    events::of(layouts::read(path, parse(&decode(bytes))?)?)
}

fn load(path: &Path) -> Result<Value> {
    parse(&decode(&contents(path)?))
}

fn contents(path: &Path) -> Result<Vec<u8>> {
    // A pipe in a bundle would never end.
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    ensure!(
        size <= LARGEST_FILE,
        "it has {}, and the limit for such files is 256 MiB. Split it",
        crate::model::words::size(size)
    );
    let mut bytes = Vec::new();
    file.take(LARGEST_FILE).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// As JSON, with keys in lower case. A table or JSON Lines is a list of objects.
fn parse(text: &str) -> Result<Value> {
    let is_json = text.trim_start().strip_prefix(['[', '{']).is_some_and(|rest| {
        rest.trim_start().starts_with(['[', ']', '{', '}', '"']) || !text.contains('\n')
    });
    if !is_json {
        return table::parse(text);
    }
    let values: Vec<Value> = serde_json::Deserializer::from_str(text)
        .into_iter()
        .collect::<Result<_, _>>()
        .map_err(|error| {
            if error.to_string().starts_with("recursion") {
                return anyhow!(
                    "it is nested more than {DEEPEST_NESTING} deep, which is the limit"
                );
            }
            anyhow!(
                "its JSON is {} at line {}, column {}. Export or copy it again",
                if error.is_eof() { "cut off" } else { "broken" },
                error.line(),
                error.column()
            )
        })?;
    let value = if values.len() == 1 {
        values.into_iter().next().context("it is empty")?
    } else {
        values.into()
    };
    in_lower_case(value, 0)
}

fn in_lower_case(value: Value, depth: usize) -> Result<Value> {
    if depth > DEEPEST_NESTING {
        bail!("it is nested more than {DEEPEST_NESTING} deep, which is the limit");
    }
    Ok(match value {
        Value::Array(items) => {
            items.into_iter().map(|item| in_lower_case(item, depth + 1)).collect::<Result<_>>()?
        }
        Value::Object(fields) => {
            let lowered = fields
                .into_iter()
                .map(|(key, value)| Ok((key.to_lowercase(), in_lower_case(value, depth + 1)?)));
            Value::Object(lowered.collect::<Result<_>>()?)
        }
        other => other,
    })
}

/// UTF-8 or UTF-16, or else one byte a letter.
fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.into())
            .unwrap_or_else(|_| rest.iter().copied().map(char::from).collect()),
    }
}

#[cfg(test)]
mod tests;
