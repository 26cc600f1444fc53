//! Turns replayed changes into the recommendations of `--optimize`, and into an OOM's fix.

use anyhow::Result;

use super::avoidable_peaks::{MIN_AVOIDABLE_BYTES, avoidable_peaks};
use super::changes::{self, ChangeKind, MIN_SAVING_DIVISOR};
use super::job::{Job, Play};
use super::oom_advice::explain_oom;
use super::savings::{Replayed, Savings};
use super::tape::Tape;
use crate::analysis::device_name::DeviceName;
use crate::analysis::findings::{Finding, Kind};
use crate::analysis::optimization::Recommendation;
use crate::ledger::Ledger;

/// Of one recording's jobs that ran out of memory, this many are replayed.
const MAX_FAILED_JOBS: usize = 8;
/// Unless recommendations are asked for, a report replays at most this many events, over all jobs.
pub(crate) const MAX_UNASKED_EVENTS: u64 = 3_000_000;
/// An estimate must save more than [`MIN_SAVING_DIVISOR`] asks, to exceed its error.
const MIN_ESTIMATE_DIVISOR: u64 = 20;
const MIN_SAVING_BYTES: u64 = 1 << 20;

/// The recommendations for one process on one device.
#[derive(Debug)]
pub(crate) struct JobAdvice {
    pub pid: u32,
    pub device: DeviceName,
    pub recommendations: Vec<Recommendation>,
}

/// Like [`advise`], for those of `all` findings that are about one of several recordings.
pub(crate) fn advise_recording(
    recording: usize,
    ledger: &Ledger,
    play: &Play,
    all: &mut Vec<Finding>,
    recommends: bool,
) -> Result<Vec<JobAdvice>> {
    let mut own = all.extract_if(.., |it| it.recording == recording).collect();
    let advice = advise(ledger, play, &mut own, recommends);
    all.extend(own.into_iter().map(|finding| Finding { recording, ..finding }));
    advice
}

/// Rewrites the fix of each fatal OOM among one recording's `findings`, and adds the avoidable peaks
/// of the jobs that failed and of the largest. With `recommends`, it also returns the recommendations
/// for those jobs, and for those that leak.
fn advise(
    ledger: &Ledger,
    play: &Play,
    findings: &mut Vec<Finding>,
    recommends: bool,
) -> Result<Vec<JobAdvice>> {
    let is_about = |finding: &Finding, job: &Job| {
        (finding.pid, finding.device) == (job.view.process.id.pid(), job.view.name)
    };
    let mut jobs: Vec<_> = Job::all(ledger, play).collect();
    let is_on_gpu = |job: &Job| job.view.name != DeviceName::Cpu;
    jobs.sort_by_key(|job| std::cmp::Reverse((is_on_gpu(job), job.has_oom(), job.peak())));
    let mut all = Vec::new();
    for (position, job) in jobs.into_iter().enumerate().take(MAX_FAILED_JOBS) {
        let leaks = findings.iter().any(|it| it.kind == Kind::LeakSuspected && is_about(it, &job));
        let has_failed = job.has_oom() && job.has_caching_allocator();
        let may_peak = position == 0 && is_on_gpu(&job) && job.peak() > MIN_AVOIDABLE_BYTES;
        if !(has_failed || may_peak || recommends && (position == 0 || leaks)) {
            continue;
        }
        if !recommends && ledger.events.saturating_mul(position as u64 + 1) > MAX_UNASKED_EVENTS {
            let ooms =
                findings.iter_mut().filter(|it| it.kind == Kind::OutOfMemory && is_about(it, &job));
            ooms.for_each(|it| it.advice += " `memprof analyze --optimize` replays this long trace, to find what gets past the failure.");
            continue;
        }
        let tape = Tape::open(job)?;
        let own: Vec<_> = findings.iter().filter(|it| is_about(it, &tape.job)).collect();
        let mut changes = changes::candidates(&tape, &own)?;
        if !recommends && tape.survey.fatal.is_none() {
            changes.retain(|it| it.explanation.is_some());
            if changes.is_empty() {
                continue;
            }
        }
        let savings = tape.savings(changes)?;
        let peaks = avoidable_peaks(&tape, &savings, &own);
        let ooms = findings
            .iter_mut()
            .filter(|it| it.kind == Kind::OutOfMemory && is_about(it, &tape.job));
        if let Some(last) = ooms.max_by(|a, b| a.seconds().total_cmp(&b.seconds())) {
            let cause = last.cause;
            explain_oom(&tape, &savings, &peaks, last);
            if last.cause != cause {
                findings.retain(|it| {
                    it.kind != Kind::FragmentationDetected || !is_about(it, &tape.job)
                });
            }
        }
        findings.extend(peaks.into_iter().map(|it| it.1));
        let view = &tape.job.view;
        let recommendations = recommendations(&tape, &savings);
        all.push(JobAdvice { pid: view.process.id.pid(), device: view.name, recommendations });
    }
    Ok(all)
}

fn recommendations(tape: &Tape, savings: &Savings) -> Vec<Recommendation> {
    let (view, is_exact) = (&tape.job.view, tape.inexact_because().is_none());
    let is_worthwhile = |it: &&Replayed| {
        let divisor = if it.change.is_estimate { MIN_ESTIMATE_DIVISOR } else { MIN_SAVING_DIVISOR };
        it.saves >= MIN_SAVING_BYTES.max(savings.peak / divisor)
    };
    let mut offered: Vec<_> = savings.changes.iter().filter(is_worthwhile).collect();
    offered.dedup_by(|later, first| {
        let is_alternative = later.change.is_alternative_to(&first.change);
        if is_alternative
            && later.saves > first.saves
            && first.change.kind != ChangeKind::SmallerBatch
        {
            *first = *later;
        }
        is_alternative
    });
    let recommend = |Replayed { change, saves, .. }: &Replayed| Recommendation {
        saves_bytes: *saves,
        is_measured: is_exact && !change.is_estimate,
        pid: view.process.id.pid(),
        device: view.name,
        site: change.site.clone(),
        action: match change.kind {
            ChangeKind::Settings => format!("{} That lowers the peak of reserved.", change.action),
            _ => change.action.clone(),
        },
    };
    offered.into_iter().map(recommend).collect()
}
