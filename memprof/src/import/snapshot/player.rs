//! Turns a prepared snapshot into the events that a trace at level `tensor` would have had.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::entry::{Action, Entry, Marks, Merge};
use crate::import::session;
use crate::model::{
    BEFORE_TRACING, BlockState, BlockTable, Device, DriverChange, Event, EventKind, Extension,
    Fact, Library, Mark, MemoryKind, Nanos, PeakStat, Polled, PoolTotals, ProcessId, RangeId,
    Request, StackId, TableReason,
};

/// A snapshot names no thread, and 0 means none.
const THREAD: u32 = 1;

pub struct Snapshot {
    /// The session, the notes and the stacks.
    pub(super) opening: Vec<Event>,
    pub(super) rank: Option<u32>,
    pub(super) conf: Option<String>,
    pub(super) devices: Vec<DevicePlan>,
    pub(super) entries: Vec<Entry>,
    /// Each device's part of `entries`, and then that of the ranges.
    pub(super) histories: Vec<Range<usize>>,
    pub(super) streams: Vec<u64>,
    pub(super) step_range: RangeId,
    pub(super) segment_stack: StackId,
}

pub(super) struct DevicePlan {
    pub initial: BlockTable,
    /// By address, for the blocks of `initial` that have one.
    pub initial_stacks: FxHashMap<u64, StackId>,
    /// By the index of the entry in the device's history.
    pub at_ooms: BTreeMap<usize, BlockTable>,
    pub ends_early: bool,
    pub last: BlockTable,
}

struct Player<'a> {
    snapshot: &'a Snapshot,
    sink: &'a mut dyn FnMut(&Event),
    process: ProcessId,
    time: Nanos,
    /// 0 for what is older than the history.
    thread: u32,
    totals: Vec<PoolTotals>,
    has_sent_request: bool,
}

impl Snapshot {
    pub fn play(&self, sink: &mut dyn FnMut(&Event)) {
        self.opening.iter().for_each(&mut *sink);
        let process = session::process_id(0, self.rank.unwrap_or(0).into());
        let (time, thread, totals, has_sent_request) = Default::default();
        let mut player =
            Player { snapshot: self, sink, process, time, thread, totals, has_sent_request };
        player.begin();
        player.thread = THREAD;
        let mut merge = Merge(self.histories.clone());
        while let Some((ordinal, index)) = merge.next(&self.entries) {
            player.play(ordinal, index);
        }
        player.end();
    }
}

impl Player<'_> {
    #[inline]
    fn emit(&mut self, stack: StackId, kind: EventKind) {
        (self.sink)(&Event {
            time: self.time,
            process: self.process,
            thread: self.thread,
            stack,
            kind,
        });
    }

    fn fact(&mut self, fact: impl Into<Fact>) {
        (self.sink)(&Event::fact(self.time, self.process, fact.into()));
    }

    fn table(&mut self, ordinal: usize, purpose: TableReason, table: &BlockTable) {
        self.fact(Fact::Blocks {
            device: Device::Gpu(ordinal as u8),
            purpose,
            table: table.clone(),
        });
    }

    /// What is older than the history becomes a checkpoint.
    fn begin(&mut self) {
        let snapshot = self.snapshot;
        self.fact(Fact::Process { parent: None, command: vec!["imported".into()] });
        self.fact(session::rank_identity(snapshot.rank));
        self.fact(Fact::Allocator {
            framework: Some(Library::Torch),
            obstacle: None,
            may_be_copy: false,
        });
        if let Some(conf) = snapshot.conf.clone() {
            self.fact(Extension::AllocatorSettings { conf, at_run_time: false });
        }
        for (ordinal, plan) in snapshot.devices.iter().enumerate() {
            self.totals.push(PoolTotals { allocated: 0, reserved: plan.initial.reserved() });
            for (segment, address, block) in plan.initial.blocks() {
                if block.state == BlockState::ActiveAllocated {
                    let stack =
                        plan.initial_stacks.get(&address).copied().unwrap_or(BEFORE_TRACING);
                    let request = Request { size: block.requested, stream: segment.stream };
                    self.allocate(ordinal, address, block.size, request, stack);
                }
            }
            if !plan.initial.segments.is_empty() {
                self.table(ordinal, TableReason::Attach, &plan.initial);
                self.poll(ordinal);
            }
        }
        if self.totals.iter().any(|it| it.reserved > 0) {
            (self.sink)(&Event::fact(0, ProcessId::NODE, Fact::Resumed));
        }
    }

    fn end(&mut self) {
        for (ordinal, plan) in self.snapshot.devices.iter().enumerate() {
            if plan.ends_early || !plan.last.segments.is_empty() {
                let reason = if plan.ends_early { TableReason::Loss } else { TableReason::Look };
                self.table(ordinal, reason, &plan.last);
            }
        }
        (self.sink)(&Event::fact(self.time, ProcessId::NODE, Fact::Closed));
    }

    #[inline]
    fn allocate(
        &mut self,
        ordinal: usize,
        address: u64,
        size: u64,
        request: Request,
        stack: StackId,
    ) {
        let (device, totals) = (Device::Gpu(ordinal as u8), &mut self.totals[ordinal]);
        totals.allocated = totals.allocated.saturating_add(size);
        let totals = Some(*totals);
        if !std::mem::replace(&mut self.has_sent_request, true)
            || request != Request::implied_by(size)
        {
            self.emit(0, Request::encode(Some(request), device));
        }
        self.emit(stack, EventKind::Alloc { device, address, size, totals });
    }

    /// States the totals where no block's event does.
    fn poll(&mut self, ordinal: usize) {
        let steady = |current| PeakStat { current, peak: current };
        let PoolTotals { allocated, reserved } = self.totals[ordinal];
        let (device, allocated, reserved) =
            (Device::Gpu(ordinal as u8), steady(allocated), Some(steady(reserved)));
        self.emit(0, EventKind::Polled(Polled::Bytes { device, allocated, reserved }));
    }

    #[inline]
    fn play(&mut self, ordinal: usize, index: usize) {
        let snapshot = self.snapshot;
        let Entry { time, address, size, block_size, stack, stream, action, marks } =
            snapshot.entries[index];
        let device = Device::Gpu(ordinal as u8);
        self.time = time;
        if marks != Marks::default() {
            self.marks(device, marks);
        }
        match action {
            Action::Alloc => {
                let request = Request { size, stream: snapshot.streams[usize::from(stream)] };
                self.allocate(ordinal, address, block_size, request, stack);
            }
            Action::Free | Action::FreeRequested | Action::FreeCompleted if block_size > 0 => {
                let totals = &mut self.totals[ordinal];
                totals.allocated = totals.allocated.saturating_sub(block_size);
                let totals = Some(*totals);
                self.emit(0, EventKind::Free { device, address, size: block_size, totals });
            }
            Action::SegmentAlloc
            | Action::SegmentMap
            | Action::SegmentFree
            | Action::SegmentUnmap => self.change_segment(ordinal, action, address, size),
            Action::Oom => {
                let position = index - snapshot.histories[ordinal].start;
                if let Some(table) = snapshot.devices[ordinal].at_ooms.get(&position) {
                    self.table(ordinal, TableReason::Look, table);
                }
                for _ in 0..session::ATTEMPTS_BEFORE_OOM {
                    self.fact(Extension::PoolExhausted {
                        device,
                        free: Some(address),
                        idle_in_private_pools: 0,
                    });
                }
                self.emit(
                    stack,
                    EventKind::OutOfMemory { device, size, totals: Some(self.totals[ordinal]) },
                );
            }
            Action::RangeEntered | Action::OptimizerEntered => {
                self.emit(0, EventKind::Mark(Mark::RangeEntered(size as RangeId)))
            }
            Action::RangeLeft => self.emit(0, EventKind::Mark(Mark::RangeLeft)),
            _ => {}
        }
    }

    fn marks(&mut self, device: Device, marks: Marks) {
        let all = [
            (Marks::BACKWARD_ENDED, Mark::BackwardEnded),
            (Marks::STEP_LEFT, Mark::RangeLeft),
            (Marks::STEP_ENTERED, Mark::RangeEntered(self.snapshot.step_range)),
            (Marks::BACKWARD_BEGAN, Mark::BackwardBegan),
        ];
        for (_, mark) in all.into_iter().filter(|it| marks.has(it.0)) {
            self.emit(0, EventKind::Mark(mark));
        }
        if marks.has(Marks::EMPTY_CACHE) {
            self.fact(Extension::EmptyCache);
        }
        if marks.has(Marks::RETRY) {
            self.fact(Extension::PoolExhausted { device, free: None, idle_in_private_pools: 0 });
        }
    }

    fn change_segment(&mut self, ordinal: usize, action: Action, address: u64, size: u64) {
        let (device, kind) = (Device::Gpu(ordinal as u8), MemoryKind::Plain);
        let reserved = &mut self.totals[ordinal].reserved;
        *reserved = match action.releases_memory() {
            true => reserved.saturating_sub(size),
            false => reserved.saturating_add(size),
        };
        match action {
            Action::SegmentAlloc => {
                let change = DriverChange::Allocated { device, context: 0, kind, address, size };
                self.emit(self.snapshot.segment_stack, EventKind::Driver(change));
            }
            Action::SegmentFree => {
                self.emit(0, EventKind::Driver(DriverChange::Freed { kind, address }))
            }
            Action::SegmentUnmap => self.poll(ordinal),
            _ => {}
        }
    }
}
