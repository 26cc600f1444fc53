//! The lines that open every report: healthy, what is wrong, or why memprof cannot tell.

use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use super::exits::{AbnormalExit, abnormal_exits, unknown_exit};
use super::findings::is_leak;
use super::format::{counted, hanging, listed, percent, place, plain, shortened, size};
use crate::analysis::{DeviceName, Finding, Heaps, Report, Summary, missing_events};

const MAX_PROBLEMS: usize = 3;
const MAX_HOLDER_CHARS: usize = 48;

/// `report` has what `summary` lacks.
pub(super) fn write_verdict(
    out: &mut Formatter,
    summary: &Summary,
    report: &Report,
) -> fmt::Result {
    let mut exits = abnormal_exits(summary, report);
    exits.retain(|it| it.is_of_job);
    let has_crash = exits.iter().any(AbnormalExit::is_crash);
    let caveats = summary.recordings.iter().flat_map(|it| &it.caveats);
    let lacks_events = missing_events(caveats).is_some();
    let (risks, others): (Vec<_>, Vec<_>) = summary.findings.iter().partition(|it| it.is_risk());

    let verdict = if !risks.is_empty() {
        let doubt = if lacks_events { " Events are missing, so there may be more." } else { "" };
        format!("{}.{doubt}", problems(&risks, &report.heaps))
    } else if has_crash && lacks_events {
        "the job failed. Events are missing, so memory may be the cause.".into()
    } else if has_crash {
        "the job failed, but no memory problem was found that explains it.".into()
    } else if lacks_events {
        "cannot tell, as events are missing.".into()
    } else if !has_enough_data(summary) {
        "cannot tell, as there is too little data.".into()
    } else {
        healthy(summary)
    };
    write!(out, "{}", hanging("Verdict: ", &verdict))?;

    if let Some(at) = report.at_seconds {
        writeln!(out, "This is the run up to {at} s, which is its end in what follows.")?;
    }
    if let Some(exit) = first_exit(&exits) {
        writeln!(out, "{exit}")?;
    } else if let Some(process) = unknown_exit(summary, report).filter(|_| risks.is_empty()) {
        writeln!(out, "Process {} ended, and its exit status is unknown.", process.pid)?;
    }
    if risks.is_empty() && !others.is_empty() {
        let text = format!("{}.", problems(&others, &report.heaps));
        write!(out, "{}", hanging("Worth a look: ", &text))?;
    }
    Ok(())
}

/// Whether each node has a recording that would show growth, and something of each GPU was read.
fn has_enough_data(summary: &Summary) -> bool {
    let with_history = summary.recordings.iter().filter(|it| it.has_history);
    let hosts: BTreeSet<_> = with_history.map(|it| &it.hostname).collect();
    summary.recordings.iter().all(|it| hosts.contains(&it.hostname))
        && summary.main_devices().any(|(_, device)| device.peak().is_some())
}

fn healthy(summary: &Summary) -> String {
    let used: BTreeSet<_> =
        summary.main_devices().map(|(process, it)| (process.recording, it.device)).collect();
    if used.iter().all(|&(_, device)| device == DeviceName::Cpu) {
        return "healthy on the host. No process was seen on a GPU.".into();
    }
    let peaks = used.iter().filter_map(|&(recording, device)| {
        let gpu = summary.recordings[recording].devices.iter().find(|it| it.device == device)?;
        let (peak, total) = gpu.peak_used_bytes.zip(gpu.total_bytes.filter(|&it| it > 0))?;
        Some((peak as f64 / total as f64, device, peak, total))
    });
    let Some((share, device, peak, total)) = peaks.max_by(|a, b| a.0.total_cmp(&b.0)) else {
        return "healthy.".into();
    };
    let subject = if used.len() > 1 { "The fullest GPU".into() } else { device.to_string() };
    format!("healthy. {subject} peaked at {} of {} ({}).", size(peak), size(total), percent(share))
}

/// The first of each kind, as in `out of memory on gpu:0 and a leak at train.py:31`.
fn problems(findings: &[&Finding], heaps: &Heaps) -> String {
    let mut kinds = BTreeSet::new();
    let firsts: Vec<_> = findings.iter().filter(|it| kinds.insert(it.name())).collect();
    let mut parts: Vec<_> = firsts.iter().take(MAX_PROBLEMS).map(|it| problem(it, heaps)).collect();
    parts.extend((firsts.len() > MAX_PROBLEMS).then(|| "more".into()));
    listed(&parts)
}

fn problem(finding: &Finding, heaps: &Heaps) -> String {
    let what = match finding.name() {
        "out_of_memory" if finding.is_risk() => "out of memory",
        "out_of_memory" => "a failed request",
        "leak_suspected" if finding.is_risk() => "a leak",
        "leak_suspected" => "a possible leak",
        "high_memory_growth" | "host_memory_growth" => "growing memory",
        "delayed_release" => "memory that is freed late",
        "fragmentation_detected" => "fragmentation",
        "idle_context" => "an idle context",
        "orphaned_process" => "an orphaned process",
        "high_memory_pressure" => "little free memory",
        "avoidable_peak" => "an avoidable peak",
        other => &other.replace('_', " "),
    };
    // The site and the holder of these are the largest, which need not be at fault.
    let is_of_device = matches!(
        finding.name(),
        "out_of_memory" | "high_memory_pressure" | "fragmentation_detected"
    );
    let frame = finding.user_frame.as_ref().or(finding.site.as_ref());
    match (heaps.held_by(finding).filter(|_| !is_of_device), frame.filter(|_| !is_of_device)) {
        (Some(path), _) => format!("{what} in `{}`", short_path(path)),
        (None, Some(frame)) => format!("{what} at {}", place(frame)),
        (None, None) if finding.device == DeviceName::Cpu && is_leak(finding) => {
            format!("{what} on the host")
        }
        (None, None) => format!("{what} on {}", finding.device),
    }
}

/// A long path loses the frames that lead to its variable.
fn short_path(path: &str) -> String {
    let variable = path.rsplit(" → ").next().filter(|_| path.chars().count() > MAX_HOLDER_CHARS);
    shortened(&plain(variable.unwrap_or(path)), MAX_HOLDER_CHARS)
}

/// The earliest crash, as the others often follow from it, or else the earliest abnormal exit.
fn first_exit(exits: &[AbnormalExit]) -> Option<String> {
    let time = |exit: &AbnormalExit| exit.process.end_seconds.unwrap_or(f64::MAX);
    let first = exits
        .iter()
        .min_by(|a, b| b.is_crash().cmp(&a.is_crash()).then(time(a).total_cmp(&time(b))))?;
    Some(match exits.len() as u64 - 1 {
        0 => format!("{first}."),
        more => format!("{first}; {} also ended abnormally.", counted(more, "other", "others")),
    })
}
