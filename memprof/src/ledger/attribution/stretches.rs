//! Tallies phases and steps for each [`Stretch`], so that a report can take evaluation out of both.

use std::collections::BTreeMap;

use crate::ledger::attribution_stats::AttributionStats;
use crate::ledger::downsampler::Downsampler;
use crate::ledger::evaluation::Stretch;
use crate::ledger::steps::StepRow;
use crate::ledger::training::{Phase, Sequence, Training};

#[derive(Debug, Default)]
pub(super) struct Stretches {
    phases: Vec<(Stretch, Phase, AttributionStats)>,
    /// The first is the one that changed last.
    steps: Vec<(Stretch, Downsampler<StepRow>)>,
}

/// The phases and the steps of a job without its evaluation, and the evaluation.
#[derive(Debug)]
pub(crate) struct EvaluationSplit {
    pub phases: BTreeMap<Phase, AttributionStats>,
    pub steps: Vec<StepRow>,
    pub evaluation: AttributionStats,
}

impl Stretches {
    pub fn index_of(&mut self, stretch: Stretch, phase: Phase) -> u32 {
        let known = self.phases.iter().position(|it| (it.0, it.1) == (stretch, phase));
        known.unwrap_or_else(|| {
            self.phases.push((stretch, phase, AttributionStats::default()));
            self.phases.len() - 1
        }) as u32
    }

    #[inline]
    pub fn stats(&mut self, index: u32, peak: Sequence) -> &mut AttributionStats {
        self.phases[index as usize].2.sync_peak(peak)
    }

    #[inline]
    pub fn push(&mut self, stretch: Stretch, row: StepRow) {
        if self.steps.first().is_none_or(|it| it.0 != stretch) {
            let position = self.steps.iter().position(|it| it.0 == stretch).unwrap_or_else(|| {
                self.steps.push((stretch, Downsampler::default()));
                self.steps.len() - 1
            });
            self.steps.swap(0, position);
        }
        self.steps[0].1.push(row);
    }

    /// `None` if nothing was allocated in an evaluation. `all` has the steps with it.
    pub fn split(
        &self,
        training: &Training,
        all: &[StepRow],
        peak: Sequence,
    ) -> Option<EvaluationSplit> {
        let (mut phases, mut evaluation) = (BTreeMap::<_, AttributionStats>::new(), None);
        for &(stretch, phase, mut stats) in &self.phases {
            let sum = if phase != Phase::BeforeTracing && training.is_evaluation(stretch) {
                evaluation.get_or_insert_default()
            } else {
                phases.entry(phase).or_default()
            };
            sum.merge(stats.sync_peak(peak));
        }
        let evaluation = evaluation?;
        let mut steps: Vec<_> =
            all.iter().map(|&row| StepRow { allocated: 0, peak: row.end, ..row }).collect();
        let kept = self.steps.iter().filter(|it| !training.is_evaluation(it.0));
        for row in kept.flat_map(|it| it.1.points()) {
            // A stretch has only some of the steps, so none of its rows spans two of `all`.
            if let Some(sum) = steps.get_mut(all.partition_point(|it| it.last < row.first)) {
                sum.allocated = sum.allocated.saturating_add(row.allocated);
                sum.peak = sum.peak.max(row.peak);
            }
        }
        Some(EvaluationSplit { phases, steps, evaluation })
    }
}
