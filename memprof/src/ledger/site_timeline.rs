//! The largest sites' live bytes over time. Each bucket of time keeps the snapshot with the highest
//! total, so that the sites in it add up.

use super::downsampler::{Downsampler, Mergeable};
use crate::model::Nanos;

/// Buckets start at 2^18 ns, about a quarter of a millisecond.
const MIN_BUCKET_LOG2: u32 = 18;

#[derive(Clone, Debug)]
pub struct SiteSnapshot {
    pub time: Nanos,
    pub total: u64,
    /// Each site's index, for `Attribution::site_by_index`, and its live bytes.
    pub sites: Vec<(u32, u64)>,
}

impl Mergeable for SiteSnapshot {
    const MAX_POINTS: usize = 512;

    fn bucket(&self, level: u32) -> u64 {
        bucket_at(self.time, level)
    }

    fn merge(&mut self, later: Self) {
        if later.total > self.total {
            *self = later;
        }
    }
}

fn bucket_at(time: Nanos, level: u32) -> u64 {
    time.unbounded_shr(MIN_BUCKET_LOG2 + level)
}

#[derive(Debug, Default)]
pub(super) struct SiteTimeline {
    snapshots: Downsampler<SiteSnapshot>,
    /// The time of the last change, and whether it was an allocation.
    last: Option<(Nanos, bool)>,
}

impl SiteTimeline {
    pub fn snapshots(&self) -> &[SiteSnapshot] {
        self.snapshots.points()
    }

    pub fn last_change(&self) -> Option<Nanos> {
        self.last.map(|(time, _)| time)
    }

    /// Must precede each change. `sites` runs only at a local peak or after a pause.
    #[inline]
    pub fn before_change(
        &mut self,
        time: Nanos,
        is_rising: bool,
        total: u64,
        sites: impl FnOnce() -> Vec<(u32, u64)>,
    ) {
        let Some((previous, was_rising)) = self.last.replace((time, is_rising)) else { return };
        let level = self.snapshots.level();
        let bucket = bucket_at(previous, level);
        let gap = bucket_at(time, level).saturating_sub(bucket);
        let in_bucket = self.snapshots().last().filter(|last| last.bucket(level) >= bucket);
        let is_peak =
            was_rising && (!is_rising || gap > 0) && in_bucket.is_none_or(|it| total > it.total);
        if is_peak || gap > 1 {
            // The total during a pause goes in the next bucket, or the peak before it would hide it.
            let delay = if is_peak { 0 } else { 1 << (MIN_BUCKET_LOG2 + level) };
            let time = previous.saturating_add(delay);
            self.snapshots.push(SiteSnapshot { time, total, sites: sites() });
        }
    }
}
