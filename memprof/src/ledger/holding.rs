//! One holder's share of a set of blocks.

use super::stacks::AllocationSite;
use super::training::{Phase, Sequence};
use crate::model::{FrameId, Nanos, RangeId, StackId};

/// A block is held at once by its site, its stack, its phase, and each function and range around it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum AttributionKey {
    Site(AllocationSite),
    Stack(StackId),
    Phase(Phase),
    /// By any one frame in it.
    Function(FrameId),
    Range(RangeId),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct AttributionStats {
    pub allocations: u64,
    pub allocated: u64,
    pub live: u64,
    /// The most that it held at once.
    pub peak: u64,
    /// What it held when the total was at its peak.
    pub at_peak: u64,
    /// The highest that the total was just after one of its allocations.
    pub highest_total: u64,
    /// The stack of its first allocation.
    pub stack: StackId,
    /// The time between two allocations in a row that were both its own.
    pub busy: Nanos,
    /// The number and the time of its last allocation.
    last: (u64, Nanos),
    /// The peak that `at_peak` is of. For a later one, it has not changed since, and `live` stands.
    peak_seen: Sequence,
}

impl AttributionKey {
    pub(super) fn as_site(&self) -> Option<&AllocationSite> {
        if let Self::Site(site) = self { Some(site) } else { None }
    }
}

impl AttributionStats {
    /// Brings `at_peak` up to date. Done before each change, this saves copying all at each peak.
    pub(super) fn settle(&mut self, peak: Sequence) -> &mut Self {
        if self.peak_seen != peak {
            (self.at_peak, self.peak_seen) = (self.live, peak);
        }
        self
    }

    pub(super) fn new(stack: StackId) -> Self {
        Self { stack, ..Self::default() }
    }

    /// The block is the set's allocation number `count`, and takes the set to `total`.
    pub(super) fn take(&mut self, time: Nanos, count: u64, size: u64, total: u64) {
        let (last_count, last_time) = std::mem::replace(&mut self.last, (count + 1, time));
        if last_count == count && self.allocations > 0 {
            self.busy = self.busy.saturating_add(time.saturating_sub(last_time));
        }
        self.allocations += 1;
        self.allocated = self.allocated.saturating_add(size);
        self.live = self.live.saturating_add(size);
        self.peak = self.peak.max(self.live);
        self.highest_total = self.highest_total.max(total);
    }
}
