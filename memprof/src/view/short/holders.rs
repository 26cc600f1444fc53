//! What one process's peak is made of: by role, by call site and by variable.

use std::cmp::Reverse;
use std::fmt::{self, Formatter};

use super::folding::Usage;
use crate::analysis::{DeviceSummary, HolderSummary, Holdings, Report, SiteSummary, by_model};
use crate::model::{Frame, total};
use crate::view::format::{WRAP_COLUMNS, location, place, plain, shortened, size, unbroken};
use crate::view::holders::{contents, occasion};

const MAX_ROWS: usize = 5;
/// A list gets this many rows even in a report that is too long already.
const MIN_ROWS: usize = 2;
/// A role or a holder of less than this share of them all is left out.
const MIN_SHARE: f64 = 0.01;
/// A walk that names this share of the peak stands for it, and the call sites are left out.
const MIN_SHARE_OF_PEAK: f64 = 0.9;
const MAX_ALIGNED_CHARS: usize = 60;
/// A detail is left out rather than cut to fewer characters than this.
const MIN_DETAIL_CHARS: usize = 16;

pub(super) struct Row {
    bytes: u64,
    name: String,
    detail: String,
    /// Replaces a detail that does not fit, where cutting it would lose its point.
    brief: Option<&'static str>,
}

/// Takes about `room` lines.
pub(super) fn write_holders(
    out: &mut Formatter,
    report: &Report,
    usage: Usage,
    room: usize,
) -> fmt::Result {
    let roles = roles(usage).filter(|text| text.lines().count() <= room).unwrap_or_default();
    out.write_str(&roles)?;
    let has_post_mortem = (report.findings.iter())
        .any(|it| usage.has(it) && it.is_risk() && it.post_mortem.is_some());
    if has_post_mortem {
        // The finding has named the holders.
        return Ok(());
    }

    let Usage { process, device } = usage;
    let holdings = report.heaps.device(process, device.device).map(|it| it.shown());
    let stands_for_peak = holdings.zip(device.peak_allocated_bytes).is_some_and(|(it, peak)| {
        it.walk.explained_bytes as f64 >= MIN_SHARE_OF_PEAK * peak as f64
    });
    let sites = match report.at_seconds {
        Some(at) => Some(sites(usage, &format!("{at} s"), |it| it.live_bytes)),
        None => (!stands_for_peak).then(|| sites(usage, peak_name(device), |it| it.bytes_at_peak)),
    };
    let lists = [sites, holdings.map(variables)];
    let mut lists: Vec<_> = lists.into_iter().flatten().filter(|it| !it.1.is_empty()).collect();
    // Each list has a blank line and a heading.
    let room = room - roles.lines().count();
    lists.truncate((room / (MIN_ROWS + 2)).max(1));
    let rows_each = (room / lists.len().max(1)).saturating_sub(2).clamp(MIN_ROWS, MAX_ROWS);
    lists.iter().try_for_each(|(heading, rows)| {
        writeln!(out, "\n{heading}")?;
        write_rows(out, &rows[..rows.len().min(rows_each)])
    })
}

fn roles(Usage { process, device }: Usage) -> Option<String> {
    let roles = process.training.iter().find(|it| it.device == device.device)?.inferred_peak_bytes;
    let mut parts = [
        (roles.parameters, "parameters"),
        (roles.gradients, "gradients"),
        (roles.optimizer_state, "optimizer state"),
        (roles.activations, "activations"),
        (roles.other, "other"),
        (roles.before_tracing, "from before tracing"),
    ];
    parts.sort_by_key(|part| Reverse(part.0));
    let all = total(parts.map(|part| part.0));
    let parts = parts.iter().filter(|part| matters(part.0, all));
    let parts: Vec<_> = parts.map(|(bytes, role)| format!("{role} {}", size(*bytes))).collect();
    (!parts.is_empty()).then(|| unbroken("  Peak by inferred role: ", &parts))
}

fn peak_name(device: &DeviceSummary) -> &'static str {
    if device.peak_allocated_seconds.is_some() { "the peak" } else { "the traced peak" }
}

fn sites(usage: Usage, moment: &str, bytes: fn(&SiteSummary) -> u64) -> (String, Vec<Row>) {
    let Usage { process, device } = usage;
    let sites = process.sites.iter().filter(|it| it.device == device.device && it.in_allocated);
    let rows =
        sites.map(|it| (bytes(it), Some(&it.frame), it.user_frame.as_ref(), it.before_tracing));
    (format!("Largest at {moment}, by the line that allocated it"), site_rows(rows))
}

fn variables(Holdings { held_by, walk }: &Holdings) -> (String, Vec<Row>) {
    let doubt = match (walk.is_cut, walk.was_busy) {
        (true, _) => "; the walk stopped at its limit",
        (_, true) => "; the job kept running",
        _ => "",
    };
    let named = size(walk.explained_bytes);
    let heading = format!(
        "Largest variables{} ({named} named{doubt})",
        occasion(walk).trim_start_matches(',')
    );
    (heading, variable_rows(&by_model(held_by)))
}

pub(super) fn variable_rows(holders: &[HolderSummary]) -> Vec<Row> {
    let row = |it: &HolderSummary| Row {
        bytes: it.bytes,
        name: plain(&it.path),
        detail: contents(it),
        brief: (it.graph_bytes > it.bytes / 2).then_some("mostly its graph"),
    };
    largest(holders.iter().map(row).collect())
}

/// Each site is its bytes, its frame, its user's frame, and whether it is from before tracing.
pub(super) fn site_rows<'a>(
    sites: impl Iterator<Item = (u64, Option<&'a Frame>, Option<&'a Frame>, bool)>,
) -> Vec<Row> {
    let row = |(bytes, frame, user_frame, is_older): (_, Option<&Frame>, Option<&Frame>, _)| {
        let (name, detail) = match (frame, user_frame) {
            _ if is_older => ("allocated before tracing".into(), String::new()),
            (None, _) => ("(no stack)".into(), String::new()),
            (Some(frame), Some(user)) if location(user) != location(frame) => {
                (location(frame), format!("from {}", place(user)))
            }
            (Some(frame), _) => (location(frame), plain(frame.source.as_deref().unwrap_or(""))),
        };
        Row { bytes, name, detail, brief: None }
    };
    largest(sites.map(row).collect())
}

fn largest(mut rows: Vec<Row>) -> Vec<Row> {
    let all = total(rows.iter().map(|row| row.bytes));
    rows.sort_by_key(|row| Reverse(row.bytes));
    // Where all are small, the largest still counts.
    let count = rows
        .iter()
        .enumerate()
        .take_while(|(index, row)| matters(row.bytes, all) || *index == 0 && row.bytes > 0);
    rows.truncate(count.count());
    rows
}

fn matters(bytes: u64, all: u64) -> bool {
    bytes > 0 && bytes as f64 >= MIN_SHARE * all as f64
}

pub(super) fn write_rows(out: &mut Formatter, rows: &[Row]) -> fmt::Result {
    let widths = rows.iter().map(|row| row.name.chars().count());
    let width = widths.filter(|&it| it <= MAX_ALIGNED_CHARS).max().unwrap_or(0);
    rows.iter().try_for_each(|Row { bytes, name, detail, brief }| {
        let start = format!("{:>12}  {name:<width$}  ", size(*bytes));
        let room = WRAP_COLUMNS.saturating_sub(start.chars().count());
        let detail = brief.filter(|_| detail.chars().count() > room).unwrap_or(detail);
        let detail = if room < MIN_DETAIL_CHARS { String::new() } else { shortened(detail, room) };
        writeln!(out, "{}", (start + &detail).trim_end())
    })
}
