//! One device's allocated memory through the training loop: by phase, by step, and by role.

use serde::Serialize;

use super::holders::{AllocationStats, Table};
use super::{DeviceName, seconds};
use crate::ledger::{AttributionKey, Phase, Roles, Training};

#[derive(Debug, Serialize)]
pub struct TrainingSummary {
    pub device: DeviceName,
    /// The peak of allocated. Roles are inferred from phase and lifetime, not known.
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

/// Step 0 is the setup. In a long run, a row covers several steps.
#[derive(Debug, Serialize)]
pub struct StepSummary {
    pub step: u32,
    pub last_step: u32,
    pub seconds: f64,
    pub allocated_bytes: u64,
    pub peak_total_bytes: u64,
    pub end_total_bytes: u64,
}

/// `None` unless the job showed a loop.
pub(super) fn summarize_training(training: &Training, table: &Table) -> Option<TrainingSummary> {
    let attribution =
        Some(table.attribution).filter(|_| table.is_allocated && training.has_loop)?;
    let phase = |(holder, holding): (&AttributionKey, crate::ledger::Holding)| match *holder {
        AttributionKey::Phase(phase) => {
            Some(PhaseSummary { phase, memory: holding.into(), bytes_at_peak: holding.at_peak })
        }
        _ => None,
    };
    let mut phases: Vec<_> = attribution.holdings().filter_map(phase).collect();
    phases.sort_by_key(|summary| summary.phase);
    // What is freed after the last step makes no step.
    let rows = attribution.steps();
    let count = rows.iter().rposition(|row| row.allocated > 0).map_or(0, |last| last + 1);
    let steps = rows[..count].iter().map(|row| StepSummary {
        step: row.first,
        last_step: row.last,
        seconds: seconds(row.began),
        allocated_bytes: row.allocated,
        peak_total_bytes: row.peak,
        end_total_bytes: row.end,
    });
    Some(TrainingSummary {
        device: table.device,
        inferred_peak_bytes: attribution.roles_at_peak(training),
        phases,
        steps: steps.collect(),
    })
}
