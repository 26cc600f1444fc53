//! Picks one job's events out of a trace, turns them into ops, and finds where its turns end.

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::job::Job;
use super::turn::{Op, Origin};
use super::turn_builder::{Consumer, Evidence, MAX_REQUEST_BYTES, TurnBuilder};
use crate::analysis::device_view::device_views;
use crate::ledger::{Phase, Training};
use crate::model::{
    BlockTable, Device, DriverChange, Event, EventKind, Extension, Fact, Library, Mark, MemoryKind,
    Nanos, OUT_OF_MEMORY, Owner, PoolTotals, Request, RequestReader, TableReason,
};

pub(super) struct Extractor<'a, C> {
    job: &'a Job<'a>,
    turns: TurnBuilder<'a, C>,
    /// The process uses no other GPU, so an event that names any GPU means this one.
    has_one_gpu: bool,
    uses_driver_pool: bool,
    trains: bool,
    /// When the interpreter began to tear down.
    end: Option<Nanos>,
    requests: RequestReader,
    has_requests: bool,
    training: Training,
    /// [`Training::passes`] at the last allocation.
    passes: u32,
    last_reserved: u64,
    refusals: u8,
    /// The sizes of the libraries' driver allocations, by address or handle, and their sum.
    libraries: FxHashMap<u64, u64>,
    library_bytes: u64,
}

impl<'a, C: Consumer> Extractor<'a, C> {
    pub fn run(job: &'a Job<'a>, consumer: &'a mut C) -> Result<()> {
        let view = &job.view;
        let mut training = Training::default();
        if view.attached_late(Library::is_framework) || view.ledger.resumed.is_some() {
            training.skip_setup();
        }
        let mut extractor = Self {
            job,
            turns: TurnBuilder::new(consumer, training.step),
            has_one_gpu: device_views(view.ledger, view.process).count() == 2,
            uses_driver_pool: job.uses_driver_pool(),
            trains: job.trains(),
            end: view.process.end().filter(|_| view.process.has_torn_down()),
            requests: RequestReader::default(),
            has_requests: false,
            training,
            passes: 0,
            last_reserved: 0,
            refusals: 0,
            libraries: FxHashMap::default(),
            library_bytes: 0,
        };
        (job.play)(&mut |event| extractor.on_event(event))?;
        extractor.turns.finish();
        Ok(())
    }

    fn on_event(&mut self, event: &Event) {
        let request = self.requests.read(event);
        if event.process != self.job.view.process.id {
            return;
        }
        let at = Origin { time: event.time, stack: event.stack };
        match event.kind {
            EventKind::Fact(ref fact) => self.on_fact(event.time, fact),
            _ if self.end.is_some_and(|end| event.time >= end) => {}
            EventKind::Alloc { device, address, size, totals } => {
                let phase = self.phase(event);
                if self.is_mine(device) {
                    self.has_requests |= request.is_some();
                    self.infer_empty_cache(totals);
                    let evidence =
                        Evidence { lacks_request: request.is_none(), ..self.evidence(totals) };
                    let request = request.unwrap_or(Request::implied_by(size));
                    self.turns.allocate(at, phase, address, request, evidence);
                }
            }
            EventKind::Free { device, address, totals, .. } if self.is_mine(device) => {
                self.infer_empty_cache(totals);
                self.turns.free(address, Evidence { totals, ..Evidence::default() });
            }
            EventKind::OutOfMemory { device, size, totals } if self.is_mine(device) => {
                let (phase, evidence) = (self.phase(event), self.evidence(totals));
                self.last_reserved = totals.map_or(0, |it| it.reserved);
                self.turns.refuse(at, phase, size, evidence);
            }
            EventKind::Call { device, status: OUT_OF_MEMORY, .. }
                if self.is_mine(device) && self.is_pool_call(event) =>
            {
                self.refusals = self.refusals.saturating_add(1)
            }
            EventKind::Driver(change) => self.on_driver_change(event, at, change),
            EventKind::Mark(mark) => self.on_mark(event, mark),
            _ => {}
        }
    }

    fn on_fact(&mut self, time: Nanos, fact: &Fact) {
        match fact {
            Fact::Blocks { device, purpose: TableReason::Attach | TableReason::Loss, table }
                if self.is_mine(*device) =>
            {
                self.turns.reconcile(time, table)
            }
            Fact::Exec => {
                self.turns.reconcile(time, &BlockTable::default());
                self.turns.add(Op::EmptyCache);
            }
            _ => match Extension::of(fact) {
                Some(Extension::EmptyCache) => self.turns.add(Op::EmptyCache),
                Some(Extension::PoolExhausted { device, .. }) if self.is_mine(device) => {
                    self.refusals = self.refusals.saturating_add(1)
                }
                Some(Extension::AllocatorSettings { conf, at_run_time: true }) => {
                    self.turns.add(Op::Settings(conf.into()))
                }
                Some(Extension::MemoryLimit { device, bytes }) if self.is_mine(device) => {
                    self.turns.add(Op::Limit(bytes))
                }
                Some(other) => self.turns.on_extension(other),
                None => {}
            },
        }
    }

    fn on_mark(&mut self, event: &Event, mark: Mark) {
        // Any sequence above 0 will do, since no role is inferred here.
        self.training.mark(mark, event, 1, &self.job.view.ledger.stacks);
        if self.training.step != self.turns.step() {
            self.turns.end_turn(self.training.step);
        }
        match mark {
            Mark::BackwardBegan => self.turns.begin_backward(),
            Mark::BackwardEnded => self.turns.end_backward(),
            Mark::RangeEntered(_) | Mark::RangeLeft => {}
        }
    }

    fn on_driver_change(&mut self, event: &Event, at: Origin, change: DriverChange) {
        use DriverChange::{Allocated, Created, Freed, Released};
        match change {
            Allocated { device, kind: MemoryKind::StreamOrdered, address, size, .. }
                if self.uses_driver_pool && self.is_mine(device) =>
            {
                let (phase, request) = (self.phase(event), Request::implied_by(size));
                self.turns.allocate(at, phase, address, request, Evidence::default());
            }
            Freed { address, .. } if self.uses_driver_pool && self.turns.is_live(address) => {
                self.turns.free(address, Evidence::default())
            }
            Allocated { kind: MemoryKind::Managed | MemoryKind::Pinned, .. } => {}
            Allocated { device, address: key, size, .. }
            | Created { device, handle: key, size }
                if self.is_mine(device) && !self.is_pool_call(event) =>
            {
                let size = size.min(MAX_REQUEST_BYTES);
                let before = self.libraries.insert(key, size).unwrap_or(0);
                self.change_libraries(at, before, size);
            }
            Freed { address: key, .. } | Released { handle: key } => self
                .libraries
                .remove(&key)
                .into_iter()
                .for_each(|size| self.change_libraries(at, size, 0)),
            _ => {}
        }
    }

    fn change_libraries(&mut self, at: Origin, freed: u64, taken: u64) {
        self.library_bytes = self.library_bytes.saturating_sub(freed).saturating_add(taken);
        self.turns.add(Op::Libraries { total: self.library_bytes.min(MAX_REQUEST_BYTES), at });
    }

    fn is_mine(&self, device: Device) -> bool {
        let mine = self.job.view.device();
        device == mine || self.has_one_gpu && device != Device::Cpu && mine != Device::Cpu
    }

    /// A call with no stack is taken for the pool's.
    fn is_pool_call(&self, event: &Event) -> bool {
        let owner = &self.job.view.ledger.stacks.stack(event.stack).site.owner;
        owner.as_ref().is_none_or(|it| *it == Owner::Pool)
    }

    /// Ends the turn first, if this request begins the next.
    fn phase(&mut self, event: &Event) -> Phase {
        if event.is_before_tracing(self.job.view.ledger.is_imported()) {
            return Phase::BeforeTracing;
        }
        let stack = self.job.view.ledger.stacks.stack(event.stack);
        let (phase, _) = self.training.classify(event.thread, event.stack, stack);
        let is_new_pass = std::mem::replace(&mut self.passes, self.training.passes) != self.passes;
        // In training, a turn may call the model many times.
        let is_next = self.turns.has_backward_ended().unwrap_or(is_new_pass && !self.trains);
        if phase == Phase::Forward && is_next || self.training.step != self.turns.step() {
            self.turns.end_turn(self.training.step);
        }
        phase
    }

    fn evidence(&mut self, totals: Option<PoolTotals>) -> Evidence {
        Evidence { totals, refusals: std::mem::take(&mut self.refusals), ..Evidence::default() }
    }

    /// A recording that has no requests has no calls of `empty_cache()` either, only their effect.
    fn infer_empty_cache(&mut self, totals: Option<PoolTotals>) {
        let reserved = totals.map_or(0, |it| it.reserved);
        let has_shrunk = reserved < std::mem::replace(&mut self.last_reserved, reserved);
        if has_shrunk && !self.has_requests && self.refusals == 0 {
            self.turns.add(Op::EmptyCache);
        }
    }
}
