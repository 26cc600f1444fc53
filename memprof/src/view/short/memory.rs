//! Allocated, reserved and used: in detail for one process, and as peaks for all.

use std::fmt::{self, Formatter};

use super::folding::{Usage, devices_label, processes_label};
use crate::analysis::{DeviceName, DeviceSummary, Measure, Summary};
use crate::model::title;
use crate::view::format::{self, bytes, counted, plain, shortened, size};
use crate::view::process::timeline;
use crate::view::totals::{at_least, write_process_heading};

const MAX_GROUPS: usize = 6;
const MAX_TITLE_CHARS: usize = 32;
const MAX_SPARKLINE_COLUMNS: usize = 28;

/// A row for each group of like processes.
pub(super) fn write_peaks(
    out: &mut Formatter,
    summary: &Summary,
    groups: &[Vec<Usage>],
) -> fmt::Result {
    let rows = groups.iter().take(MAX_GROUPS).map(|group| {
        let peak = |read: fn(&DeviceSummary) -> Option<u64>| {
            group.iter().filter_map(|it| read(it.device)).max()
        };
        let is_partial = group.iter().any(|it| it.device.partial);
        let program = title(std::slice::from_ref(&group[0].process.command));
        vec![
            processes_label(summary, group.iter().map(|it| it.process)),
            devices_label(group.iter().map(|it| it.device.device)),
            at_least(peak(|it| it.peak_allocated_bytes), is_partial),
            at_least(peak(|it| it.peak_reserved_bytes), is_partial),
            bytes(peak(|it| it.peak_used_bytes)),
            bytes(group[0].capacity(summary)),
            shortened(&plain(&program), MAX_TITLE_CHARS),
        ]
    });
    let header = ["", "Device", "Allocated", "Reserved", "Used", "of", ""];
    write!(out, "\nHighest peaks\n{}", format::table(&header, &[0, 1, 6], rows))?;
    match groups.len().saturating_sub(MAX_GROUPS) {
        0 => Ok(()),
        more => writeln!(out, "  And {}.", counted(more as u64, "more row", "more rows")),
    }
}

/// The three numbers of the first of `group`, each with its meaning or why it is unknown.
pub(super) fn write_numbers(
    out: &mut Formatter,
    summary: &Summary,
    group: &[Usage],
) -> fmt::Result {
    let usage @ Usage { process, device } = group[0];
    writeln!(out)?;
    if group.len() > 1 {
        let processes = processes_label(summary, group.iter().map(|it| it.process));
        let devices = devices_label(group.iter().map(|it| it.device.device));
        writeln!(out, "Alike, so shown once: {processes} on {devices}")?;
    }
    write_process_heading(out, process)?;

    let is_host = device.device == DeviceName::Cpu;
    let capacity = usage.capacity(summary).map(|it| format!(", of {}", size(it)));
    let allocated = if device.is_allocated_from_driver() { "driver calls" } else { "live tensors" };
    let used = if is_host { "resident memory" } else { "what the device charges" };
    let used = format!("{used}{}", capacity.unwrap_or_default());
    let numbers = [
        (Measure::Allocated, device.peak_allocated_bytes, device.allocated_bytes, allocated),
        (
            Measure::Reserved,
            device.peak_reserved_bytes,
            device.reserved_bytes,
            "the framework's pool",
        ),
        (Measure::Used, device.peak_used_bytes, device.used_bytes, &used),
    ];
    let recording = &summary.recordings[process.recording];
    let timeline =
        timeline(device).filter(|_| recording.started_at.is_some() || recording.has_history);
    // The host has no pool.
    let numbers = numbers.into_iter().filter(|it| !is_host || it.0 != Measure::Reserved);
    let rows = numbers.map(|(measure, peak, end, meaning)| {
        let is_partial = device.partial && measure != Measure::Used;
        let comment = match (device.unknown_reason(measure), &timeline) {
            (Some(reason), _) => format!("unknown, as {reason}"),
            (_, Some((shown, values))) if *shown == measure => {
                format!("{meaning}  {}", sparkline(values))
            }
            _ => meaning.into(),
        };
        vec![measure.name().into(), at_least(peak, is_partial), at_least(end, is_partial), comment]
    });
    let header = [&device.device.to_string(), "Peak", "At the end", ""];
    write!(out, "{}", format::table(&header, &[0, 3], rows))
}

/// Leaves out the time before the first value and after the last.
fn sparkline(values: &[Option<u64>]) -> String {
    let start = values.iter().position(Option::is_some).unwrap_or(0);
    let end = values.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let columns = values[start..end].chunks((end - start).div_ceil(MAX_SPARKLINE_COLUMNS).max(1));
    format::sparkline(&Vec::from_iter(columns.map(|it| it.iter().copied().flatten().max())))
}
