//! Turns replayed changes into the recommendations of `--optimize`, and into an OOM's fix.

use anyhow::Result;

use super::batch_answer::TWO_RUNS_ADVICE;
use super::changes::{self, ChangeKind, MIN_SAVING_DIVISOR};
use super::job::{Job, Play};
use super::savings::{Replayed, Savings};
use super::tape::Tape;
use crate::analysis::device_name::DeviceName;
use crate::analysis::findings::{Cause, Finding, Kind, Remedy};
use crate::analysis::optimization::Recommendation;
use crate::ledger::Ledger;
use crate::model::words::size;

/// Of one recording's jobs that ran out of memory, this many are replayed.
const MAX_FAILED_JOBS: usize = 8;
/// Unless recommendations are asked for, a report replays at most this many events, over all jobs.
const MAX_UNASKED_EVENTS: u64 = 3_000_000;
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

/// Rewrites the fix of each fatal OOM among one recording's `findings`. With `recommends`, it also
/// returns the recommendations for the jobs that failed, the largest job, and those that leak.
pub(crate) fn advise(
    ledger: &Ledger,
    play: &Play,
    findings: &mut [&mut Finding],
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
        if !has_failed && !(recommends && (position == 0 || leaks)) {
            continue;
        }
        if !recommends && ledger.events.saturating_mul(position as u64 + 1) > MAX_UNASKED_EVENTS {
            let ooms =
                findings.iter_mut().filter(|it| it.kind == Kind::OutOfMemory && is_about(it, &job));
            ooms.for_each(|it| it.advice += " `memprof analyze --optimize` replays this long trace, to find what gets past the failure.");
            continue;
        }
        let tape = Tape::open(job)?;
        if !recommends && tape.survey.fatal.is_none() {
            continue;
        }
        let own: Vec<_> =
            findings.iter().map(|it| &**it).filter(|it| is_about(it, &tape.job)).collect();
        let savings = tape.savings(changes::candidates(&tape, &own))?;
        let leak = own.iter().find(|it| it.kind == Kind::LeakSuspected && it.is_risk());
        let leak_advice = leak.map(|it| it.advice.clone());
        let ooms = findings
            .iter_mut()
            .filter(|it| it.kind == Kind::OutOfMemory && is_about(it, &tape.job));
        if let Some(last) = ooms.max_by(|a, b| a.seconds().total_cmp(&b.seconds())) {
            explain_oom(&tape, &savings, leak_advice, last);
        }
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

fn explain_oom(tape: &Tape, savings: &Savings, leak_advice: Option<String>, finding: &mut Finding) {
    let (Some(oom), Some(failure)) = (tape.survey.fatal, savings.baseline.failure) else { return };
    // A replay that fails elsewhere does not explain this OOM.
    if failure.block != Some(oom.block) || finding.cause == Some(Cause::OversizedRequest) {
        return;
    }
    let is_exact = tape.inexact_because().is_none();
    let about = match is_exact {
        _ if !tape.is_room_known() => "at most ",
        true => "",
        false => "about ",
    };
    finding.summary +=
        &format!(" The job was {about}{} over at that request.", size(failure.shortfall));
    let is_in_first_step = tape.job.trains() && oom.step <= 1;
    let mut helpful: Vec<_> = savings.changes.iter().filter(|it| it.fits).collect();
    if helpful.iter().any(|it| it.completes == Some(true)) {
        helpful.retain(|it| it.completes == Some(true));
    }
    helpful.dedup_by(|later, first| later.change.is_alternative_to(&first.change));
    let needs_two_runs =
        |it: &Replayed| it.change.kind == ChangeKind::SmallerBatch && is_in_first_step;
    let remedy = |&replayed: &&Replayed| Remedy {
        kind: <&str>::from(replayed.change.kind).into(),
        action: if needs_two_runs(replayed) {
            format!(
                "Use a smaller batch, and accumulate gradients. The job died in its first step, so \
                 this trace cannot show which batch fits. To find out, {TWO_RUNS_ADVICE}."
            )
        } else {
            replayed.change.action.clone()
        },
        saves_bytes: replayed.saves,
        is_estimate: replayed.change.is_estimate || !is_exact,
    };
    let remedies: Vec<Remedy> = helpful.iter().map(remedy).collect();
    finding.set_replay(failure.shortfall, &remedies);
    // Any other cause has a cheaper fix outside the job's tensors.
    if !matches!(finding.cause, Some(Cause::LiveTensors | Cause::Fragmentation)) {
        return;
    }
    let stops_leak = helpful.first().is_some_and(|it| it.change.kind == ChangeKind::DropRetained);
    finding.advice = match (helpful.first().zip(remedies.first()), leak_advice) {
        (_, Some(advice)) if !stops_leak => {
            format!("Stop the leak, since any other change only puts the failure off. {advice}")
        }
        (Some((first, remedy)), _) if needs_two_runs(first) => remedy.action.clone(),
        (Some((first, remedy)), _) => format!(
            "{} With that, {} gets past the failure{}.",
            remedy.action,
            if remedy.is_estimate { "an estimated replay" } else { "a replay" },
            match first.completes {
                Some(true) if is_in_first_step =>
                    ", with room for an optimizer's state. The job died in its first step, and may need more",
                Some(false) if is_in_first_step =>
                    ", but the optimizer's state probably needs a second change",
                Some(true) => ", and through the rest of the step if that is like the last one",
                Some(false) => ", but the rest of the step probably needs a second change",
                None if is_in_first_step =>
                    ". The job died in its first step, and may need more later",
                None => ". The trace does not show what comes after it",
            }
        ),
        (None, _) => "Free what is no longer needed, combine the changes that `memprof analyze \
                      --optimize` lists, or use a larger GPU: no single change that memprof \
                      replays gets past the failure."
            .into(),
    };
}
