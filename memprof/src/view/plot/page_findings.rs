//! The findings as the dashboard shows them, in the words of the text report.

use std::fmt;
use std::path::Path;

use serde_json::{Value, json};

use crate::analysis::{Finding, PlotData, PlotDetails, PostMortem, StackFrame, is_about};
use crate::model::Frame;
use crate::view::findings::{post_mortem_rows, subject};
use crate::view::format::quoted;
use crate::view::holders::holder_rows;
use crate::view::whatif::write_cards;

const MAX_FINDINGS: usize = 50;
/// Only this many of the OOMs have their stacks, which are the largest part of a finding.
const MAX_STACKS: usize = 8;
const MAX_FRAMES: usize = 256;
const MAX_OOM_HOLDERS: usize = 6;
/// A holder of less than the largest one's bytes divided by this is left out.
const MIN_HOLDER_DIVISOR: u64 = 500;

pub(super) fn list(data: &PlotData, details: &PlotDetails) -> Vec<Value> {
    let (summary, heaps) = (&data.summary, &details.report.heaps);
    let mut stacks = 0;
    let describe = |it: &Finding| {
        let host = summary.recordings[it.recording].hostname.as_deref();
        let process =
            summary.processes.iter().find(|own| (own.recording, own.pid) == (it.recording, it.pid));
        let frame = |frame: &Option<Frame>| frame.as_ref().map(|it| StackFrame::of(it, false));
        stacks += usize::from(it.post_mortem.is_some());
        json!({
            "severity": it.severity,
            "kind": it.name(),
            "cause": it.cause_name(),
            "subject": subject(it, process.and_then(|it| it.identity.rank), host.filter(|_| summary.recordings.len() > 1)),
            "track": data.tracks.iter().position(|track| is_about(it, track)),
            "file": match &summary.recordings[..] {
                [_] => arguments(&details.files),
                all => arguments(all[it.recording].path.as_slice()),
            },
            "summary": it.summary,
            "site": frame(&it.site),
            "caller": frame(&it.user_frame),
            "otherSites": it.evidence.get("other_sites"),
            "heldBy": heaps.held_by(it),
            "advice": it.advice,
            "oom": it.post_mortem.as_ref().map(|state| oom(it, state, details, stacks <= MAX_STACKS)),
        })
    };
    summary.findings.iter().take(MAX_FINDINGS).map(describe).collect()
}

/// The files as a command's arguments. What came through standard input cannot be read again.
pub(super) fn arguments(files: &[impl AsRef<Path>]) -> String {
    let paths = Vec::from_iter(files.iter().map(|it| quoted(&it.as_ref().to_string_lossy())));
    if paths.is_empty() || paths.iter().any(|it| it == "-") {
        "FILE".into()
    } else {
        paths.join(" ")
    }
}

fn oom(finding: &Finding, state: &PostMortem, details: &PlotDetails, has_stack: bool) -> Value {
    let holders = details.report.heaps.at_oom(finding).unwrap_or_default();
    let least = holders.first().map_or(0, |it| it.bytes / MIN_HOLDER_DIVISOR);
    let count = holders.iter().take(MAX_OOM_HOLDERS).filter(|it| it.bytes >= least).count();
    let holders = holder_rows(&holders[..count]);
    let has_python = state.stack.iter().any(Frame::is_python);
    let frames = state.stack.iter().take(if has_stack { MAX_FRAMES } else { 0 }).rev();
    let answer = details.answers.iter().find(|(recording, it)| {
        (*recording, it.pid, it.device) == (finding.recording, finding.pid, finding.device)
    });
    let cards = answer.map(|(_, answer)| {
        let text = fmt::from_fn(|out| write_cards(out, answer)).to_string();
        let doubt =
            answer.inexact_because.as_ref().map(|it| format!("This is an estimate, because {it}."));
        Vec::from_iter(text.lines().filter(|it| !it.is_empty()).map(String::from).chain(doubt))
    });
    json!({
        "seconds": state.seconds,
        "isFromPeak": state.is_from_peak,
        "parts": Vec::from_iter(post_mortem_rows(state).into_iter().map(|it| json!([it.bytes, it.label, it.kind]))),
        "holders": Vec::from_iter(holders.into_iter().map(|it| json!([it.bytes, it.path, it.contents]))),
        "stack": Vec::from_iter(frames.map(|it| StackFrame::of(it, has_python))),
        "isCut": state.stack.len() > MAX_FRAMES,
        "cards": cards,
        "changes": finding.remedies(),
    })
}
