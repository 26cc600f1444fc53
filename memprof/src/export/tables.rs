//! The samples, functions and sites tables, as CSV or JSON.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;

use super::cell::cell;
use super::options::{Options, Table};
use super::source::Source;
use crate::analysis::{AllocationStats, Detail, DeviceName, Replay, SampleRow, Summary, seconds};
use crate::model::Level;

const DEFAULT_INTERVAL_NS: u64 = 100_000_000;

#[derive(Serialize)]
struct TimelineRow {
    seconds: f64,
    timestamp: f64,
    pid: u32,
    device: DeviceName,
    allocated_bytes: Option<u64>,
    /// The peak since the previous row.
    peak_allocated_bytes: Option<u64>,
    reserved_bytes: Option<u64>,
    used_bytes: Option<u64>,
}

#[derive(Serialize)]
struct FunctionTotalsRow {
    pid: u32,
    device: DeviceName,
    kind: &'static str,
    name: String,
    file: Option<String>,
    calls: Option<u64>,
    seconds: f64,
    allocations: u64,
    allocated_bytes: u64,
    freed_bytes: u64,
    peak_bytes: u64,
    live_bytes: u64,
}

#[derive(Serialize)]
struct SiteRow {
    pid: u32,
    device: DeviceName,
    file: Option<String>,
    line: Option<u32>,
    function: Option<String>,
    source: Option<String>,
    allocations: u64,
    peak_bytes: u64,
    bytes_at_peak: u64,
    live_bytes: u64,
}

pub fn csv(source: &Source, options: &Options, out: impl Write) -> Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    match options.table {
        Table::Samples => samples(source, options, |row| Ok(writer.serialize(row)?))?,
        Table::Functions => {
            totals(source, options, cell).0.iter().try_for_each(|row| writer.serialize(row))?
        }
        Table::Sites => {
            totals(source, options, cell).1.iter().try_for_each(|row| writer.serialize(row))?
        }
    }
    Ok(writer.flush()?)
}

pub fn json(source: &Source, options: &Options, mut out: impl Write) -> Result<()> {
    let (functions, sites) = totals(source, options, str::to_owned);
    let [functions, sites] = [serde_json::to_string(&functions)?, serde_json::to_string(&sites)?];
    write!(
        out,
        "{{\"schema_version\":1,\n\"functions\":{functions},\n\"sites\":{sites},\n\"samples\":["
    )?;
    let mut separator = "";
    samples(source, options, |row| {
        writeln!(out, "{}", std::mem::replace(&mut separator, ","))?;
        Ok(serde_json::to_writer(&mut out, &row)?)
    })?;
    Ok(writeln!(out, "]}}")?)
}

fn samples(
    source: &Source,
    options: &Options,
    mut write: impl FnMut(TimelineRow) -> Result<()>,
) -> Result<()> {
    let session = source.ledger.session.as_ref();
    // An imported file has few samples, so all are kept.
    let default =
        if session.is_some_and(|it| it.imported_from.is_some() && it.level == Level::Counters) {
            1
        } else {
            DEFAULT_INTERVAL_NS
        };
    let mut replay = Replay::new(options.interval.map_or(default, |it| it.as_nanos() as u64));
    let mut write_all = |rows: Vec<SampleRow>| {
        rows.into_iter().filter(|row| options.includes(row.process)).try_for_each(|row| {
            write(TimelineRow {
                seconds: seconds(row.time),
                timestamp: seconds(session.map_or(0, |it| it.started).saturating_add(row.time)),
                pid: row.process.pid(),
                device: row.device,
                allocated_bytes: row.allocated,
                peak_allocated_bytes: row.highest_allocated,
                reserved_bytes: row.reserved,
                used_bytes: row.used,
            })
        })
    };
    source.try_play(|event| write_all(replay.apply(event)))?;
    write_all(replay.flush())
}

/// The functions and sites tables. `text` escapes each string that came from the job.
fn totals(
    source: &Source,
    options: &Options,
    text: impl Fn(&str) -> String,
) -> (Vec<FunctionTotalsRow>, Vec<SiteRow>) {
    let summary = Summary::of(None, source.ledger, Detail::default());
    let (mut functions, mut sites) = (Vec::new(), Vec::new());
    for process in
        summary.processes.iter().filter(|process| options.pid.is_none_or(|pid| pid == process.pid))
    {
        let (pid, optional_text) = (process.pid, |it: &Option<String>| it.as_deref().map(&text));
        let row = |device, kind, name: &str, seconds, memory: &AllocationStats| {
            let AllocationStats {
                allocations,
                allocated_bytes,
                freed_bytes,
                peak_bytes,
                live_bytes,
                ..
            } = *memory;
            FunctionTotalsRow {
                pid,
                device,
                kind,
                name: text(name),
                file: None,
                calls: None,
                seconds,
                allocations,
                allocated_bytes,
                freed_bytes,
                peak_bytes,
                live_bytes,
            }
        };
        for it in &process.functions {
            let name = it.function.as_deref().unwrap_or_default();
            functions.push(FunctionTotalsRow {
                file: optional_text(&it.file),
                ..row(it.device, "function", name, it.busy_seconds, &it.memory)
            });
        }
        for (range, part) in process
            .ranges
            .iter()
            .flat_map(|range| range.devices.iter().map(move |part| (range, part)))
        {
            functions.push(FunctionTotalsRow {
                calls: Some(range.calls),
                ..row(part.device, "range", &range.name, range.seconds, &part.memory)
            });
        }
        sites.extend(process.sites.iter().map(|site| SiteRow {
            pid,
            device: site.device,
            file: optional_text(&site.frame.file),
            line: site.frame.line,
            function: optional_text(&site.frame.function),
            source: optional_text(&site.frame.source),
            allocations: site.allocations,
            peak_bytes: site.peak_bytes,
            bytes_at_peak: site.bytes_at_peak,
            live_bytes: site.live_bytes,
        }));
    }
    (functions, sites)
}
