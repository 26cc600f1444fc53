//! What limits a report: lost events at its top, and the caveats at its end.

use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use super::folding::Usage;
use crate::analysis::{Report, Summary};
use crate::view::format::{count, counted, duration, hanging, plain, quoted};
use crate::view::holders::failure_note;
use crate::view::recording;

/// Many recordings can each have their own. The caveats, which are never cut, cover the rest.
const MAX_WARNINGS: usize = 8;
const MAX_NOTES: usize = 6;

pub(super) fn write_warnings(out: &mut Formatter, summary: &Summary) -> fmt::Result {
    let warnings = summary.recordings.iter().flat_map(|recording| {
        let path = recording.path.as_deref().filter(|_| summary.recordings.len() > 1);
        let path = path.map(|it| format!("{}: ", plain(it))).unwrap_or_default();
        recording::warnings(recording).into_iter().map(move |text| format!("{path}{text}"))
    });
    let warnings = at_most(MAX_WARNINGS, warnings.collect());
    warnings.iter().try_for_each(|warning| writeln!(out, "Warning: {warning}"))
}

/// `main` is the usage that the report describes.
pub(super) fn write_footer(
    out: &mut Formatter,
    report: &Report,
    main: Option<Usage>,
) -> fmt::Result {
    let recordings = &report.recordings;
    let caveats: BTreeSet<_> =
        recordings.iter().flat_map(|it| it.caveats.iter().copied()).collect();
    let of_processes = report.processes.iter().flat_map(|it| &it.notes).map(|note| plain(note));
    let mut seen = BTreeSet::new();
    let notes = (main.into_iter().flat_map(|usage| usage_notes(report, usage)))
        .chain(recordings.iter().flat_map(recording::notes))
        .chain(of_processes)
        .chain(first_alert(report))
        .filter(|note| seen.insert(note.clone()));
    let notes = at_most(MAX_NOTES, notes.collect());

    writeln!(out)?;
    for note in caveats.into_iter().chain(notes.iter().map(String::as_str)) {
        write!(out, "{}", hanging("Note: ", note))?;
    }
    let is_one_file =
        recordings.iter().all(|it| it.path == recordings[0].path && it.imported_from.is_some());
    match &recordings[..] {
        [only] => writeln!(out, "{}.", recording::coverage(only))?,
        [first, ..] if is_one_file => {
            let processes = counted(report.processes.len() as u64, "process", "processes");
            writeln!(
                out,
                "{processes} from {}.",
                plain(first.imported_from.as_deref().unwrap_or("one file"))
            )?
        }
        all => writeln!(
            out,
            "{} with {}; {} lost.",
            counted(all.len() as u64, "recording", "recordings"),
            counted(report.processes.len() as u64, "process", "processes"),
            counted(report.lost_events, "event", "events")
        )?,
    }
    let path = recordings
        .first()
        .and_then(|it| it.path.as_deref())
        .filter(|_| recordings.len() == 1 || is_one_file);
    let at = report.at_seconds.map(|it| format!(" --at {it}")).unwrap_or_default();
    let files = path.map_or("FILE...".into(), quoted);
    writeln!(out, "For every table: memprof analyze --full {files}{at}")
}

fn usage_notes(report: &Report, Usage { process, device }: Usage) -> Vec<String> {
    let is_peak_older = device.peak_allocated_seconds.is_none()
        && device.peak_allocated_bytes > device.allocated_bytes;
    let notes = [
        device.partial.then(|| "≥ leaves out what was allocated before the trace began.".into()),
        is_peak_older.then(|| format!("The peak on {} came before the trace.", device.device)),
        failure_note(&report.heaps, process, report.lists_tensors),
    ];
    notes.into_iter().flatten().collect()
}

/// An alert can be the only sign that a threshold was crossed.
fn first_alert(summary: &Summary) -> Option<String> {
    let alerts = summary.recordings.iter().flat_map(|it| &it.alerts);
    let first =
        alerts.clone().next().filter(|_| !summary.findings.iter().any(|it| it.is_risk()))?;
    let number = counted(alerts.count() as u64, "alert", "alerts");
    Some(format!("{number}, the first at {}: {}.", duration(first.seconds), first.message))
}

fn at_most(max: usize, mut lines: Vec<String>) -> Vec<String> {
    if let more @ 2.. = lines.len().saturating_sub(max) {
        lines.truncate(max);
        lines.push(format!("{} more like these. --format json lists all.", count(more as u64)));
    }
    lines
}
