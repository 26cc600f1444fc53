//! What a process held at the instant that a request for memory failed. It may be dead a moment
//! later, so all is copied at once; readings that arrive just after then fill the gaps.

use std::collections::BTreeMap;

use super::memory::Memory;
use super::{AllocationSite, Pool, SegmentBlocker};
use crate::model::{
    BlockState, BlockTable, Device, FunctionId, GpuIndex, GpuSnapshot, Nanos, Segment, StackId,
    total,
};

/// The first few and the last few are kept.
const MOST_KEPT: usize = 16;
const MOST_HOLDERS: usize = 8;
/// In a storm, one in this long is looked into.
const STORM_INTERVAL: Nanos = 100_000_000;
const AFTERMATH: Nanos = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OomKind {
    /// The framework gave up, perhaps without having asked the driver.
    Framework { asked_driver: bool },
    /// A library's own call.
    Call(FunctionId),
    /// A pool's call, which the pool may yet recover from.
    PoolCall(FunctionId),
    /// The allocator's count of failures went up.
    Counted,
}

#[derive(Clone, Copy, Debug)]
pub struct OomRequest {
    pub time: Nanos,
    pub device: Device,
    pub thread: u32,
    pub size: Option<u64>,
    pub stack: StackId,
    pub failure: OomKind,
}

#[derive(Clone, Debug)]
pub struct OomEvent {
    pub request: OomRequest,
    pub allocated: Option<u64>,
    pub reserved: Option<u64>,
    pub peak_allocated: Option<u64>,
    pub unattributed: u64,
    /// Largest first: the framework's tensors, and driver allocations beside them.
    pub tensors: Vec<(AllocationSite, u64)>,
    pub libraries: Vec<(AllocationSite, u64)>,
    pub library_bytes: u64,
    pub holes: Option<FreeBlocks>,
    /// The last before it, or the first after.
    pub cards: BTreeMap<GpuIndex, GpuSnapshot>,
    later_cards: Vec<GpuIndex>,
    /// The totals are an older poll's.
    awaits_totals: bool,
    awaits_used: bool,
}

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
    /// With those that were not kept.
    pub count: u64,
    /// A pool's failed call, until the same thread's next word.
    pub pending: Option<OomEvent>,
}

impl OomEvents {
    pub(super) fn record(
        &mut self,
        request: OomRequest,
        memory: &Memory,
        cards: &BTreeMap<GpuIndex, GpuSnapshot>,
    ) {
        let look = || OomEvent::new(request, memory, cards.clone());
        if matches!(request.failure, OomKind::PoolCall(_)) {
            return self.pending = Some(look());
        }
        self.pending = None;
        self.count += 1;
        if self.kept.len() == MOST_KEPT {
            if request.time.saturating_sub(self.kept[MOST_KEPT - 1].request.time) < STORM_INTERVAL {
                return;
            }
            self.kept.remove(MOST_KEPT / 2);
        }
        self.kept.push(look());
    }

    pub(super) fn has_pool_failed(&self, thread: u32) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.request.thread == thread)
    }

    /// The driver gave a thread this much.
    pub(super) fn note_grant(&mut self, thread: u32, size: u64) {
        self.pending.take_if(|it| (it.request.thread, it.request.size) == (thread, Some(size)));
    }

    pub(super) fn note_driver_change(&mut self) {
        self.kept.iter_mut().for_each(|incident| incident.awaits_used = false);
    }

    pub(super) fn note_used(&mut self, time: Nanos, device: Device, unattributed: u64) {
        for incident in self.recent(time).filter(|it| it.request.device == device) {
            if std::mem::take(&mut incident.awaits_used) {
                incident.unattributed = unattributed;
            }
        }
    }

    pub(super) fn note_table(
        &mut self,
        time: Nanos,
        device: Device,
        table: &BlockTable,
        pool: &Pool,
    ) {
        let totals = (Some(table.bytes_in(BlockState::ActiveAllocated)), Some(table.reserved()));
        for incident in self.recent(time).filter(|it| it.request.device == device) {
            if std::mem::take(&mut incident.awaits_totals) {
                (incident.allocated, incident.reserved) = totals;
            }
            if (incident.allocated, incident.reserved) == totals {
                incident.holes = Some(FreeBlocks::of(table, pool));
            }
        }
    }

    pub(super) fn note_card(&mut self, time: Nanos, card: &GpuSnapshot) {
        for incident in self.recent(time).filter(|it| !it.later_cards.contains(&card.gpu)) {
            incident.later_cards.push(card.gpu);
            let known = incident.cards.entry(card.gpu).or_insert_with(|| card.clone());
            // A neighbour may have been ended by the same shortage.
            let gone = known
                .tenants
                .iter()
                .filter(|old| card.tenants.iter().all(|new| new.pid != old.pid));
            let tenants = card
                .tenants
                .iter()
                .chain(gone.filter(|_| card.used < known.used))
                .cloned()
                .collect();
            *known = GpuSnapshot { tenants, ..card.clone() };
        }
    }

    fn recent(&mut self, time: Nanos) -> impl Iterator<Item = &mut OomEvent> {
        let all = self.kept.iter_mut().chain(&mut self.pending);
        all.filter(move |incident| time.saturating_sub(incident.request.time) < AFTERMATH)
    }
}

impl OomEvent {
    /// One that was only counted is seen late, and the job may have let go of its tensors since. A
    /// pool that fails has released its empty segments, so unless it is still fragmented like that,
    /// this gives the incident as of the allocator's peak.
    pub fn at_the_peak(&self) -> Option<Self> {
        let (allocated, peak) = self.allocated.zip(self.peak_allocated)?;
        let idle = self.reserved?.saturating_sub(allocated);
        let is_fragmented = idle >= (allocated / 3).max(peak / 4)
            && self.holes.as_ref().is_some_and(|holes| holes.releasable <= idle / 2);
        let has_moved_on = peak - peak / 10 > allocated && !is_fragmented;
        (self.request.failure == OomKind::Counted && has_moved_on).then(|| Self {
            allocated: Some(peak),
            reserved: None,
            holes: None,
            ..self.clone()
        })
    }

    fn new(request: OomRequest, memory: &Memory, cards: BTreeMap<GpuIndex, GpuSnapshot>) -> Self {
        let nothing = super::Account::default();
        let account = memory.accounts.get(&request.device).unwrap_or(&nothing);
        let pool = &account.pool;
        let largest = |table: &super::Attribution| {
            table.live_sites().into_iter().take(MOST_HOLDERS).collect()
        };
        let has_own_totals = matches!(request.failure, OomKind::Framework { .. })
            && pool.totals_source().is_reported();
        let is_async = !pool.is_known() && account.stream_ordered.is_used();
        let is_current = |table: &&BlockTable| {
            Some(table.bytes_in(BlockState::ActiveAllocated)) == pool.allocated.bytes.current()
                && Some(table.reserved()) == pool.reserved.current()
        };
        let table = pool.table.as_ref().map(|(_, table)| table);
        let table = table.filter(|_| request.failure == OomKind::Counted).filter(is_current);
        let table = memory.probed_table(request.device).or(table.cloned());
        Self {
            request,
            allocated: if is_async {
                Some(account.framework_calls.live())
            } else {
                pool.allocated.bytes.current()
            },
            reserved: pool.reserved.current(),
            peak_allocated: pool.allocated.bytes.peak(),
            unattributed: account.unattributed,
            tensors: largest(if is_async { &account.framework_calls } else { &pool.tensors }),
            libraries: largest(&account.library_calls),
            library_bytes: account.library_calls.live(),
            holes: table.map(|table| FreeBlocks::of(&table, pool)),
            cards,
            later_cards: Vec::new(),
            awaits_totals: !has_own_totals && !pool.allocated.is_used(),
            awaits_used: true,
        }
    }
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
