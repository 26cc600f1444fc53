//! The findings, each in a few lines.

use std::fmt::{self, Formatter};

use super::folding::{ProcessFinding, devices_label, fold_findings, processes_label};
use super::holders::{site_rows, variable_rows, write_rows};
use crate::analysis::{Cause, Finding, Heaps, Kind, PostMortem, Report};
use crate::model::Frame;
use crate::model::words::process_name;
use crate::view::findings::{heading, other_remedies, write_holder, write_other_sites};
use crate::view::format::{
    WRAP_COLUMNS, count, hanging, listed, location, place, plain, shortened, size, unbroken,
    wrapped,
};
use crate::view::jobs;

/// This many findings are always shown in full.
const MIN_SHOWN: usize = 3;
/// Further ones are shown while the findings stay within this many lines, and then only named.
const MAX_LINES: usize = 28;
const MAX_NAMED: usize = 6;
const MAX_JOBS: usize = 3;
const MAX_OOM_HOLDERS: usize = 3;
const MAX_OOM_NEIGHBOURS: usize = 2;
const MAX_OTHER_REMEDIES: usize = 2;

pub(super) fn write_findings(out: &mut Formatter, report: &Report) -> fmt::Result {
    let mut groups = fold_findings(report);
    // An OOM has said all of the fault that it leads with.
    let is_told = |fault: &Finding| {
        let repeats = |oom: &Finding| {
            (oom.cause, oom.pid, oom.device)
                == (Some(Cause::Fragmentation), fault.pid, fault.device)
                && fault.kind == Kind::FragmentationDetected
        };
        report.findings.iter().any(|it| it.is_risk() && (it.leads_with(fault) || repeats(it)))
    };
    groups.retain(|group| !group.iter().all(|it| is_told(it.finding)));
    let (mut lines, mut shown) = (0, 0);
    let max_remedies = if groups.len() < MIN_SHOWN { MAX_OTHER_REMEDIES } else { 1 };
    for group in &groups {
        let previous = groups[..shown].last().map(|group| group[0].finding);
        let text = fmt::from_fn(|out| write_finding(out, report, group, previous, max_remedies));
        let text = text.to_string();
        lines += text.lines().count();
        if shown >= MIN_SHOWN && lines > MAX_LINES {
            break;
        }
        out.write_str(&text)?;
        shown += 1;
    }
    if let rest @ [_, ..] = &groups[shown..] {
        let names = rest.iter().take(MAX_NAMED).map(|group| {
            let finding = group[0].finding;
            let frame = finding.user_frame.as_ref().or(finding.site.as_ref());
            let at =
                frame.map_or(format!("on {}", finding.device), |it| format!("at {}", place(it)));
            format!("{} {at}", finding.name())
        });
        let names: Vec<_> =
            names.chain((rest.len() > MAX_NAMED).then(|| "others".into())).collect();
        let text = format!("And {} more: {}.", count(rest.len() as u64), listed(&names));
        write!(out, "\n{}", wrapped(&text, 0))?;
    }
    let failed = report.jobs.iter().filter(|job| job.first_out_of_memory.is_some());
    failed
        .take(MAX_JOBS)
        .try_for_each(|job| write!(out, "\n{}", wrapped(&jobs::notes(job).join(" "), 0)))
}

/// The first of `group` speaks for the others.
fn write_finding(
    out: &mut Formatter,
    report: &Report,
    group: &[ProcessFinding],
    previous: Option<&Finding>,
    max_remedies: usize,
) -> fmt::Result {
    let ProcessFinding { finding, process } = group[0];
    let host = report.recordings[finding.recording].hostname.as_deref();
    let rank = process.and_then(|it| it.identity.rank).filter(|_| finding.pids.len() == 1);
    let heading = heading(finding, rank, host.filter(|_| report.recordings.len() > 1));
    writeln!(out, "\n{heading}{}", likewise(report, group))?;
    if let Some(fault) = report.findings.iter().find(|it| finding.leads_with(it)) {
        let cause = fault.cause_name().map(|it| format!(" ({it})")).unwrap_or_default();
        writeln!(out, "  Explained by {}{cause}", fault.name())?;
    }

    let caller = finding.user_frame.as_ref().filter(|&it| Some(it) != finding.site.as_ref());
    if finding.is_risk() {
        finding.site.iter().try_for_each(|frame| write_frame(out, "", frame))?;
        // Under a trainer, every site is reached from the same line.
        let caller =
            caller.filter(|&it| previous.and_then(|it| it.user_frame.as_ref()) != Some(it));
        caller.iter().try_for_each(|frame| write_frame(out, "from ", frame))?;
    } else if let Some(frame) = caller.or(finding.site.as_ref()) {
        let source = frame.source.as_deref().map(|it| format!(":  {}", plain(it)));
        let line = format!("  {}{}", location(frame), source.unwrap_or_default());
        writeln!(out, "{}", shortened(&line, WRAP_COLUMNS))?;
    }
    write!(out, "{}", wrapped(&finding.summary, 2))?;
    write_other_sites(out, finding, 2)?;
    match &finding.post_mortem {
        Some(state) if finding.is_risk() => write_post_mortem(out, finding, state, &report.heaps)?,
        Some(_) => {}
        None => write_holder(out, finding, &report.heaps, 2)?,
    }
    write!(out, "{}", hanging("  Fix: ", &finding.advice))?;
    let others = other_remedies(finding).into_iter().filter(|_| finding.is_risk());
    others.take(max_remedies).try_for_each(|it| write!(out, "{}", hanging("  Or:  ", &it)))
}

/// Names the others of a group, as the end of its heading.
fn likewise(report: &Report, group: &[ProcessFinding]) -> String {
    let identity = |it: &ProcessFinding| {
        (
            &report.recordings[it.finding.recording].hostname,
            it.finding.pid,
            it.process.map(|it| it.identity.rank),
        )
    };
    let (same, others): (Vec<&ProcessFinding>, Vec<_>) =
        group[1..].iter().partition(|it| identity(it) == identity(&group[0]));
    let devices =
        same.iter().map(|it| it.finding.device).filter(|&it| it != group[0].finding.device);
    let processes: Option<Vec<_>> = others.iter().map(|it| it.process).collect();
    let processes = match processes {
        Some(processes) if processes.is_empty() => String::new(),
        Some(processes) => processes_label(report, processes),
        None => format!("{} more", count(others.len() as u64)),
    };
    let mut labels = vec![devices_label(devices), processes];
    labels.retain(|label| !label.is_empty());
    if labels.is_empty() { String::new() } else { format!("; likewise {}", listed(&labels)) }
}

/// A frame and its source, on one line where both fit.
fn write_frame(out: &mut Formatter, prefix: &str, frame: &Frame) -> fmt::Result {
    let heading = format!("  {prefix}{}", location(frame));
    let Some(source) = frame.source.as_deref().map(plain) else {
        return writeln!(out, "{heading}");
    };
    let line = format!("{heading}:  {source}");
    if line.chars().count() <= WRAP_COLUMNS {
        return writeln!(out, "{line}");
    }
    writeln!(out, "{heading}:\n      {}", shortened(&source, WRAP_COLUMNS - 6))
}

/// How the device was shared out, and then the largest holders of the live tensors.
fn write_post_mortem(
    out: &mut Formatter,
    finding: &Finding,
    state: &PostMortem,
    heaps: &Heaps,
) -> fmt::Result {
    let libraries = state
        .libraries
        .iter()
        .take(MAX_OOM_NEIGHBOURS)
        .map(|it| (plain(it.owner.as_deref().unwrap_or("a library")), Some(it.bytes)));
    let others = state
        .other_processes
        .iter()
        .take(MAX_OOM_NEIGHBOURS)
        .map(|it| (process_name(it.pid, &plain(&it.title)), it.used_bytes));
    let unlisted = (state.libraries.iter().skip(MAX_OOM_NEIGHBOURS).map(|it| it.bytes))
        .chain(state.other_processes.iter().skip(MAX_OOM_NEIGHBOURS).filter_map(|it| it.used_bytes))
        .fold(state.unattributed_bytes, u64::saturating_add);
    let pool =
        [("tensors".into(), state.allocated_bytes), ("cache".into(), state.idle_cache_bytes)];
    let parts = (pool.into_iter().chain(libraries).chain(others))
        .chain([("context and other".into(), Some(unlisted)), ("free".into(), state.free_bytes)])
        .filter_map(|(label, bytes): (String, _)| {
            Some(format!("{label} {}", size(bytes.filter(|&it| it > 0)?)))
        });
    let parts: Vec<_> = parts.collect();
    if !parts.is_empty() {
        let label = if state.is_from_peak { "  At the peak: " } else { "  At the OOM: " };
        write!(out, "{}", unbroken(label, &parts))?;
    }
    let rows = match heaps.at_oom(finding).filter(|it| !it.is_empty()) {
        Some(holders) => variable_rows(holders),
        None => site_rows(
            state.sites.iter().map(|it| (it.bytes, it.site.as_ref(), None, it.before_tracing)),
        ),
    };
    write_rows(out, &rows[..rows.len().min(MAX_OOM_HOLDERS)])
}
