//! One device's allocated memory through the training loop: by phase, by step, and by role.

use serde::{Serialize, Serializer};

use super::attribution::AllocationStats;
use super::device_name::DeviceName;
use super::device_view::BlockSet;
use super::units::seconds;
use crate::ledger::{AttributionKey, AttributionStats, Phase, Process, Roles};

const EVALUATION: &str = "evaluation";

#[derive(Debug, Serialize)]
pub struct TrainingSummary {
    pub device: DeviceName,
    /// The allocated peak by role. Roles are inferred from phase and lifetime.
    pub inferred_peak_bytes: Roles,
    /// [`Phase`] has no evaluation, so here that counts as forward passes and data loading.
    pub phases: Vec<PhaseSummary>,
    pub steps: Vec<StepSummary>,
}

#[derive(Debug, Serialize)]
pub struct PhaseSummary {
    pub phase: Phase,
    #[serde(flatten)]
    pub memory: AllocationStats,
    pub bytes_at_peak: u64,
}

/// A row of a report's phases, among which evaluation is one.
#[derive(Debug, Serialize)]
pub(crate) struct PhaseRow {
    /// `None` is evaluation.
    #[serde(serialize_with = "serialize_phase")]
    pub phase: Option<Phase>,
    #[serde(flatten)]
    pub memory: AllocationStats,
    pub bytes_at_peak: u64,
}

/// Step 0 is the setup. In a long run, one entry covers several steps. Evaluation is left out.
#[derive(Debug, Serialize)]
pub struct StepSummary {
    pub step: u32,
    pub last_step: u32,
    pub seconds: f64,
    pub allocated_bytes: u64,
    pub peak_total_bytes: u64,
    pub end_total_bytes: u64,
}

impl PhaseRow {
    pub fn name(&self) -> &'static str {
        self.phase.map_or(EVALUATION, Phase::name)
    }
}

fn serialize_phase<S: Serializer>(phase: &Option<Phase>, serializer: S) -> Result<S::Ok, S::Error> {
    match phase {
        Some(phase) => phase.serialize(serializer),
        None => serializer.serialize_str(EVALUATION),
    }
}

/// The phases with evaluation as one of them, or `None` if there was none.
pub(super) fn phases_with_evaluation(process: &Process, set: &BlockSet) -> Option<Vec<PhaseRow>> {
    let attribution = Some(set.attribution).filter(|_| set.is_allocated)?;
    let split = attribution.split_evaluation(&process.training)?;
    let phases = split.phases.into_iter().map(|(phase, stats)| (Some(phase), stats));
    let row = |(phase, stats): (_, AttributionStats)| PhaseRow {
        phase,
        memory: stats.into(),
        bytes_at_peak: stats.at_peak,
    };
    Some(phases.chain([(None, split.evaluation)]).map(row).collect())
}

/// `None` unless the job has a training loop.
pub(super) fn summarize_training(process: &Process, set: &BlockSet) -> Option<TrainingSummary> {
    let training = &process.training;
    let attribution = Some(set.attribution).filter(|_| set.is_allocated && training.has_loop)?;
    let phase = |(key, stats): (&AttributionKey, AttributionStats)| match *key {
        AttributionKey::Phase(phase) => {
            Some(PhaseSummary { phase, memory: stats.into(), bytes_at_peak: stats.at_peak })
        }
        _ => None,
    };
    let mut phases: Vec<_> = attribution.entries().filter_map(phase).collect();
    phases.sort_by_key(|summary| summary.phase);
    let split = attribution.split_evaluation(training);
    let steps = split.as_ref().map_or(attribution.steps(), |split| &split.steps);
    let last = process.last_step().unwrap_or(u32::MAX);
    // Frees after the last allocation do not count as a step.
    let count = steps.iter().rposition(|step| step.allocated > 0).map_or(0, |last| last + 1);
    let steps = steps[..count].iter().filter(|step| step.first <= last).map(|step| StepSummary {
        step: step.first,
        last_step: step.last.min(last),
        seconds: seconds(step.began),
        allocated_bytes: step.allocated,
        peak_total_bytes: step.peak,
        end_total_bytes: step.end,
    });
    Some(TrainingSummary {
        device: set.device,
        inferred_peak_bytes: attribution.roles_at_peak(training),
        phases,
        steps: steps.collect(),
    })
}
