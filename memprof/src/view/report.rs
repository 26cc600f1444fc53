//! The summary of recordings, as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::breakdown;
use super::format::{self, UNKNOWN, bytes, count, counted, duration, plain};
use super::holders::{place, write_holders};
use crate::analysis::{
    CallSummary, DeviceName, DeviceSummary, NodeDevice, Point, ProcessSummary, RecordingSummary,
    Spread, Summary,
};
use crate::model::{Frame, LossReason};

/// The points that a summary needs for its sparklines.
pub const TIMELINE_COLUMNS: usize = 48;
const MOST_PROCESSES: usize = 16;
const MOST_RECORDINGS: usize = 3;
const MOST_ALERTS: usize = 12;
const MINOR_BYTES: u64 = 256 << 20;
const COMMAND_WIDTH: usize = 80;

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

pub(super) fn write_totals(out: &mut Formatter, process: &ProcessSummary) -> fmt::Result {
    let command = format::command(&process.command, COMMAND_WIDTH);
    match process.pid {
        0 => writeln!(out, "The job")?,
        pid => writeln!(out, "Process {pid}: {command}")?,
    }
    let labels = process.identity.labels();
    if labels.len() > 1 {
        writeln!(out, "  {}", plain(&labels.join(", ")))?;
    }
    let header =
        ["Device", "Allocated", "peak", "Reserved", "peak", "Used", "peak", "Allocs", "Frees"];
    write!(out, "{}", format::table(&header, &[0], process.devices.iter().map(device_row)))
}

fn write_process(out: &mut Formatter, process: &ProcessSummary) -> fmt::Result {
    writeln!(out)?;
    write_totals(out, process)?;

    let sparklines: Vec<_> = process.devices.iter().filter_map(sparkline).collect();
    if !sparklines.is_empty() {
        writeln!(out, "\n{}", sparklines.join("\n"))?;
    }
    let habits: Vec<_> = process.devices.iter().filter_map(habits).collect();
    if !habits.is_empty() {
        let header =
            ["Device", "Average", "Median size", "Largest", "Freed after, median", "longest"];
        write!(out, "\n{}", format::table(&header, &[0], habits))?;
    }
    write_holders(out, process)?;
    if !process.calls.is_empty() {
        let latency = |nanos: u64| duration(nanos as f64 / 1e9);
        let row = |call: &CallSummary| {
            vec![
                plain(&call.function),
                count(call.count),
                latency(call.median_ns),
                latency(call.p99_ns),
                latency(call.max_ns),
            ]
        };
        write!(
            out,
            "\n{}",
            format::table(
                &["Call", "Count", "Median", "p99", "Longest"],
                &[0],
                process.calls.iter().map(row)
            )
        )?;
    }
    let remarks = remarks(process);
    if !remarks.is_empty() {
        writeln!(out)?;
    }
    remarks.iter().try_for_each(|remark| writeln!(out, "  {remark}"))
}

fn device_row(device: &DeviceSummary) -> Vec<String> {
    let at_least = |value: Option<u64>| {
        if device.partial && value.is_some() {
            format!("≥ {}", bytes(value))
        } else {
            bytes(value)
        }
    };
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

/// The average of allocated, and how large and how long-lived its allocations are.
fn habits(device: &DeviceSummary) -> Option<Vec<String>> {
    let average = device.average_allocated_bytes.filter(|_| device.peak_allocated_bytes > Some(0));
    let bounds = |spread: &Option<Spread>, words: fn(u64) -> String| match spread {
        Some(spread) => [spread.median, spread.max].map(|bound| format!("≤ {}", words(bound))),
        None => [UNKNOWN.into(), UNKNOWN.into()],
    };
    let first = [device.device.to_string(), format::size(average?)];
    Some(
        [
            first,
            bounds(&device.sizes_bytes, format::size),
            bounds(&device.lifetimes_ns, |ns| duration(ns as f64 / 1e9)),
        ]
        .concat(),
    )
}

/// Of allocated if it is known, else of used.
fn sparkline(device: &DeviceSummary) -> Option<String> {
    let timeline = device.timeline.as_ref()?;
    let (label, read): (_, fn(&Point) -> _) = if device.peak_allocated_bytes > Some(0) {
        ("allocated", |point| point.allocated_bytes)
    } else {
        ("used", |point| point.used_bytes)
    };
    let values: Vec<_> = timeline
        .chunks(timeline.len().div_ceil(TIMELINE_COLUMNS).max(1))
        .map(|points| points.iter().filter_map(read).max())
        .collect();
    let highest = values.iter().copied().flatten().max()?;
    Some(format!(
        "  {:<6} {label:<9}  {}  up to {}",
        device.device,
        format::sparkline(&values),
        bytes(Some(highest))
    ))
}

fn remarks(process: &ProcessSummary) -> Vec<String> {
    let asked = |size: Option<u64>, site: &Option<Frame>| {
        let site = site.as_ref().map(|site| format!(" at {}", place(site))).unwrap_or_default();
        size.map(|size| format!("; the last asked for {}{site}", bytes(Some(size))))
            .unwrap_or_default()
    };
    let mut remarks = Vec::new();
    for device in &process.devices {
        if let Some(times @ 1..) = device.out_of_memory {
            remarks.push(format!(
                "Out of memory on {}: {}{}.",
                device.device,
                counted(times, "request", "requests"),
                asked(device.last_refused_bytes, &device.last_refused_site)
            ));
        }
        if device.peak_allocated_seconds.is_none()
            && device.peak_allocated_bytes > device.allocated_bytes
        {
            remarks.push(format!("The peak on {} came before the trace.", device.device));
        }
        if device.device == DeviceName::Cpu && device.peak_driver_bytes > Some(0) {
            remarks.push(format!(
                "Pinned host memory: {}, peak {}.",
                bytes(device.driver_bytes),
                bytes(device.peak_driver_bytes)
            ));
        } else if device.allocated_bytes.is_none() && device.peak_driver_bytes > Some(0) {
            remarks.push(format!(
                "Traced driver calls hold {} on {}, peak {}.",
                bytes(device.driver_bytes),
                device.device,
                bytes(device.peak_driver_bytes)
            ));
        }
    }
    for call in &process.calls {
        for failure in &call.failures {
            let meaning =
                failure.meaning.map(|meaning| format!(" ({meaning})")).unwrap_or_default();
            let times = counted(failure.count, "time", "times");
            remarks.push(format!(
                "{} failed {times} with error {}{meaning}{}.",
                plain(&call.function),
                failure.code,
                asked(failure.last_bytes, &failure.last_site)
            ));
        }
    }
    for (number, lack) in [
        (process.cut_stacks, "a stack that lacks its outer frames"),
        (process.missing_stacks, "no stack"),
    ] {
        if number > 0 {
            remarks.push(format!("{} had {lack}.", counted(number, "allocation", "allocations")));
        }
    }
    remarks.extend(process.notes.iter().map(|note| plain(note)));
    remarks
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
