//! Adds the largest batch to an answer, and says how far it can be trusted.

use anyhow::{Result, ensure};

use super::allocator::Settings;
use super::answer::{BatchBasis, BatchSearch, WhatIf};
use super::batch::{Progress, Scalable};
use super::job::Card;
use super::tape::Tape;
use crate::model::words::{counted, percent};

/// From this share of irregular bytes on, an answer from two runs is only an estimate.
const MAX_IRREGULAR_SHARE: f64 = 0.05;

pub(super) const TWO_RUNS_ADVICE: &str = "record two steps each at two small batches, as with \
    `memprof run -o a.memprof -- COMMAND`, and run `memprof whatif a.memprof b.memprof \
    --batch 2,3`";

/// Returns false, and adds nothing, if the job's requests do not grow with the batch.
pub(super) fn add_largest_batch(
    answer: &mut WhatIf,
    (tape, batch): (&Tape, u64),
    other: Option<(&Tape, u64)>,
    (settings, card): (&Settings, Card),
    progress: &Progress,
) -> Result<bool> {
    ensure!(
        answer.capacity_bytes.is_some(),
        "the recording does not have its GPU's size. Give --capacity"
    );
    let finished = other.filter(|it| it.0.survey.fatal.is_none());
    let scalable = match finished {
        Some((other, its_batch)) => Scalable::from_two_runs(tape, batch, other, its_batch)?,
        None => Scalable::from_one_run(tape, batch),
    };
    if !scalable.grows() {
        return Ok(false);
    }
    if let Some(reason) = finished.and_then(|it| it.0.inexact_because()) {
        answer.exact = false;
        let reason = format!("in the run with the smaller batch, {reason}");
        answer.inexact_because.get_or_insert(reason);
    }
    let (basis, caveat) = basis(answer, &scalable, other);
    answer.caveats.insert(0, caveat);
    if !tape.survey.is_cached() {
        let steps = tape.survey.turns.last().map_or(0, |it| it.step.saturating_sub(1));
        let steps = counted(steps.into(), "step", "steps");
        answer.caveats.push(format!("The search over batches replays only the first {steps}."));
    }
    let largest = scalable.largest(settings, card, progress)?;
    answer.largest_batch = Some(largest.size);
    answer.batch = Some(BatchSearch {
        basis,
        recorded: batch,
        peak_allocated_bytes: largest.outcome.map(|it| it.peak_allocated),
        peak_reserved_bytes: largest.outcome.map(|it| it.peak_reserved),
        failing_below: largest.failing,
    });
    Ok(true)
}

fn basis(
    answer: &WhatIf,
    scalable: &Scalable,
    other: Option<(&Tape, u64)>,
) -> (BatchBasis, String) {
    let irregular = scalable.irregular_share();
    let estimate = |caveat: String| (BatchBasis::Estimate, caveat);
    match other {
        _ if answer.ends_in_oom => (
            BatchBasis::UpperBound,
            format!(
                "The trace ends before the job's real peak, so the largest batch may be several \
                 times smaller. For the real answer, {TWO_RUNS_ADVICE}."
            ),
        ),
        None => estimate(
            "One run does not show which tensors grow with the batch, or with its square. Record a \
             second with another batch, and give both."
                .into(),
        ),
        Some((other, batch)) if other.survey.fatal.is_some() => estimate(format!(
            "The run with a batch of {batch} ran out of memory, so only the other is used."
        )),
        Some(_) if irregular > MAX_IRREGULAR_SHARE => estimate(format!(
            "{} of the growing bytes follow no power of the batch, as with ragged inputs or wrong \
             values of --batch.",
            percent(irregular)
        )),
        Some(_) => (
            if answer.exact { BatchBasis::TwoRuns } else { BatchBasis::Estimate },
            "The largest batch is extrapolated, and fills the GPU to the brim, so leave some room."
                .into(),
        ),
    }
}
