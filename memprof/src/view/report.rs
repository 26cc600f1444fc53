//! The full text report: the verdict and the findings, and then every table.

use std::fmt::{self, Display, Formatter};

use super::breakdown::write_gpu_breakdowns;
use super::exits::{abnormal_exits, write_exits};
use super::findings::findings_with;
use super::format::{self, bytes, counted, duration, plain};
use super::jobs::write_job;
use super::process::write_process;
use super::recording::{coverage, notes, warnings};
use super::totals::write_legend;
use super::verdict::write_verdict;
use crate::analysis::{
    DeviceName, DeviceSummary, ProcessSummary, RecordingSummary, Report, Summary,
};

const MAX_PROCESSES: usize = 16;
const MAX_RECORDINGS: usize = 3;
const MAX_ALERTS: usize = 12;
const MIN_HOST_PEAK_BYTES: u64 = 256 << 20;

/// The report, without what only a [`Report`] knows.
pub fn report(summary: &Summary) -> impl Display {
    fmt::from_fn(move |out| write!(out, "{}", report_with(summary, &Report::default())))
}

pub fn full_report(report: &Report) -> impl Display {
    report_with(report, report)
}

/// `report` has what `summary` lacks.
fn report_with(summary: &Summary, report: &Report) -> impl Display {
    fmt::from_fn(move |out| {
        write_verdict(out, summary, report)?;
        write!(out, "\n{}", findings_with(summary, &report.heaps))?;
        write_exits(out, &abnormal_exits(summary, report))?;
        let count = summary.recordings.len();
        if count > MAX_RECORDINGS {
            let (processes, lost) = (
                counted(summary.processes.len() as u64, "process", "processes"),
                counted(summary.lost_events, "event", "events"),
            );
            writeln!(
                out,
                "\n{} with {processes}; {lost} lost. Analyze one recording for its full report.",
                counted(count as u64, "recording", "recordings")
            )?;
        }
        for (index, recording) in
            summary.recordings.iter().enumerate().filter(|_| count <= MAX_RECORDINGS)
        {
            let processes = summary.processes.iter().filter(|process| process.recording == index);
            write_recording(out, recording, processes.collect(), report)?;
        }
        summary.jobs.iter().try_for_each(|job| write_job(out, job, summary))
    })
}

fn write_recording(
    out: &mut Formatter,
    recording: &RecordingSummary,
    mut processes: Vec<&ProcessSummary>,
    report: &Report,
) -> fmt::Result {
    write_heading(out, recording)?;

    let total = processes.len();
    if processes.iter().any(|process| has_activity(process)) {
        processes.retain(|process| has_activity(process));
    }
    if processes.iter().any(|process| peaks(process).0 > 0) {
        processes.retain(|process| !is_minor(process));
    }
    processes.sort_by_key(|process| std::cmp::Reverse(peaks(process)));
    processes.truncate(MAX_PROCESSES);
    for process in &processes {
        write_process(out, process, report)?;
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
        write!(out, "\nGPU memory when the traced processes were last on it")?;
    }
    write_gpu_breakdowns(out, recording, &processes, report)?;
    if !recording.alerts.is_empty() {
        writeln!(out, "\nAlerts")?;
    }
    for alert in &recording.alerts[recording.alerts.len().saturating_sub(MAX_ALERTS)..] {
        writeln!(out, "  {:>9}  {}", duration(alert.seconds), alert.message)?;
    }
    write_legend(out, &processes)
}

fn write_heading(out: &mut Formatter, recording: &RecordingSummary) -> fmt::Result {
    let path = plain(recording.path.as_deref().unwrap_or_default());
    writeln!(out, "\n{path}\n{}", coverage(recording))?;
    warnings(recording).iter().try_for_each(|warning| writeln!(out, "Warning: {warning}"))?;
    notes(recording).try_for_each(|note| writeln!(out, "Note: {note}"))
}

fn has_activity(process: &ProcessSummary) -> bool {
    let is_active =
        |device: &DeviceSummary| device.device != DeviceName::Cpu || device.allocations > Some(0);
    process.devices.iter().any(is_active) || !process.calls.is_empty() || !process.notes.is_empty()
}

/// Whether a process is too small to list beside a GPU job, as a data loader's worker is.
fn is_minor(process: &ProcessSummary) -> bool {
    let is_small = |it: &DeviceSummary| {
        it.device == DeviceName::Cpu && it.peak_allocated_bytes < Some(MIN_HOST_PEAK_BYTES)
    };
    process.devices.iter().all(is_small) && process.calls.is_empty() && process.notes.is_empty()
}

/// The process's summed peaks on GPUs and on the host, which rank it in that order.
fn peaks(process: &ProcessSummary) -> (u128, u128) {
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
