//! Findings, scores and recommendations as text.

use std::fmt::{self, Display, Formatter};

use super::format::{self, UNKNOWN, counted, hanging, listed, location, plain, size, wrapped};
use super::holders::{holder_rows, write_rows};
use crate::analysis::{Finding, Heaps, Optimization, PostMortem, Summary, is_loss};
use crate::model::{Frame, Origin};

const MAX_FINDINGS: usize = 20;
const MAX_FRAMES: usize = 6;
const MAX_OOM_HOLDERS: usize = 4;
const MAX_OTHER_REMEDIES: usize = 4;
const MAX_OTHER_SITES: usize = 4;

/// The findings, the recordings' caveats, and the scores and recommendations if they were computed.
pub fn findings(summary: &Summary) -> impl Display {
    fmt::from_fn(move |out| write!(out, "{}", findings_with(summary, &Heaps::default())))
}

/// Like [`findings`], and names the variables that hold the memory.
pub fn findings_with(summary: &Summary, heaps: &Heaps) -> impl Display {
    fmt::from_fn(move |out| {
        writeln!(
            out,
            "{}",
            if summary.findings.is_empty() { "Findings: none" } else { "Findings" }
        )?;
        for finding in summary.findings.iter().take(MAX_FINDINGS) {
            let host = summary.recordings[finding.recording]
                .hostname
                .as_deref()
                .filter(|_| summary.recordings.len() > 1);
            write_finding(out, finding, host, heaps)?;
        }
        if let Some(more @ 1..) = summary.findings.len().checked_sub(MAX_FINDINGS) {
            writeln!(
                out,
                "\n  And {}. --format json lists all.",
                counted(more as u64, "less severe finding", "less severe findings")
            )?;
        }
        let mut caveats: Vec<_> = summary.recordings.iter().flat_map(|it| &it.caveats).collect();
        caveats.sort();
        caveats.dedup();
        if !caveats.is_empty() {
            writeln!(out, "\n  What the recording cannot show")?;
        }
        caveats.iter().try_for_each(|caveat| write!(out, "{}", wrapped(caveat, 4)))?;
        summary.optimization.iter().try_for_each(|it| write_optimization(out, it))
    })
}

/// One line that answers `--detect-leaks`.
pub fn leak_verdict(summary: &Summary) -> String {
    let leaks = summary.findings.iter().filter(|finding| is_leak(finding)).count();
    let has_loss = summary.recordings.iter().flat_map(|it| &it.caveats).any(is_loss);
    match leaks {
        0 if has_loss => "Leaks: cannot tell, as events are missing".into(),
        0 if summary.recordings.iter().any(|it| it.has_history) => "Leaks: none detected".into(),
        0 => "Leaks: cannot tell, as there is too little data".into(),
        _ => format!(
            "Leaks: {} detected",
            counted(leaks as u64, "potential memory leak", "potential memory leaks")
        ),
    }
}

pub(super) fn is_leak(finding: &Finding) -> bool {
    matches!(finding.name(), "leak_suspected" | "high_memory_growth" | "host_memory_growth")
}

/// As in `WARNING leak_suspected: process 4242 on gpu:0`.
pub(super) fn heading(finding: &Finding, rank: Option<u32>, host: Option<&str>) -> String {
    let cause = finding.cause_name().map(|cause| format!(" ({cause})")).unwrap_or_default();
    let severity = finding.severity.name().to_uppercase();
    format!("{severity} {}{cause}: {}", finding.name(), subject(finding, rank, host))
}

/// As in `process 4242 on gpu:0`.
pub(super) fn subject(finding: &Finding, rank: Option<u32>, host: Option<&str>) -> String {
    let host = host.map(|host| format!(" of {}", plain(host))).unwrap_or_default();
    let pids: Vec<_> = finding.pids.iter().take(4).map(u32::to_string).collect();
    let subject = match (finding.pids.len(), rank) {
        // An imported file may have no PID.
        (1, Some(rank)) if finding.pid == 0 => format!("rank {rank}"),
        (1, Some(rank)) => format!("rank {rank} (process {})", finding.pid),
        (1, _) if finding.pid == 0 => "the job".into(),
        (1, _) => format!("process {}", finding.pid),
        (2..=4, _) => format!("processes {}", pids.join(", ")),
        _ => format!("processes {}, …", pids.join(", ")),
    };
    format!("{subject} on {}{host}", finding.device)
}

pub(super) fn write_finding(
    out: &mut Formatter,
    finding: &Finding,
    host: Option<&str>,
    heaps: &Heaps,
) -> fmt::Result {
    writeln!(out, "\n  {}", heading(finding, None, host))?;
    let caller = finding.user_frame.iter().filter(|&frame| Some(frame) != finding.site.as_ref());
    for (prefix, frame) in
        finding.site.iter().map(|it| ("", it)).chain(caller.map(|it| ("from ", it)))
    {
        write_frame(out, prefix, frame)?;
    }
    write!(out, "{}", wrapped(&finding.summary, 4))?;
    write_other_sites(out, finding, 4)?;
    finding.post_mortem.iter().try_for_each(|post_mortem| write_post_mortem(out, post_mortem))?;
    match heaps.at_oom(finding).filter(|it| !it.is_empty()) {
        Some(holders) => {
            writeln!(out, "    Variables that held the most:")?;
            write_rows(out, &holder_rows(&holders[..holders.len().min(MAX_OOM_HOLDERS)]), 4)?;
        }
        None => write_holder(out, finding, heaps, 4)?,
    }
    write!(out, "{}", wrapped(&format!("Fix: {}", finding.advice), 4))?;
    let others = other_remedies(finding);
    if !others.is_empty() {
        writeln!(out, "    Other changes that get past it in a replay, cheapest first:")?;
    }
    (others.iter().take(MAX_OTHER_REMEDIES))
        .try_for_each(|it| write!(out, "{}", hanging("      - ", it)))
}

/// Names the holder, unless the summary has.
pub(super) fn write_holder(
    out: &mut Formatter,
    finding: &Finding,
    heaps: &Heaps,
    indent: usize,
) -> fmt::Result {
    let path = heaps.held_by(finding).filter(|it| !finding.summary.contains(&format!("`{it}`")));
    path.iter().try_for_each(|path| writeln!(out, "{:indent$}Held by {}", "", plain(path)))
}

/// The further lines that leak through the same holder.
pub(super) fn write_other_sites(
    out: &mut Formatter,
    finding: &Finding,
    indent: usize,
) -> fmt::Result {
    let sites = finding.evidence.get("other_sites").and_then(|it| it.as_array());
    let mut sites: Vec<_> =
        sites.into_iter().flatten().filter_map(|it| Some(plain(it.as_str()?))).collect();
    if let more @ 1.. = sites.len().saturating_sub(MAX_OTHER_SITES) {
        sites.splice(MAX_OTHER_SITES.., [format!("{more} more")]);
    }
    if sites.is_empty() {
        return Ok(());
    }
    writeln!(out, "{:indent$}Also allocated at {}", "", listed(&sites))
}

/// The changes that get past an OOM in a replay and are not in its advice, cheapest first.
pub(super) fn other_remedies(finding: &Finding) -> Vec<String> {
    let others = finding.remedies().into_iter().filter(|it| !finding.advice.contains(&it.action));
    others.map(|it| it.action + if it.is_estimate { " (An estimate.)" } else { "" }).collect()
}

pub(super) fn write_frame(out: &mut Formatter, prefix: &str, frame: &Frame) -> fmt::Result {
    writeln!(out, "    {prefix}{}", location(frame))?;
    frame
        .source
        .iter()
        .try_for_each(|source| writeln!(out, "        {}", format::shortened(&plain(source), 88)))
}

/// One part of a device at an OOM.
pub(super) struct PostMortemRow {
    pub bytes: u64,
    pub label: String,
    /// "tensors", "site" for a part of those, "cache", "library", "context", "process" or "free".
    pub kind: &'static str,
}

pub(super) fn post_mortem_rows(post_mortem: &PostMortem) -> Vec<PostMortemRow> {
    let named = |site: &Option<Frame>| site.as_ref().map_or("(no stack)".into(), location);
    let sites = post_mortem.sites.iter().take(MAX_OOM_HOLDERS).map(|it| {
        let name =
            if it.before_tracing { "allocated before tracing".into() } else { named(&it.site) };
        (Some(it.bytes), name, "site")
    });
    let libraries = post_mortem.libraries.iter().take(MAX_OOM_HOLDERS).map(|it| {
        let owner = plain(it.owner.as_deref().unwrap_or("a library"));
        (Some(it.bytes), format!("by {owner} at {}", named(&it.site)), "library")
    });
    let others = post_mortem.other_processes.iter().take(MAX_OOM_HOLDERS);
    let others = others
        .map(|it| (it.used_bytes, format!("process {}: {}", it.pid, plain(&it.title)), "process"));
    let largest_free = post_mortem
        .largest_free_block_bytes
        .map(|largest_free| format!(", in free blocks of up to {}", size(largest_free)))
        .unwrap_or_default();
    let rows = ([(post_mortem.allocated_bytes, "live tensors".into(), "tensors")]
        .into_iter()
        .chain(sites))
    .chain([(post_mortem.idle_cache_bytes, format!("idle cache{largest_free}"), "cache")])
    .chain(libraries)
    .chain([(Some(post_mortem.unattributed_bytes), "context and unattributed".into(), "context")])
    .chain(others)
    .chain([(post_mortem.free_bytes, "free".into(), "free")]);
    rows.filter_map(|(bytes, label, kind)| {
        Some(PostMortemRow { bytes: bytes.filter(|&it| it > 0)?, label, kind })
    })
    .collect()
}

fn write_post_mortem(out: &mut Formatter, post_mortem: &PostMortem) -> fmt::Result {
    writeln!(
        out,
        "    Held at {}:",
        if post_mortem.is_from_peak { "the peak" } else { "that instant" }
    )?;
    for PostMortemRow { bytes, label, kind } in post_mortem_rows(post_mortem) {
        let indent = if kind == "site" { "  " } else { "" };
        writeln!(out, "    {:>12}  {indent}{label}", size(bytes))?;
    }
    let has_python = post_mortem.stack.iter().any(Frame::is_python);
    let callers: Vec<_> = post_mortem
        .stack
        .iter()
        .filter(|it| it.is_python() == has_python && it.origin() >= Origin::Package)
        .collect();
    if callers.len() > 1 {
        writeln!(out, "    Requested by, innermost call first:")?;
        callers
            .iter()
            .take(MAX_FRAMES)
            .try_for_each(|frame| writeln!(out, "      {}", location(frame)))?;
    }
    Ok(())
}

pub(super) fn write_optimization(out: &mut Formatter, optimization: &Optimization) -> fmt::Result {
    let scores = &optimization.scores;
    writeln!(out, "\nScores")?;
    for (name, score) in [
        ("Memory efficiency", scores.memory_efficiency),
        ("Allocation pattern", scores.allocation_pattern),
        ("Peak usage", scores.peak_usage),
        ("Memory growth", scores.memory_growth),
        ("Overall", scores.overall),
    ] {
        writeln!(
            out,
            "  {name:<19}{:>7}",
            score.map_or(UNKNOWN.into(), |score| format!("{score:.1}/10"))
        )?;
    }
    writeln!(
        out,
        "\nRecommendations{}",
        if optimization.recommendations.is_empty() { ": none" } else { "" }
    )?;
    for (number, it) in (1..).zip(optimization.recommendations.iter().take(MAX_FINDINGS)) {
        let (about, label) = if it.is_measured { ("", "") } else { ("about ", " (an estimate)") };
        let site = it.site.as_ref().map(|site| format!(", at {}", location(site)));
        writeln!(
            out,
            "  {number}. Saves {about}{} on {}{label}{}",
            size(it.saves_bytes),
            it.device,
            site.unwrap_or_default()
        )?;
        write!(out, "{}", wrapped(&it.action, 5))?;
    }
    Ok(())
}
