//! One process's part of the report.

use std::fmt::{self, Formatter};

use super::format::{self, UNKNOWN, bytes, count, counted, duration, plain};
use super::holders::{place, write_holders};
use crate::analysis::{
    CallSummary, DeviceName, DeviceSummary, Distribution, Point, ProcessSummary,
};
use crate::model::Frame;

/// The points that a summary needs for its sparklines.
pub const TIMELINE_COLUMNS: usize = 48;
const COMMAND_WIDTH: usize = 80;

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

pub(super) fn write_process(out: &mut Formatter, process: &ProcessSummary) -> fmt::Result {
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
    let bounds = |spread: &Option<Distribution>, words: fn(u64) -> String| match spread {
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
