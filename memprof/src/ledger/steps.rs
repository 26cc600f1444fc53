//! Memory for each training step, in a bounded number of rows.

use super::downsampler::Mergeable;
use crate::model::Nanos;

/// One step or, in a long run, several consecutive steps.
#[derive(Clone, Copy, Debug)]
pub struct StepRow {
    pub first: u32,
    pub last: u32,
    pub began: Nanos,
    pub allocated: u64,
    pub peak: u64,
    /// The live bytes at the end of the last step.
    pub end: u64,
}

impl StepRow {
    /// The row for one change, which allocated `allocated` bytes and left `total` live.
    pub(super) fn new(step: u32, time: Nanos, allocated: u64, total: u64) -> Self {
        Self { first: step, last: step, began: time, allocated, peak: total, end: total }
    }
}

impl Mergeable for StepRow {
    const MAX_POINTS: usize = 1024;

    /// Rounding up keeps step 0, the setup, in a row of its own.
    fn bucket(&self, level: u32) -> u64 {
        u64::from(self.first).div_ceil(1 << level)
    }

    #[inline]
    fn merge(&mut self, later: Self) {
        (self.last, self.end) = (later.last, later.end);
        self.peak = self.peak.max(later.peak);
        self.allocated = self.allocated.saturating_add(later.allocated);
    }
}
