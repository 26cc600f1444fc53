//! Answers `memprof whatif`: picks the runs, replays them, and says how far the answer can be trusted.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};

use super::allocator::Settings;
use super::answer::{BestSettings, ReplayFailure, WhatIf};
use super::batch::{MAX_BATCH, Progress};
use super::batch_answer::add_largest_batch;
use super::job::{Job, Play};
use super::lane::{Failure, Outcome};
use super::tape::Tape;
use crate::analysis::findings::frame;
use crate::analysis::summary::SCHEMA_VERSION;
use crate::analysis::units::seconds;
use crate::ledger::Ledger;
use crate::model::title;

/// A search over batches covers this many processes and GPUs, those with the highest peaks.
const MAX_SEARCHED_JOBS: usize = 8;
/// The optimizer's state is made in the first step, so only the second shows the peak.
const MIN_STEPS: u32 = 2;

/// One recording of the job.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub path: &'a Path,
    /// The ledger of the whole recording, or its [`outline`](super::outline()).
    pub ledger: &'a Ledger,
    pub play: &'a Play<'a>,
    /// Its batch size, to search for the largest.
    pub batch: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Scenario {
    /// The whole card, as nvidia-smi gives it. `None` is the recorded one.
    pub capacity: Option<u64>,
    /// What replaces the `PYTORCH_ALLOC_CONF` of the recording.
    pub alloc_conf: Option<String>,
}

/// Checks `conf` as PyTorch would, and that it can be replayed.
pub fn check_alloc_conf(conf: &str) -> Result<()> {
    conf.parse::<Settings>().map(drop)
}

/// Takes one run, or two with different batches.
pub fn what_if(runs: &[Run], scenario: &Scenario, progress: &Progress) -> Result<WhatIf> {
    let is_valid = |run: &Run| run.batch.is_none_or(|it| (1..MAX_BATCH).contains(&it));
    let are_comparable = match runs {
        [_] => true,
        [Run { batch: Some(first), .. }, Run { batch: Some(second), .. }] => first != second,
        _ => false,
    };
    ensure!(
        are_comparable && runs.iter().all(is_valid),
        "give one recording, or two with their different batch sizes, as in --batch 4,7"
    );
    let jobs = runs.iter().map(|run| {
        let jobs = Job::on_gpus(run.ledger, run.play);
        jobs.with_context(|| format!("cannot replay {}", run.path.display()))
    });
    let mut jobs = jobs.collect::<Result<Vec<_>>>()?;
    let count = jobs[0].len();
    // A small job may be the first to fill its GPU, so a search over batches tries each.
    let is_paired = runs[0].batch.is_some() && jobs.iter().all(|it| it.len() == count);
    let tried = if is_paired && count <= MAX_SEARCHED_JOBS { count } else { 1 };
    for jobs in &mut jobs {
        jobs.truncate(tried);
        jobs.sort_by_key(|it| {
            (it.view.process.identity.rank, it.view.ordinal, it.view.process.first_seen)
        });
    }
    let mut answers = Vec::new();
    for _ in 0..tried {
        let subjects =
            jobs.iter_mut().zip(runs).filter_map(|(jobs, run)| Some((jobs.pop()?, run.batch)));
        answers.extend(answer(subjects.collect(), scenario, progress)?);
    }
    let mut answer = answers.into_iter().min_by_key(|it| it.largest_batch).context(
        "no request grows with the batch. Give --batch the batch size of each run, in the order of \
         the files",
    )?;
    let which = if tried == 1 { "needs the most" } else { "fills its GPU first" };
    answer.caveats.extend((count > 1).then(|| {
        format!("The recording has {count} pools on GPUs, and this is the one that {which}.")
    }));
    Ok(answer)
}

/// `subjects` are one job in each run, with its batch. `None` if it does not grow with that.
fn answer(
    subjects: Vec<(Job, Option<u64>)>,
    scenario: &Scenario,
    progress: &Progress,
) -> Result<Option<WhatIf>> {
    let given: Option<Settings> = scenario.alloc_conf.as_deref().map(str::parse).transpose()?;
    let mut tapes = Vec::new();
    for (job, batch) in subjects {
        tapes.push((Tape::open_and_replay(job, given.as_ref(), scenario.capacity)?, batch));
    }
    // The answer is about the larger of the runs that finished, or else the one that got furthest.
    tapes.sort_by_key(|((tape, _), batch)| match tape.survey.fatal {
        None => (false, u64::MAX - batch.unwrap_or(0)),
        Some(_) => (true, batch.unwrap_or(0)),
    });
    let ((tape, outcome), batch) = &tapes[0];
    let settings = given.as_ref().unwrap_or(&tape.survey.settings);
    let mut answer = describe_outcome(tape, scenario, settings, *outcome);
    if let Some(batch) = *batch {
        let other = tapes.get(1).and_then(|((tape, _), batch)| Some((tape, (*batch)?)));
        let card = tape.card(scenario.capacity);
        let grows =
            add_largest_batch(&mut answer, (tape, batch), other, (settings, card), progress)?;
        return Ok(grows.then_some(answer));
    }
    let has_no_option = scenario.capacity.is_none() && scenario.alloc_conf.is_none();
    if has_no_option || answer.failure.is_some() || answer.capacity_bytes.is_none() {
        answer.smallest_capacity_bytes = tape.smallest_capacity(settings)?;
    }
    if let Some(capacity) = answer.smallest_capacity_bytes.filter(|_| has_no_option) {
        answer.tried_settings = tape.job.has_caching_allocator();
        answer.best_settings =
            tape.best_settings(capacity)?.map(|(alloc_conf, smallest_capacity_bytes)| {
                BestSettings { alloc_conf, smallest_capacity_bytes }
            });
    }
    Ok(Some(answer))
}

fn describe_outcome(
    tape: &Tape,
    scenario: &Scenario,
    settings: &Settings,
    outcome: Outcome,
) -> WhatIf {
    let (job, survey) = (&tape.job, &tape.survey);
    let inexact_because = tape.inexact_because();
    let capacity_bytes = scenario.capacity.or(job.view.capacity());
    let caveats = [
        (
            survey.has_limit && job.view.capacity().is_none(),
            "The recording lacks its GPU's size, so the job's memory fraction is replayed as a \
             fixed number of bytes.",
        ),
        (
            job.context().is_none(),
            "The recording has no GPU counters for the process, so its context is not taken off \
             the card. That is often 300 to 800 MiB.",
        ),
        (
            survey.has_backward && survey.steps < MIN_STEPS && survey.fatal.is_none(),
            "The trace has fewer than two optimizer steps, so it may lack the peak with the \
             optimizer's state.",
        ),
        (
            outcome.has_diverged,
            "The job recovered from an OOM that does not happen here, and may then act differently.",
        ),
        (
            tape.guesses_addresses(settings),
            "This PyTorch chooses between equal free blocks by address, which the driver decides. \
             Under other settings or on another card, reserved may be off by about 1%.",
        ),
    ];
    WhatIf {
        schema_version: SCHEMA_VERSION,
        fits: match outcome.failure {
            Some(_) => Some(false),
            None => (survey.fatal.is_none() && capacity_bytes.is_some()).then_some(true),
        },
        exact: inexact_because.is_none(),
        inexact_because,
        peak_allocated_bytes: outcome.peak_allocated,
        peak_reserved_bytes: outcome.peak_reserved,
        retries: outcome.retries,
        failure: outcome.failure.map(|it| describe_failure(job.view.ledger, it)),
        largest_batch: None,
        batch: None,
        smallest_capacity_bytes: None,
        best_settings: None,
        tried_settings: false,
        capacity_bytes,
        overhead_bytes: job.overhead(),
        other_processes_bytes: if scenario.capacity.is_none() { job.used_by_others() } else { 0 },
        alloc_conf: scenario.alloc_conf.clone().or(survey.conf.clone()),
        pid: job.view.process.id.pid(),
        command: title(&job.view.process.command),
        device: job.view.name,
        steps: survey.steps,
        allocations: survey.requests,
        ends_in_oom: survey.fatal.is_some(),
        caveats: caveats.into_iter().filter(|it| it.0).map(|it| it.1.into()).collect(),
    }
}

fn describe_failure(ledger: &Ledger, failure: Failure) -> ReplayFailure {
    let site = &ledger.stacks.stack(failure.at.stack).site;
    ReplayFailure {
        seconds: seconds(failure.at.time),
        step: failure.step,
        allocation: failure.block,
        site: frame(ledger, site.frame),
        user_frame: frame(ledger, site.user_frame),
        requested_bytes: failure.requested,
        over_by_bytes: failure.shortfall,
        allocated_bytes: failure.allocated,
        reserved_bytes: failure.reserved,
    }
}
