//! One device's allocated memory through the training loop: by phase, by step, and by role.

use serde::Serialize;

use super::attribution::AllocationStats;
use super::device_name::DeviceName;
use super::device_view::BlockSet;
use super::units::seconds;
use crate::ledger::{AttributionKey, AttributionStats, Phase, Roles, Training};

#[derive(Debug, Serialize)]
pub struct TrainingSummary {
    pub device: DeviceName,
    /// The allocated peak by role. Roles are inferred from phase and lifetime.
    pub inferred_peak_bytes: Roles,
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

/// Step 0 is the setup. In a long run, one entry covers several steps.
#[derive(Debug, Serialize)]
pub struct StepSummary {
    pub step: u32,
    pub last_step: u32,
    pub seconds: f64,
    pub allocated_bytes: u64,
    pub peak_total_bytes: u64,
    pub end_total_bytes: u64,
}

/// `None` unless the job has a training loop.
pub(super) fn summarize_training(training: &Training, set: &BlockSet) -> Option<TrainingSummary> {
    let attribution = Some(set.attribution).filter(|_| set.is_allocated && training.has_loop)?;
    let phase = |(key, stats): (&AttributionKey, AttributionStats)| match *key {
        AttributionKey::Phase(phase) => {
            Some(PhaseSummary { phase, memory: stats.into(), bytes_at_peak: stats.at_peak })
        }
        _ => None,
    };
    let mut phases: Vec<_> = attribution.entries().filter_map(phase).collect();
    phases.sort_by_key(|summary| summary.phase);
    // Frees after the last allocation do not count as a step.
    let steps = attribution.steps();
    let count = steps.iter().rposition(|step| step.allocated > 0).map_or(0, |last| last + 1);
    let steps = steps[..count].iter().map(|step| StepSummary {
        step: step.first,
        last_step: step.last,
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
