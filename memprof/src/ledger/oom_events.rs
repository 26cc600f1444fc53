//! What a process held when an allocation failed. The process may be dead a moment later, so its
//! state is copied at once, and readings that arrive just after fill the gaps.

use std::collections::BTreeMap;

use super::memory::ProcessMemory;
use super::oom_request::{OomKind, OomRequest};
use super::recovery::{Grant, Recovery};
use super::{Account, AllocationSite, Pool, SegmentBlocker, Training};
use crate::model::{BlockState, BlockTable, Device, GpuIndex, GpuSnapshot, Nanos, Segment, total};

/// Half of the kept events are the first OOMs, and half the most recent.
const MAX_KEPT_EVENTS: usize = 16;
const MAX_SITES: usize = 8;
/// Once the list is full, at most one OOM in this interval is examined.
const MIN_INTERVAL_NS: Nanos = 100_000_000;
/// Readings this soon after an OOM still describe it.
pub(super) const FOLLOW_UP_WINDOW_NS: Nanos = 1_000_000_000;

#[derive(Clone, Debug)]
pub struct OomEvent {
    pub request: OomRequest,
    pub allocated: Option<u64>,
    pub reserved: Option<u64>,
    pub peak_allocated: Option<u64>,
    pub unattributed: u64,
    /// The largest sites of the framework's tensors, largest first.
    pub tensors: Vec<(AllocationSite, u64)>,
    /// The largest sites of the driver allocations outside the framework, largest first.
    pub libraries: Vec<(AllocationSite, u64)>,
    pub library_bytes: u64,
    pub holes: Option<FreeBlocks>,
    /// Each GPU's first snapshot after the OOM or, until that arrives, the last one before it.
    pub cards: BTreeMap<GpuIndex, GpuSnapshot>,
    /// What the device had free, where an imported file states it.
    pub(crate) stated_free: Option<u64>,
    pub(crate) idle_in_private_pools: u64,
    /// The GPUs whose snapshot from after the OOM has arrived.
    refreshed_gpus: Vec<GpuIndex>,
    /// `allocated` and `reserved` come from an older poll.
    awaits_totals: bool,
    awaits_used: bool,
}

/// The free blocks of a pool, which show how fragmented it is.
#[derive(Clone, Debug)]
pub struct FreeBlocks {
    pub largest: u64,
    /// What `empty_cache()` would give back.
    pub releasable: u64,
    pub is_expandable: bool,
    pub pin: Option<SegmentBlocker>,
}

#[derive(Debug, Default)]
pub struct OomEvents {
    pub kept: Vec<OomEvent>,
    /// The number of OOMs, including those that were not kept.
    pub count: u64,
    /// A pool's failed driver call, until a retry succeeds or the framework gives up.
    pub pending: Option<OomEvent>,
    /// The work since the OOMs of each device.
    pub(super) recoveries: BTreeMap<Device, Recovery>,
    /// The work since `pending`, which a stream-ordered pool never follows with an OOM.
    pub(super) pending_recovery: Option<Recovery>,
    /// What an imported file says of the next OOM: the free bytes, and the idle ones of private pools.
    pub(super) stated: (Option<u64>, u64),
}

impl OomEvents {
    pub(super) fn record(
        &mut self,
        request: OomRequest,
        training: &Training,
        memory: &ProcessMemory,
        snapshots: &BTreeMap<GpuIndex, GpuSnapshot>,
    ) {
        let (stated_free, stated_idle) = std::mem::take(&mut self.stated);
        let capture = || {
            let oom = OomEvent::new(request, memory, snapshots.clone());
            OomEvent {
                stated_free,
                idle_in_private_pools: oom.idle_in_private_pools.max(stated_idle),
                ..oom
            }
        };
        if matches!(request.failure, OomKind::PoolCall(_)) {
            self.pending_recovery = Some(Recovery::new(request, self.count, training));
            return self.pending = Some(capture());
        }
        self.pending = None;
        self.count += 1;
        self.recoveries
            .entry(request.device)
            .and_modify(|recovery| recovery.on_failure(request, self.count, training))
            .or_insert_with(|| Recovery::new(request, self.count, training));
        if self.kept.len() == MAX_KEPT_EVENTS {
            if request.time.saturating_sub(self.kept[MAX_KEPT_EVENTS - 1].request.time)
                < MIN_INTERVAL_NS
            {
                return;
            }
            self.kept.remove(MAX_KEPT_EVENTS / 2);
        }
        self.kept.push(capture());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0 && self.pending.is_none()
    }

    pub(super) fn on_grant(&mut self, device: Device, grant: Grant) {
        let is_pending = self.pending.as_ref().is_some_and(|it| it.request.device == device);
        let pending = self.pending_recovery.as_mut().filter(|_| is_pending);
        for recovery in self.recoveries.get_mut(&device).into_iter().chain(pending) {
            recovery.on_grant(grant);
        }
    }

    pub(super) fn has_pool_failed(&self, thread: u32) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.request.thread == thread)
    }

    /// A successful retry, on the same thread and of the same size, cancels the pending OOM.
    pub(super) fn on_driver_allocation(&mut self, thread: u32, size: u64) {
        self.pending.take_if(|it| (it.request.thread, it.request.size) == (thread, Some(size)));
    }

    pub(super) fn on_driver_change(&mut self) {
        self.kept.iter_mut().for_each(|oom| oom.awaits_used = false);
    }

    pub(super) fn apply_used(&mut self, time: Nanos, device: Device, unattributed: u64) {
        for oom in self.recent(time).filter(|it| it.request.device == device) {
            if std::mem::take(&mut oom.awaits_used) {
                oom.unattributed = unattributed;
            }
        }
    }

    pub(super) fn apply_table(
        &mut self,
        time: Nanos,
        device: Device,
        table: &BlockTable,
        pool: &Pool,
    ) {
        let totals = (Some(table.bytes_in(BlockState::ActiveAllocated)), Some(table.reserved()));
        for oom in self.recent(time).filter(|it| it.request.device == device) {
            if std::mem::take(&mut oom.awaits_totals) {
                (oom.allocated, oom.reserved) = totals;
            }
            if (oom.allocated, oom.reserved) == totals {
                oom.holes = Some(FreeBlocks::of(table, pool));
                oom.idle_in_private_pools = idle_in_private_pools(table);
            }
        }
    }

    pub(super) fn apply_gpu_snapshot(&mut self, time: Nanos, snapshot: &GpuSnapshot) {
        for oom in self.recent(time).filter(|it| !it.refreshed_gpus.contains(&snapshot.gpu)) {
            oom.refreshed_gpus.push(snapshot.gpu);
            let known = oom.cards.entry(snapshot.gpu).or_insert_with(|| snapshot.clone());
            // Another process may have been killed by the same shortage.
            let gone = known
                .tenants
                .iter()
                .filter(|old| snapshot.tenants.iter().all(|new| new.pid != old.pid));
            let processes = snapshot
                .tenants
                .iter()
                .chain(gone.filter(|_| snapshot.used < known.used))
                .cloned()
                .collect();
            *known = GpuSnapshot { tenants: processes, ..snapshot.clone() };
        }
    }

    fn recent(&mut self, time: Nanos) -> impl Iterator<Item = &mut OomEvent> {
        let all = self.kept.iter_mut().chain(&mut self.pending);
        all.filter(move |oom| time.saturating_sub(oom.request.time) < FOLLOW_UP_WINDOW_NS)
    }
}

impl OomEvent {
    /// An OOM that was only counted is seen late, and the job may have freed its tensors since. A
    /// pool that fails has released its empty segments, so unless it is still fragmented like that,
    /// this returns the event as of the allocator's peak.
    pub fn at_the_peak(&self) -> Option<Self> {
        let (allocated, peak) = self.allocated.zip(self.peak_allocated)?;
        let idle = self.reserved?.saturating_sub(allocated);
        let is_fragmented = idle >= (allocated / 3).max(peak / 4)
            && self.holes.as_ref().is_some_and(|holes| holes.releasable <= idle / 2);
        let has_freed_since = peak - peak / 10 > allocated && !is_fragmented;
        (self.request.failure == OomKind::Counted && has_freed_since).then(|| Self {
            allocated: Some(peak),
            reserved: None,
            holes: None,
            ..self.clone()
        })
    }

    /// The most that the pool could have had, where an imported file states what was free.
    pub(crate) fn stated_room(&self) -> Option<u64> {
        Some(total([self.stated_free?, self.reserved?]))
    }

    fn new(
        request: OomRequest,
        memory: &ProcessMemory,
        snapshots: BTreeMap<GpuIndex, GpuSnapshot>,
    ) -> Self {
        let empty = Account::default();
        let account = memory.accounts.get(&request.device).unwrap_or(&empty);
        let pool = &account.pool;
        let largest = |sites: Vec<_>| sites.into_iter().take(MAX_SITES).collect();
        let (allocated, reserved) = memory.mapped_totals(request.device);
        let has_own_totals = matches!(request.failure, OomKind::Framework { .. })
            && pool.totals_source().is_reported();
        let is_async = !pool.is_known() && account.stream_ordered.is_used();
        let is_current = |table: &&BlockTable| {
            Some(table.bytes_in(BlockState::ActiveAllocated)) == pool.allocated.bytes.current()
                && Some(table.reserved()) == pool.reserved.current()
        };
        // An unchanged pool sends no new table, so the last one may be all that describes this OOM.
        let last_table = pool.table.as_ref().map(|(_, table)| table).filter(is_current);
        let table = memory.probed_table(request.device).or_else(|| last_table.cloned());
        Self {
            request,
            allocated: if is_async { Some(account.framework_calls.live()) } else { allocated },
            reserved,
            peak_allocated: pool.allocated.bytes.peak(),
            unattributed: account.unattributed,
            tensors: largest(if is_async {
                account.framework_calls.live_sites()
            } else {
                memory.mapped_sites(request.device, pool)
            }),
            libraries: largest(account.library_calls.live_sites()),
            library_bytes: account.library_calls.live(),
            holes: table.map(|table| FreeBlocks::of(&table, pool)),
            cards: snapshots,
            stated_free: None,
            idle_in_private_pools: last_table.map_or(0, idle_in_private_pools),
            refreshed_gpus: Vec::new(),
            awaits_totals: !has_own_totals && !pool.allocated.is_used(),
            awaits_used: true,
        }
    }
}

fn idle_in_private_pools(table: &BlockTable) -> u64 {
    let private = table.segments.iter().filter(|it| it.private_pool.is_some());
    total(private.map(|it| it.bytes_in(BlockState::Inactive)))
}

impl FreeBlocks {
    fn of(table: &BlockTable, pool: &Pool) -> Self {
        let free = table.blocks().filter(|(segment, _, block)| {
            block.state == BlockState::Inactive && segment.private_pool.is_none()
        });

        Self {
            largest: free.map(|(.., block)| block.size).max().unwrap_or(0),
            releasable: total(table.segments.iter().map(Segment::releasable)),
            is_expandable: table.segments.iter().any(|segment| segment.reservation.is_some()),
            pin: pool.worst_segment_blocker(table),
        }
    }
}
