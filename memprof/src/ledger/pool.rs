//! A framework's blocks on one device.

use rustc_hash::FxHashMap;

use super::change_context::ChangeContext;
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
    /// The last block table that was read, and when.
    pub table: Option<(Nanos, BlockTable)>,
    /// The trend of allocated bytes, against [`Self::clock`].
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
    /// The site of the largest of the blocks.
    pub site: Option<AllocationSite>,
}

/// When a segment was first and last allocated from, by its pool's clock.
#[derive(Clone, Copy, Debug)]
pub struct SegmentUse {
    pub first: u64,
    pub last: u64,
    /// The stack of the segment's first block.
    pub stack: StackId,
}

impl SegmentUse {
    pub(super) fn record(known: &mut Option<Self>, clock: u64, stack: StackId) {
        known.get_or_insert(Self { first: clock, last: clock, stack }).last = clock;
    }
}

impl Pool {
    /// Whether any event or poll has shown that the pool exists.
    pub fn is_known(&self) -> bool {
        self.allocated.is_used() || self.totals_source().is_polled()
    }

    /// The number of allocations so far or, where they are not counted, the time.
    pub fn clock(&self, now: Nanos) -> u64 {
        match self.counts {
            _ if self.allocated.is_used() => self.allocated.allocations,
            Some(counts) => counts.allocations,
            None => now,
        }
    }

    /// The blockers of the segment in `table` that has the most idle bytes and cannot be released.
    pub fn worst_segment_blocker(&self, table: &BlockTable) -> Option<SegmentBlocker> {
        let idle = |segment: &Segment| segment.bytes_in(BlockState::Inactive);
        let blocked =
            table.segments.iter().filter(|it| it.private_pool.is_none() && idle(it) < it.size());
        let segment =
            blocked.max_by_key(|segment| idle(segment)).filter(|segment| idle(segment) > 0)?;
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

    #[inline]
    pub(super) fn allocate(
        &mut self,
        at: &ChangeContext,
        address: u64,
        size: u64,
        totals: Option<PoolTotals>,
    ) {
        // A block that is still at this address had its free event lost.
        let replaced = self.tensors.free(at, address, None);
        self.tensors.allocate(at, address, size, totals.map(|totals| totals.allocated));
        self.tensors.fold_excess();
        let total = totals.map_or(self.tensors.live(), |totals| totals.allocated);
        self.trend.record(
            at.progress(self.allocated.allocations),
            total.saturating_sub(size),
            total,
        );
        if let Some(totals) = totals {
            self.allocated.allocations += 1;
            return self.apply_totals(at, totals);
        }
        if self.totals_source().is_polled() {
            return self.allocated.allocations += 1;
        }
        if let Some(replaced) = replaced {
            self.allocated.bytes.subtract(at.time, replaced);
        }
        self.allocated.allocate(at.time, size);
    }

    #[inline]
    pub(super) fn free(
        &mut self,
        at: &ChangeContext,
        address: u64,
        size: u64,
        totals: Option<PoolTotals>,
    ) {
        let total = totals.map(|totals| totals.allocated);
        let known_size = self
            .tensors
            .free(at, address, total)
            .or_else(|| self.tensors.free_folded(at, Some(size).filter(|&size| size > 0), total));
        if let Some(totals) = totals {
            if known_size.is_none() {
                // The block is older than the trace, so the total before this free may be the peak.
                let before = totals.allocated.saturating_add(size);
                self.allocated.bytes.set(at.time, Some(before));
                self.tensors.update_peak(at, before);
            }
            self.allocated.frees += 1;
            self.apply_totals(at, totals);
        } else if self.totals_source().is_polled() {
            self.allocated.frees += 1;
        } else if let Some(size) = known_size {
            self.allocated.free(at.time, size);
        }
    }

    pub(super) fn record_oom(&mut self, at: &ChangeContext, size: u64, totals: Option<PoolTotals>) {
        self.out_of_memory += 1;
        self.refused = Some((size, at.stack));
        if let Some(totals) = totals {
            self.apply_totals(at, totals);
        }
    }

    pub(super) fn poll_counts(&mut self, at: &ChangeContext, counts: Counts) {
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

    pub(super) fn poll_bytes(
        &mut self,
        at: &ChangeContext,
        allocated: PeakStat,
        reserved: Option<PeakStat>,
    ) {
        let time = at.time;
        if self.counts.is_none() && !self.allocated.is_used() {
            self.trend.record(at.progress(time), allocated.current, allocated.peak);
        }
        self.update_totals_source(TotalsSource::after_poll);
        let is_reported = self.totals_source().is_reported();
        let readings =
            [(&mut self.allocated.bytes, Some(allocated)), (&mut self.reserved, reserved)];
        for (series, PeakStat { current, peak }) in
            readings.into_iter().filter_map(|(it, to)| Some((it, to?)))
        {
            // The peak lay between two polls. Traced events may already have given its true time.
            if peak > current && (!is_reported || Some(peak) > series.traced_peak()) {
                series.set(time, Some(peak));
            }
            series.set(time, Some(current));
        }
    }

    /// Replaces the live blocks with those of `table`. A block that was already known keeps its
    /// stack.
    pub(super) fn reconcile(
        &mut self,
        at: &ChangeContext,
        reason: TableReason,
        table: &BlockTable,
    ) {
        let live = table.blocks().filter(|(.., block)| block.state == BlockState::ActiveAllocated);
        let mut missing: FxHashMap<_, _> =
            live.map(|(_, address, it)| (address, it.size)).collect();
        let allocated = table.bytes_in(BlockState::ActiveAllocated);
        for (address, size) in self.tensors.blocks().collect::<Vec<_>>() {
            if missing.get(&address) == Some(&size) {
                missing.remove(&address);
            } else {
                self.tensors.free(at, address, Some(allocated));
            }
        }
        // The table has the folded blocks too, but nothing says which they are.
        while self.tensors.free_folded(at, None, Some(allocated)).is_some() {}
        let at = match reason {
            TableReason::Attach => {
                ChangeContext { stack: BEFORE_TRACING, phase: Phase::BeforeTracing, ..*at }
            }
            _ => *at,
        };
        self.tensors.add_untraced(&at, missing, allocated);
        self.tensors.fold_excess();
        self.update_totals_source(TotalsSource::after_reconcile);
        self.apply_totals(&at, PoolTotals { allocated, reserved: table.reserved() });
    }

    /// A framework does not report changes to its segments, so they are taken from the driver
    /// calls.
    pub(super) fn resize(&mut self, at: &ChangeContext, change: SegmentChange) {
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

    pub(super) fn clear(&mut self, at: &ChangeContext) {
        self.table = None;
        self.tensors.free_all(at);
        self.allocated.bytes.subtract(at.time, u64::MAX);
        self.reserved.subtract(at.time, u64::MAX);
    }

    #[inline]
    fn apply_totals(&mut self, at: &ChangeContext, totals: PoolTotals) {
        self.update_totals_source(TotalsSource::after_report);
        self.allocated.bytes.set(at.time, Some(totals.allocated));
        if self.reserved.current() != Some(totals.reserved) {
            self.reserved.set(at.time, Some(totals.reserved));
        }
    }
}

// All of `Pool`'s fields were released as public, so another would break struct literals and
// patterns. The three released flags therefore store the enum, and only these two methods use them.
#[expect(deprecated, reason = "the flags are the storage")]
impl Pool {
    /// Where the pool's allocated and reserved totals come from.
    pub fn totals_source(&self) -> TotalsSource {
        match (self.is_reconciled, self.states_totals, self.is_polled) {
            (true, _, also_polled) => TotalsSource::Reconciled { also_polled },
            (false, true, also_polled) => TotalsSource::Reported { also_polled },
            (false, false, true) => TotalsSource::Polled,
            (false, false, false) => TotalsSource::Summed,
        }
    }

    pub(super) fn update_totals_source(&mut self, next: impl FnOnce(TotalsSource) -> TotalsSource) {
        let source = next(self.totals_source());
        self.states_totals = source.is_reported();
        self.is_polled = source.is_polled();
        self.is_reconciled = source.is_reconciled();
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
