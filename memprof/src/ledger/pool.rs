//! A framework's blocks on one device.

use super::moment::Moment;
use super::{Attribution, Gauge, Tally};
use crate::model::{PoolTotals, StackId};

#[derive(Debug, Default)]
pub struct Pool {
    pub allocated: Tally,
    pub reserved: Gauge,
    /// The framework states its totals, so they are right even after a late attach or a loss.
    pub states_totals: bool,
    pub out_of_memory: u64,
    /// The size and stack of the last request that the framework gave up on.
    pub refused: Option<(u64, StackId)>,
    /// The live blocks that were seen being allocated, by address.
    pub tensors: Attribution,
}

impl Pool {
    pub(super) fn allocate(
        &mut self,
        at: &Moment,
        address: u64,
        size: u64,
        totals: Option<PoolTotals>,
    ) {
        // A block that is still here had its free lost.
        let replaced = self.tensors.give_back(at, address, None);
        self.tensors.take(at, address, size, totals.map(|totals| totals.allocated));
        if let Some(totals) = totals {
            self.allocated.allocations += 1;
            return self.adopt(at, totals);
        }
        if let Some(replaced) = replaced {
            self.allocated.bytes.subtract(at.time, replaced);
        }
        self.allocated.allocate(at.time, size);
    }

    pub(super) fn free(
        &mut self,
        at: &Moment,
        address: u64,
        size: u64,
        totals: Option<PoolTotals>,
    ) {
        let known_size = self.tensors.give_back(at, address, totals.map(|totals| totals.allocated));
        if let Some(totals) = totals {
            if known_size.is_none() {
                // The block is older than the trace, so the total before this free is news.
                let before = totals.allocated.saturating_add(size);
                self.allocated.bytes.set(at.time, Some(before));
                self.tensors.observe(at, before);
            }
            self.allocated.frees += 1;
            self.adopt(at, totals);
        } else if let Some(size) = known_size {
            self.allocated.free(at.time, size);
        }
    }

    pub(super) fn refuse(&mut self, at: &Moment, size: u64, totals: Option<PoolTotals>) {
        self.out_of_memory += 1;
        self.refused = Some((size, at.stack));
        if let Some(totals) = totals {
            self.adopt(at, totals);
        }
    }

    /// A framework reports no change of its segments by itself, so the driver's calls stand in.
    pub(super) fn resize(&mut self, at: &Moment, change: SegmentChange) {
        let known = self.reserved.current().is_some();
        match change {
            // The report that follows an allocation includes its new segment.
            SegmentChange::Found(_) if self.states_totals => {}
            SegmentChange::Found(size) => self.reserved.add(at.time, size),
            SegmentChange::Grown(size) if known || !self.states_totals => {
                self.reserved.add(at.time, size)
            }
            SegmentChange::Grown(_) => {}
            SegmentChange::Released(size) => self.reserved.subtract(at.time, size),
        }
    }

    pub(super) fn clear(&mut self, at: &Moment) {
        self.tensors.give_back_all(at);
        self.allocated.bytes.subtract(at.time, u64::MAX);
        self.reserved.subtract(at.time, u64::MAX);
    }

    fn adopt(&mut self, at: &Moment, totals: PoolTotals) {
        self.states_totals = true;
        self.allocated.bytes.set(at.time, Some(totals.allocated));
        if self.reserved.current() != Some(totals.reserved) {
            self.reserved.set(at.time, Some(totals.reserved));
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
