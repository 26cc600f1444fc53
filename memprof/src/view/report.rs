//! The summary of recordings, as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::breakdown;
use super::format::{self, UNKNOWN, bytes, counted, duration, plain};
use super::process::write_process;
use crate::analysis::{
    DeviceName, DeviceSummary, NodeDevice, ProcessSummary, RecordingSummary, Summary,
};
use crate::model::LossReason;

const MOST_PROCESSES: usize = 16;
const MOST_RECORDINGS: usize = 3;
const MOST_ALERTS: usize = 12;
const MINOR_BYTES: u64 = 256 << 20;

pub fn report(summary: &Summary) -> impl Display {
    fmt::from_fn(move |out| {
        let count = summary.recordings.len();
        if count > MOST_RECORDINGS {
            let (processes, lost) = (
                counted(summary.processes.len() as u64, "process", "processes"),
                counted(summary.lost_events, "event", "events"),
            );
            writeln!(
                out,
                "{} with {processes}; {lost} lost. Analyze one alone to see it in full.",
                counted(count as u64, "recording", "recordings")
            )?;
        }
        for (index, recording) in
            summary.recordings.iter().enumerate().filter(|_| count <= MOST_RECORDINGS)
        {
            if index > 0 {
                writeln!(out)?;
            }
            let processes = summary.processes.iter().filter(|process| process.recording == index);
            write_recording(out, recording, processes.collect())?;
        }
        summary.jobs.iter().try_for_each(|job| super::jobs::write_job(out, job))?;
        write!(out, "\n{}", super::findings(summary))
    })
}

fn write_recording(
    out: &mut Formatter,
    recording: &RecordingSummary,
    mut processes: Vec<&ProcessSummary>,
) -> fmt::Result {
    write_heading(out, recording)?;

    let total = processes.len();
    if processes.iter().any(|process| is_of_interest(process)) {
        processes.retain(|process| is_of_interest(process));
    }
    if processes.iter().any(|process| weight(process).0 > 0) {
        processes.retain(|process| !is_minor(process));
    }
    processes.sort_by_key(|process| std::cmp::Reverse(weight(process)));
    processes.truncate(MOST_PROCESSES);
    for process in &processes {
        write_process(out, process)?;
    }
    match total - processes.len() {
        _ if total == 0 => writeln!(out, "\nNo process used a GPU or a framework's allocator.")?,
        0 => {}
        more => writeln!(
            out,
            "\nNot shown: {} with less memory, or none on a GPU. --format json lists all.",
            counted(more as u64, "process", "processes")
        )?,
    }

    writeln!(out, "\nWhole node, when the recording ended")?;
    let rows = recording.devices.iter().map(|device| {
        let name = device.name.as_deref().map(plain).unwrap_or_default();
        vec![
            device.device.to_string(),
            bytes(device.used_bytes),
            bytes(device.peak_used_bytes),
            bytes(device.total_bytes),
            name,
        ]
    });
    write!(out, "{}", format::table(&["Device", "Used", "peak", "Total", ""], &[0, 4], rows))?;
    if recording
        .devices
        .iter()
        .any(|it| it.ledger.as_ref().is_some_and(|it| !it.processes.is_empty()))
    {
        write!(out, "\nAs the traced processes last held it")?;
    }
    write_cards(out, recording, &processes)?;
    if !recording.alerts.is_empty() {
        writeln!(out, "\nAlerts")?;
    }
    for alert in &recording.alerts[recording.alerts.len().saturating_sub(MOST_ALERTS)..] {
        writeln!(out, "  {:>9}  {}", duration(alert.seconds), alert.message)?;
    }
    write_unknowns(out, &processes)
}

/// Of the GPUs that one of `processes` is on.
pub(super) fn write_cards(
    out: &mut Formatter,
    recording: &RecordingSummary,
    processes: &[&ProcessSummary],
) -> fmt::Result {
    for NodeDevice { device, ledger, .. } in &recording.devices {
        let on_device = |pid| {
            let process = processes.iter().find(|process| process.pid == pid)?;
            process.devices.iter().find(|own| own.device == *device)
        };
        if let Some(card) =
            ledger.as_ref().filter(|it| it.processes.iter().any(|it| on_device(it.pid).is_some()))
        {
            write!(
                out,
                "\n{}",
                breakdown::card(*device, card, |pid| on_device(pid)?.breakdown.as_ref())
            )?;
        }
    }
    Ok(())
}

fn write_heading(out: &mut Formatter, recording: &RecordingSummary) -> fmt::Result {
    let level = match &recording.imported_from {
        Some(layout) => format!("from {}", plain(layout)),
        None => format!("at level {}", recording.level.map_or(UNKNOWN, |level| level.name())),
    };
    let host =
        recording.hostname.as_deref().map(|it| format!(" on {}", plain(it))).unwrap_or_default();
    let (time, events) =
        (duration(recording.duration_seconds), counted(recording.events, "event", "events"));
    let lost = if recording.lost_events.is_empty() { ", none lost" } else { "" };
    writeln!(
        out,
        "{}\n{time}{host} {level}: {events}{lost}",
        plain(recording.path.as_deref().unwrap_or_default())
    )?;

    for (reason, &number) in &recording.lost_events {
        let cause = match reason {
            LossReason::RingFull => "the ring buffer was full. A larger --ring-size prevents that",
            LossReason::CallTableFull => "the kernel could not keep a call's arguments",
            LossReason::Unreadable => "a call's results were swapped out",
            LossReason::NotWritten => {
                "the disk was full or too slow. Record to another with --output"
            }
        };
        writeln!(
            out,
            "Warning: {} lost, so counts and peaks may be too low: {cause}.",
            counted(number, "event was", "events were")
        )?;
    }
    if !recording.closed {
        writeln!(
            out,
            "Warning: the recording was not closed. memprof was killed, ran out of disk, or is still at work."
        )?;
    }
    recording.notes.iter().try_for_each(|note| writeln!(out, "Note: {}", plain(note)))
}

fn is_of_interest(process: &ProcessSummary) -> bool {
    let is_active =
        |device: &DeviceSummary| device.device != DeviceName::Cpu || device.allocations > Some(0);
    process.devices.iter().any(is_active) || !process.calls.is_empty() || !process.notes.is_empty()
}

/// Beside a job on a GPU, such as one of its data loader's workers.
fn is_minor(process: &ProcessSummary) -> bool {
    let is_small = |it: &DeviceSummary| {
        it.device == DeviceName::Cpu && it.peak_allocated_bytes < Some(MINOR_BYTES)
    };
    process.devices.iter().all(is_small) && process.calls.is_empty() && process.notes.is_empty()
}

/// GPU memory first, then host memory.
fn weight(process: &ProcessSummary) -> (u128, u128) {
    let peak = |is_host| {
        let devices =
            process.devices.iter().filter(|device| (device.device == DeviceName::Cpu) == is_host);
        devices
            .filter_map(|device| device.peak_used_bytes.max(device.peak_allocated_bytes))
            .map(u128::from)
            .sum()
    };
    (peak(false), peak(true))
}

/// The key to the tables' dashes.
pub(super) fn write_unknowns(out: &mut Formatter, processes: &[&ProcessSummary]) -> fmt::Result {
    let devices = || processes.iter().flat_map(|process| &process.devices);
    let mut reasons: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for device in devices() {
        for (&number, &reason) in device
            .unknown
            .iter()
            .filter(|&(&number, _)| (device.device, number) != (DeviceName::Cpu, "reserved"))
        {
            let cells = reasons.entry(reason).or_default();
            let cell = format!(
                "{} {number}",
                if device.device == DeviceName::Cpu { "cpu" } else { "gpu" }
            );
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
    if devices().any(|device| device.allocated_from == Some("driver")) {
        writeln!(out, "Where there is no pool, allocated is what the CUDA or HIP calls hold.")?;
    }
    if devices().any(|device| device.partial) {
        writeln!(out, "≥ leaves out what was allocated before the trace began.")?;
    }
    reasons.iter().try_for_each(|(reason, cells)| {
        writeln!(out, "Unknown ({UNKNOWN}): {}, as {reason}.", cells.join(", "))
    })
}
