//! A framework's blocks on one device.

use rustc_hash::FxHashMap;

use super::moment::Moment;
use super::{
    AllocationCounter, AllocationSite, Attribution, Phase, TimeSeries, TotalsSource, Trend,
};
use crate::model::{
    BEFORE_TRACING, BlockState, BlockTable, Counts, Nanos, PeakStat, PoolTotals, Segment, StackId,
    TableReason,
};

#[derive(Debug, Default)]
pub struct Pool {
    pub allocated: AllocationCounter,
    pub reserved: TimeSeries,
    #[deprecated = "use `totals_source().is_reported()`"]
    pub states_totals: bool,
    #[deprecated = "use `totals_source().is_polled()`"]
    pub is_polled: bool,
    #[deprecated = "use `totals_source().is_reconciled()`"]
    pub is_reconciled: bool,
    /// The allocator's own counts, which need no probe.
    pub counts: Option<Counts>,
    /// The last table that was read, and when.
    pub table: Option<(Nanos, BlockTable)>,
    /// Of allocated. Its clock is [`Self::clock`].
    pub trend: Trend,
    pub out_of_memory: u64,
    /// The size and stack of the last request that the framework gave up on.
    pub refused: Option<(u64, StackId)>,
    /// The live blocks, by address.
    pub tensors: Attribution,
}

/// The blocks that keep a segment from going back to the driver.
#[derive(Clone, Debug)]
pub struct SegmentBlocker {
    pub segment_bytes: u64,
    pub live_bytes: u64,
    pub blocks: usize,
    /// That of the largest.
    pub site: Option<AllocationSite>,
}

/// When a segment was first and last allocated from, by its pool's clock.
#[derive(Clone, Copy, Debug)]
pub struct SegmentUse {
    pub first: u64,
    pub last: u64,
    /// Of its first block.
    pub stack: StackId,
}

impl SegmentUse {
    pub(super) fn note(known: &mut Option<Self>, clock: u64, stack: StackId) {
        known.get_or_insert(Self { first: clock, last: clock, stack }).last = clock;
    }
}

impl Pool {
    /// The framework has spoken of it, by a hook or in its own totals.
    pub fn is_known(&self) -> bool {
        self.allocated.is_used() || self.totals_source().is_polled()
    }

    /// How many allocations it has had or, where they are not counted, the time.
    pub fn clock(&self, now: Nanos) -> u64 {
        match self.counts {
            _ if self.allocated.is_used() => self.allocated.allocations,
            Some(counts) => counts.allocations,
            None => now,
        }
    }

    /// Of the segment in `table` that has the most idle bytes and cannot be released.
    pub fn worst_segment_blocker(&self, table: &BlockTable) -> Option<SegmentBlocker> {
        let idle = |segment: &Segment| segment.bytes_in(BlockState::Inactive);
        let pinned =
            table.segments.iter().filter(|it| it.private_pool.is_none() && idle(it) < it.size());
        let segment =
            pinned.max_by_key(|segment| idle(segment)).filter(|segment| idle(segment) > 0)?;
        let live =
            || segment.placed_blocks().filter(|(_, block)| block.state != BlockState::Inactive);
        let largest = live().max_by_key(|(_, block)| block.size);
        Some(SegmentBlocker {
            segment_bytes: segment.size(),
            live_bytes: segment.size() - idle(segment),
            blocks: live().count(),
            site: largest.and_then(|(address, _)| self.tensors.site_of(address)).cloned(),
        })
    }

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
        let total = totals.map_or(self.tensors.live(), |totals| totals.allocated);
        self.trend.record(
            at.progress(self.allocated.allocations),
            total.saturating_sub(size),
            total,
        );
        if let Some(totals) = totals {
            self.allocated.allocations += 1;
            return self.adopt(at, totals);
        }
        if self.totals_source().is_polled() {
            return self.allocated.allocations += 1;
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
        } else if self.totals_source().is_polled() {
            self.allocated.frees += 1;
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

    pub(super) fn count(&mut self, at: &Moment, counts: Counts) {
        if !self.allocated.is_used()
            && let Some(allocated) = self.allocated.bytes.current()
        {
            if self.counts.is_none() {
                self.trend = Trend::default();
            }
            self.trend.record(at.progress(counts.allocations), allocated, allocated);
        }
        self.counts = Some(counts);
    }

    pub(super) fn poll(&mut self, at: &Moment, allocated: PeakStat, reserved: Option<PeakStat>) {
        let time = at.time;
        if self.counts.is_none() && !self.allocated.is_used() {
            self.trend.record(at.progress(time), allocated.current, allocated.peak);
        }
        self.update_totals_source(TotalsSource::after_poll);
        let is_reported = self.totals_source().is_reported();
        let gauges = [(&mut self.allocated.bytes, Some(allocated)), (&mut self.reserved, reserved)];
        for (gauge, PeakStat { current, peak }) in
            gauges.into_iter().filter_map(|(it, to)| Some((it, to?)))
        {
            // A spike between two readings, unless the hooks have shown when it was.
            if peak > current && (!is_reported || Some(peak) > gauge.traced_peak()) {
                gauge.set(time, Some(peak));
            }
            gauge.set(time, Some(current));
        }
    }

    /// Makes the live blocks those of `table`. One that was already known keeps its stack.
    pub(super) fn reconcile(&mut self, at: &Moment, purpose: TableReason, table: &BlockTable) {
        let live = table.blocks().filter(|(.., block)| block.state == BlockState::ActiveAllocated);
        let mut missing: FxHashMap<_, _> =
            live.map(|(_, address, it)| (address, it.size)).collect();
        let allocated = table.bytes_in(BlockState::ActiveAllocated);
        for (address, size) in self.tensors.blocks().collect::<Vec<_>>() {
            if missing.get(&address) == Some(&size) {
                missing.remove(&address);
            } else {
                self.tensors.give_back(at, address, Some(allocated));
            }
        }
        let at = match purpose {
            TableReason::Attach => {
                Moment { stack: BEFORE_TRACING, phase: Phase::BeforeTracing, ..*at }
            }
            _ => *at,
        };
        self.tensors.inherit(&at, missing, allocated);
        self.update_totals_source(TotalsSource::after_reconcile);
        self.adopt(&at, PoolTotals { allocated, reserved: table.reserved() });
    }

    /// A framework reports no change of its segments by itself, so the driver's calls stand in.
    pub(super) fn resize(&mut self, at: &Moment, change: SegmentChange) {
        let known = self.reserved.current().is_some();
        let source = self.totals_source();
        match change {
            _ if source == TotalsSource::Polled => {}
            // The report that follows an allocation includes its new segment.
            SegmentChange::Found(_) if source.is_reported() => {}
            SegmentChange::Found(size) => self.reserved.add(at.time, size),
            SegmentChange::Grown(size) if known || !source.is_reported() => {
                self.reserved.add(at.time, size)
            }
            SegmentChange::Grown(_) => {}
            SegmentChange::Released(size) => self.reserved.subtract(at.time, size),
        }
    }

    pub(super) fn clear(&mut self, at: &Moment) {
        self.table = None;
        self.tensors.give_back_all(at);
        self.allocated.bytes.subtract(at.time, u64::MAX);
        self.reserved.subtract(at.time, u64::MAX);
    }

    fn adopt(&mut self, at: &Moment, totals: PoolTotals) {
        self.update_totals_source(TotalsSource::after_report);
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
