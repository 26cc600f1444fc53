//! The table of allocated, reserved and used bytes, and its legend.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};

use strum::VariantArray as _;

use super::format::{self, UNKNOWN, bytes, count, plain};
use crate::analysis::{DeviceName, DeviceSummary, Measure, ProcessSummary, Summary};

const COMMAND_WIDTH: usize = 80;

pub(super) fn write_totals(out: &mut Formatter, process: &ProcessSummary) -> fmt::Result {
    write_process_heading(out, process)?;
    let header =
        ["Device", "Allocated", "peak", "Reserved", "peak", "Used", "peak", "Allocs", "Frees"];
    write!(out, "{}", format::table(&header, &[0], process.devices.iter().map(device_row)))
}

pub(super) fn write_process_heading(out: &mut Formatter, process: &ProcessSummary) -> fmt::Result {
    let command = format::command(&process.command, COMMAND_WIDTH);
    match process.pid {
        0 if let Some(rank) = process.identity.rank => return writeln!(out, "Rank {rank}"),
        0 => writeln!(out, "The job")?,
        pid => writeln!(out, "Process {pid}: {command}")?,
    }
    let labels = process.identity.labels();
    if labels.len() > 1 {
        writeln!(out, "  {}", plain(&labels.join(", ")))?;
    }
    Ok(())
}

/// A size, marked as a lower bound if it leaves out memory from before the trace.
pub(super) fn at_least(value: Option<u64>, is_partial: bool) -> String {
    format!("{}{}", if is_partial && value.is_some() { "≥ " } else { "" }, bytes(value))
}

fn device_row(device: &DeviceSummary) -> Vec<String> {
    let at_least = |value| at_least(value, device.partial);
    let number = |value: Option<u64>| value.map_or(UNKNOWN.into(), count);
    vec![
        device.device.to_string(),
        at_least(device.allocated_bytes),
        at_least(device.peak_allocated_bytes),
        at_least(device.reserved_bytes),
        at_least(device.peak_reserved_bytes),
        bytes(device.used_bytes),
        bytes(device.peak_used_bytes),
        number(device.allocations),
        number(device.frees),
    ]
}

/// Explains the three numbers, and gives the reason for each dash in the tables.
pub(super) fn write_legend(out: &mut Formatter, processes: &[&ProcessSummary]) -> fmt::Result {
    let devices = || processes.iter().flat_map(|process| &process.devices);
    let mut reasons: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for device in devices() {
        let is_host = device.device == DeviceName::Cpu;
        // The host's reserved bytes are always unknown, so they need no explanation.
        for &measure in Measure::VARIANTS.iter().filter(|&&it| !is_host || it != Measure::Reserved)
        {
            let Some(reason) = device.unknown_reason(measure) else { continue };
            let cells = reasons.entry(reason).or_default();
            let cell = format!("{} {}", if is_host { "cpu" } else { "gpu" }, measure.name());
            if !cells.contains(&cell) {
                cells.push(cell);
            }
        }
    }
    if processes.is_empty() {
        return Ok(());
    }
    writeln!(
        out,
        "\nAllocated is live tensors, reserved the framework's pool, used what the device charges."
    )?;
    if devices().any(|device| device.is_allocated_from_driver()) {
        writeln!(out, "Where there is no pool, allocated is what the CUDA or HIP calls hold.")?;
    }
    if devices().any(|device| device.partial) {
        writeln!(out, "≥ leaves out what was allocated before the trace began.")?;
    }
    reasons.iter().try_for_each(|(reason, cells)| {
        writeln!(out, "Unknown ({UNKNOWN}): {}, as {reason}.", cells.join(", "))
    })
}

/// The peak and the average of the process and device with the highest peak, and the duration.
pub fn peak_and_average(summary: &Summary) -> String {
    let device = summary.main_devices().map(|it| it.1).max_by_key(|device| device.peak());
    let average =
        device.and_then(|device| device.average_allocated_bytes.or(device.average_used_bytes));
    let seconds = summary.recordings.iter().map(|it| it.duration_seconds).fold(0.0, f64::max);
    format!(
        "Peak Memory: {}\nAverage Memory: {}\nDuration: {seconds:.2} seconds\n",
        bytes(device.and_then(|it| it.peak())),
        bytes(average)
    )
}
