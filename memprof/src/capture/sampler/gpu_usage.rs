//! Turns the drivers' process lists into one process's samples.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::usage::UsageByGpu;
use crate::model::{GpuIndex, Sample};

/// An exiting process leaves the GPU's list first. Taking that for zero would erase what it held.
const UNLISTED_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SampleReason {
    Periodic,
    /// The process has hit an OOM, or its interpreter is about to tear down.
    Ending,
    Exit,
}

#[derive(Default)]
pub struct GpuUsageTracker {
    /// For each GPU, the bytes that were last sent and when it last listed the process.
    gpus: BTreeMap<GpuIndex, (Option<u64>, Instant)>,
}

impl GpuUsageTracker {
    pub fn was_ever_listed(&self) -> bool {
        !self.gpus.is_empty()
    }

    /// The samples to record. A periodic one is left out if it has not changed.
    pub fn update(
        &mut self,
        pid: u32,
        usage: &UsageByGpu,
        reason: SampleReason,
        now: Instant,
    ) -> Vec<Sample> {
        let (is_periodic, mut samples) = (reason == SampleReason::Periodic, Vec::new());
        // While a driver does not answer, the usage is unknown rather than unchanged.
        for (&gpu, (sent, _)) in self.gpus.iter_mut().filter(|it| !usage.contains_key(it.0)) {
            samples.extend(sent.take().map(|_| Sample::Gpu { gpu, used: None }));
        }
        for (&gpu, usage) in usage {
            let last = self.gpus.get(&gpu).copied();
            let (used, listed) = match (usage.get(&pid), last) {
                (Some(&used), _) => (used, now),
                (None, Some((_, listed)))
                    if reason == SampleReason::Ending
                        || (is_periodic && now - listed > UNLISTED_TIMEOUT) =>
                {
                    (Some(0), listed)
                }
                (None, _) => continue,
            };
            self.gpus.insert(gpu, (used, listed));
            if !is_periodic || last.is_none_or(|(sent, _)| sent != used) {
                samples.push(Sample::Gpu { gpu, used });
            }
        }
        samples
    }
}

#[cfg(test)]
mod tests {
    use super::SampleReason::*;
    use super::*;

    const PID: u32 = 7;

    fn listed(bytes: u64) -> UsageByGpu {
        [(0, [(PID, Some(bytes))].into())].into()
    }

    fn unlisted() -> UsageByGpu {
        [(0, [(PID + 1, Some(999))].into())].into()
    }

    fn used(used: Option<u64>) -> Vec<Sample> {
        vec![Sample::Gpu { gpu: 0, used }]
    }

    /// The samples for each reading, which is taken at the given second.
    fn samples<const N: usize>(readings: [(u64, UsageByGpu, SampleReason); N]) -> [Vec<Sample>; N] {
        let (mut tracker, start) = (GpuUsageTracker::default(), Instant::now());
        readings.map(|(seconds, usage, reason)| {
            tracker.update(PID, &usage, reason, start + Duration::from_secs(seconds))
        })
    }

    #[test]
    fn a_periodic_sample_is_sent_only_when_it_changes() {
        assert_eq!(
            samples([
                (0, unlisted(), Periodic),
                (1, listed(10), Periodic),
                (2, listed(10), Periodic),
                (3, listed(10), Exit),
            ]),
            [vec![], used(Some(10)), vec![], used(Some(10))]
        );
    }

    #[test]
    fn an_unlisted_process_drops_to_zero_only_after_a_timeout() {
        assert_eq!(
            samples([
                (0, listed(10), Periodic),
                (2, unlisted(), Periodic),
                (3, unlisted(), Periodic),
            ]),
            [used(Some(10)), vec![], used(Some(0))]
        );
    }

    #[test]
    fn an_unlisted_process_keeps_its_usage_at_exit_but_not_before_teardown() {
        let last =
            |reason| samples([(0, listed(10), Periodic), (1, unlisted(), reason)])[1].clone();
        assert_eq!((last(Exit), last(Ending)), (vec![], used(Some(0))));
    }

    #[test]
    fn usage_is_unknown_while_the_driver_does_not_answer() {
        assert_eq!(
            samples([
                (0, listed(10), Periodic),
                (1, UsageByGpu::new(), Periodic),
                (2, UsageByGpu::new(), Periodic),
                (3, listed(10), Periodic),
            ]),
            [used(Some(10)), used(None), vec![], used(Some(10))]
        );
    }
}
