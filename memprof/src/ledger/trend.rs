//! The minimum of a quantity over a run of any length, in a few points.

use super::downsampler::{Downsampler, Mergeable};
use crate::model::Nanos;

/// Where in a run a value was seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// The work done so far: allocations on the device where they are counted, and otherwise time.
    pub clock: u64,
    pub time: Nanos,
    pub step: u32,
    /// See [`Training::passes`](super::Training::passes).
    pub passes: u32,
}

/// The minimum of a bucket of consecutive values.
#[derive(Clone, Copy, Debug)]
pub struct TrendPoint {
    pub floor: u64,
    pub at: Progress,
    /// How many values came before the minimum.
    pub index: u64,
    /// The maximum in the bucket.
    pub high: u64,
}

impl Mergeable for TrendPoint {
    const MAX_POINTS: usize = 64;

    fn bucket(&self, level: u32) -> u64 {
        self.index >> level
    }

    #[inline]
    fn merge(&mut self, later: Self) {
        let high = self.high.max(later.high);
        if later.floor < self.floor {
            *self = later;
        }
        self.high = high;
    }
}

#[derive(Clone, Debug, Default)]
pub struct Trend {
    points: Downsampler<TrendPoint>,
    count: u64,
}

impl Trend {
    pub fn points(&self) -> &[TrendPoint] {
        self.points.points()
    }

    pub fn record(&mut self, at: Progress, floor: u64, high: u64) {
        self.points.push(TrendPoint { floor, at, index: self.count, high });
        self.count += 1;
    }
}
