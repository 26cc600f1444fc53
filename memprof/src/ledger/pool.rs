//! A framework's blocks on one device.

use rustc_hash::FxHashMap;

use super::{Gauge, Tally};
use crate::model::{Nanos, PoolTotals};

#[derive(Debug, Default)]
pub struct Pool {
    pub allocated: Tally,
    pub reserved: Gauge,
    /// The framework states its totals, so they are right even after a late attach or a loss.
    pub states_totals: bool,
    pub out_of_memory: u64,
    /// The last request that the framework gave up on.
    pub refused_size: Option<u64>,
    /// Sizes by address.
    blocks: FxHashMap<u64, u64>,
}

impl Pool {
    /// The addresses and sizes of the live blocks that were seen being allocated.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = (u64, u64)> {
        self.blocks.iter().map(|(&address, &size)| (address, size))
    }

    pub(super) fn allocate(
        &mut self,
        time: Nanos,
        address: u64,
        size: u64,
        totals: Option<PoolTotals>,
    ) {
        // A block that is still here had its free lost.
        let replaced = self.blocks.insert(address, size);
        if let Some(totals) = totals {
            self.allocated.allocations += 1;
            return self.adopt(time, totals);
        }
        if let Some(replaced) = replaced {
            self.allocated.bytes.subtract(time, replaced);
        }
        self.allocated.allocate(time, size);
    }

    pub(super) fn free(
        &mut self,
        time: Nanos,
        address: u64,
        size: u64,
        totals: Option<PoolTotals>,
    ) {
        let known_size = self.blocks.remove(&address);
        if let Some(totals) = totals {
            if known_size.is_none() {
                // The block is older than the trace, so the total before this free is news.
                self.allocated.bytes.set(time, Some(totals.allocated.saturating_add(size)));
            }
            self.allocated.frees += 1;
            self.adopt(time, totals);
        } else if let Some(size) = known_size {
            self.allocated.free(time, size);
        }
    }

    pub(super) fn refuse(&mut self, time: Nanos, size: u64, totals: Option<PoolTotals>) {
        self.out_of_memory += 1;
        self.refused_size = Some(size);
        if let Some(totals) = totals {
            self.adopt(time, totals);
        }
    }

    /// A framework reports no change of its segments by itself, so the driver's calls stand in.
    pub(super) fn resize(&mut self, time: Nanos, change: SegmentChange) {
        let known = self.reserved.current().is_some();
        match change {
            // The report that follows an allocation includes its new segment.
            SegmentChange::Found(_) if self.states_totals => {}
            SegmentChange::Found(size) => self.reserved.add(time, size),
            SegmentChange::Grown(size) if known || !self.states_totals => {
                self.reserved.add(time, size)
            }
            SegmentChange::Grown(_) => {}
            SegmentChange::Released(size) => self.reserved.subtract(time, size),
        }
    }

    pub(super) fn clear(&mut self, time: Nanos) {
        self.blocks = FxHashMap::default();
        self.allocated.bytes.subtract(time, u64::MAX);
        self.reserved.subtract(time, u64::MAX);
    }

    fn adopt(&mut self, time: Nanos, totals: PoolTotals) {
        self.states_totals = true;
        self.allocated.bytes.set(time, Some(totals.allocated));
        if self.reserved.current() != Some(totals.reserved) {
            self.reserved.set(time, Some(totals.reserved));
        }
    }
}

/// What happened to the driver memory under a pool, in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) enum SegmentChange {
    /// A block showed that memory allocated earlier is the pool's.
    Found(u64),
    Grown(u64),
    Released(u64),
}
