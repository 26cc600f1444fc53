//! All that is known of one process.

use std::collections::{BTreeMap, BTreeSet};

use super::context::Context;
use super::copies::Doubt;
use super::memory::Memory;
use super::moment::Moment;
use super::oom_events::{OomEvents, OomKind, OomRequest};
use super::teardown::{Teardown, Verdict};
use super::training::Sequence;
use super::{Accounts, Calls, Phase, SegmentUse, Stacks, Training, Trend, Usage};
use crate::model::{
    BEFORE_TRACING, Device, DriverChange, Event, EventKind, Fact, FunctionId, Gpu, GpuIndex,
    Identity, Level, Library, Nanos, OUT_OF_MEMORY, Owner, Polled, PoolReadError, ProcessId,
    Region, Sample, Segment, StackId, Vendor, Visibility,
};

#[derive(Debug)]
pub struct Process {
    pub id: ProcessId,
    pub parent: Option<u32>,
    pub command: Vec<String>,
    pub first_seen: Nanos,
    pub exited: Option<Nanos>,
    pub libraries: Vec<ProbedLibrary>,
    pub usage: Usage,
    pub calls: BTreeMap<FunctionId, Calls>,
    pub notes: Vec<String>,
    pub training: Training,
    /// The framework whose allocator is looked for from outside, and what is in the way.
    pub framework: Option<Library>,
    pub obstacle: Option<PoolReadError>,
    pub threads: Vec<ThreadStack>,
    /// For each name, how many calls there were, and their sums but for the peak.
    pub regions: BTreeMap<String, (u64, Region)>,
    pub identity: Identity,
    pub incidents: OomEvents,
    /// Once its parent has died: since when it has been idle, if it is.
    pub orphan: Option<Option<Nanos>>,
    /// When the kernel killed it for want of host memory, and its limit.
    pub oom_kill: Option<(Nanos, Option<u64>)>,
    /// It has taken memory through a framework or on a GPU, and so is past its imports.
    pub is_at_work: bool,
    doubt: Option<Doubt>,
    sequence: Sequence,
    visibility: Option<Visibility>,
    memory: Memory,
    teardown: Teardown,
}

#[derive(Debug)]
pub struct ThreadStack {
    pub id: Option<u32>,
    pub name: Option<String>,
    pub stack: StackId,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProbedLibrary {
    pub library: Library,
    pub path: String,
    /// It was in use before the probes were on it.
    pub late: bool,
}

impl Process {
    pub(super) fn new(id: ProcessId, first_seen: Nanos) -> Self {
        Self {
            id,
            parent: None,
            command: Vec::new(),
            first_seen,
            exited: None,
            libraries: Vec::new(),
            usage: Usage::default(),
            calls: BTreeMap::new(),
            notes: Vec::new(),
            training: Training::default(),
            framework: None,
            obstacle: None,
            threads: Vec::new(),
            regions: BTreeMap::new(),
            identity: Identity::default(),
            incidents: OomEvents::default(),
            orphan: None,
            oom_kill: None,
            is_at_work: false,
            doubt: None,
            sequence: 0,
            visibility: None,
            memory: Memory::default(),
            teardown: Teardown::default(),
        }
    }

    /// By the process's own device numbers; [`Self::gpus`] gives the node's.
    pub fn accounts(&self) -> &Accounts {
        &self.memory.accounts
    }

    /// When the interpreter began to tear down or, failing that, when the process exited.
    pub fn end(&self) -> Option<Nanos> {
        self.teardown.since().or(self.exited)
    }

    /// The node's GPU for each ordinal in use, where it can be told.
    pub fn gpus(&self, node: &[Gpu]) -> BTreeMap<u8, GpuIndex> {
        let ordinal =
            |device: &Device| if let Device::Gpu(ordinal) = *device { Some(ordinal) } else { None };
        let ordinals = self.accounts().keys().filter_map(ordinal).collect();
        self.visibility(node).resolve(node, &ordinals, &self.listed_gpus())
    }

    /// How often it has run out of memory, on any device.
    pub fn oom_count(&self) -> u64 {
        self.incidents.count + u64::from(self.oom_kill.is_some() && !self.has_torn_down())
    }

    /// It ended as a Python program does.
    pub fn has_torn_down(&self) -> bool {
        self.teardown.since().is_some()
    }

    pub fn probed_table(&self, device: Device) -> Option<crate::model::BlockTable> {
        self.memory.probed_table(device)
    }

    pub fn segment_use(&self, segment: &Segment) -> Option<SegmentUse> {
        self.memory.usage(segment)
    }

    /// All so far only restated how things stood.
    pub(super) fn resume(&mut self) {
        self.incidents = OomEvents::default();
        self.training.skip_setup();
        self.restart_trends();
    }

    pub(super) fn restart_trends(&mut self) {
        (self.usage.gpu_trends, self.usage.private_trend) = Default::default();
        self.memory.accounts.values_mut().for_each(super::Account::forget_histories);
    }

    pub(super) fn apply(&mut self, event: &Event, context: Context) {
        if let Some(doubt) = self.doubt.take_if(|doubt| doubt.is_ended_by(event)) {
            doubt.end().iter().for_each(|event| self.apply(event, context));
        }
        if self.doubt.as_mut().is_some_and(|doubt| doubt.holds_back(event)) {
            return;
        }
        if let Some(fact) = event.as_fact() {
            return self.learn(event, fact, context.stacks);
        }
        match self.teardown.judge(event, || self.memory.live_count()) {
            Verdict::Count => {}
            Verdict::HoldBack => return,
            Verdict::Resume(held_back) => {
                held_back.iter().for_each(|event| self.count(event, context))
            }
        }
        self.count(event, context);
    }

    fn learn(&mut self, event: &Event, fact: &Fact, stacks: &Stacks) {
        let at = &Moment {
            time: event.time,
            sequence: self.sequence + 1,
            stack: 0,
            phase: Phase::Other,
            nest: 0,
            stacks,
            training: &self.training,
        };
        match fact {
            Fact::Process { parent, command } => {
                self.parent = self.parent.or(*parent);
                if !command.is_empty() {
                    self.command.clone_from(command);
                }
            }
            Fact::Exec => {
                self.memory.clear(at);
                (self.framework, self.obstacle, self.doubt) = (None, None, None);
                self.teardown = Teardown::default();
                self.visibility = None;
                self.libraries.iter_mut().for_each(|library| library.late = false);
            }
            Fact::Library { library, path, late } => {
                if *late && library.is_framework() {
                    self.training.skip_setup();
                }
                if !self.libraries.iter().any(|known| known.path == *path) {
                    self.libraries.push(ProbedLibrary {
                        library: *library,
                        path: path.clone(),
                        late: *late,
                    });
                }
            }
            // The driver reads it once, so the earliest sight of it is the best.
            Fact::Visibility(visibility) => drop(self.visibility.get_or_insert(visibility.clone())),
            Fact::Allocator { framework, obstacle, may_be_copy } => {
                (self.framework, self.obstacle) = (*framework, *obstacle);
                let is_on_gpu = !self.usage.gpus.is_empty()
                    || self.accounts().keys().any(|&it| it != Device::Cpu);
                self.doubt =
                    (*may_be_copy && !is_on_gpu).then(|| self.doubt.take().unwrap_or_default());
            }
            Fact::EarlierPeaks { device, allocated, reserved } => {
                let pool = self.memory.pool(*device);
                pool.allocated.bytes.record_earlier_peak(Some(*allocated));
                pool.reserved.record_earlier_peak(*reserved);
            }
            Fact::Blocks { device, purpose, table } => {
                self.memory.see_table(at, *device, *purpose, table);
                self.incidents.note_table(event.time, *device, table, self.memory.pool(*device));
                self.sequence += 1;
            }
            Fact::Region(call) => {
                let allocated = &mut self.memory.pool(call.device).allocated.bytes;
                allocated.record_earlier_peak(Some(call.peak));
                let nothing =
                    || (0, Region { duration: 0, allocated: 0, freed: 0, ..call.clone() });
                let (calls, sum) = self.regions.entry(call.name.clone()).or_insert_with(nothing);
                *calls += 1;
                sum.duration = sum.duration.saturating_add(call.duration);
                sum.allocated = sum.allocated.saturating_add(call.allocated);
                sum.freed = sum.freed.saturating_add(call.freed);
                sum.peak = sum.peak.max(call.peak);
            }
            Fact::Identity(identity) => self.identity = (**identity).clone(),
            Fact::Orphan { is_idle } => self.orphan = Some(is_idle.then_some(event.time)),
            Fact::OomKilled { limit } => self.oom_kill = Some((event.time, *limit)),
            Fact::Thread { id, name, stack } => {
                self.threads.push(ThreadStack { id: *id, name: name.clone(), stack: *stack });
            }
            Fact::Ending(ending) => {
                self.teardown.begin(event.time, event.thread, *ending, self.memory.live_count())
            }
            Fact::Exited => {
                self.exited.get_or_insert(event.time);
                self.teardown.settle();
            }
            Fact::Note { text } => super::add_note(&mut self.notes, text),
            // The rest are the node's.
            _ => {}
        }
    }

    fn count(&mut self, event: &Event, context: Context) {
        let Context { gpus: node, stacks, .. } = context;
        self.sequence += 1;
        let (time, sequence, stack) = (event.time, self.sequence, event.stack);
        let (phase, nest) = if stack == BEFORE_TRACING {
            (Phase::BeforeTracing, 0)
        } else if event.kind.takes_memory() {
            self.training.place(event.thread, stack, stacks.stack(stack))
        } else {
            (Phase::Other, 0)
        };
        let at = &Moment { time, sequence, stack, phase, nest, stacks, training: &self.training };
        match event.kind {
            EventKind::Alloc { device, address, size, totals } => {
                self.memory.allocate(at, self.narrow(device, node), address, size, totals);
            }
            EventKind::Free { device, address, size, totals } => {
                self.memory.free(at, self.narrow(device, node), address, size, totals);
            }
            EventKind::OutOfMemory { device, size, totals } => {
                self.memory.pool(self.narrow(device, node)).refuse(at, size, totals);
            }
            EventKind::Driver(mut change) => {
                use DriverChange::{Allocated, ContextClosed, Created};
                if let Allocated { device, .. }
                | Created { device, .. }
                | ContextClosed { device, .. } = &mut change
                {
                    *device = self.narrow(*device, node);
                }
                self.memory.change(at, change);
            }
            EventKind::Call { function, size, status, latency, .. } => {
                self.calls.entry(function).or_default().record(latency, status, size, stack);
            }
            EventKind::Mark(mark) => self.training.mark(mark, event, sequence, stacks),
            EventKind::Sample(sample) => self.usage.record(time, sample),
            EventKind::Polled(Polled::Bytes { device, allocated, reserved }) => {
                self.memory.pool(device).poll(at, allocated, reserved);
            }
            EventKind::Polled(Polled::Counts { device, counts }) => {
                let pool = self.memory.pool(device);
                let known = pool.counts.and_then(|counts| counts.out_of_memory).unwrap_or(0);
                pool.count(at, counts);
                if context.level == Level::Counters && counts.out_of_memory > Some(known) {
                    self.note_used(time, node);
                    self.fail(event, device, None, OomKind::Counted, context);
                }
            }
            EventKind::Fact(_) => {}
        }
        self.follow_failures(event, context);
        let starts_work = event.kind.takes_memory()
            || matches!(event.kind, EventKind::Sample(Sample::Gpu { .. }));
        if starts_work && !std::mem::replace(&mut self.is_at_work, true) {
            self.usage.private_trend = Trend::default();
        }
    }

    fn follow_failures(&mut self, event: &Event, context: Context) {
        match event.kind {
            EventKind::OutOfMemory { device, size, .. } => {
                let asked_driver = self.incidents.has_pool_failed(event.thread);
                self.fail(
                    event,
                    device,
                    Some(size).filter(|&it| it > 0),
                    OomKind::Framework { asked_driver },
                    context,
                );
            }
            EventKind::Call { function, device, size, status: OUT_OF_MEMORY, .. } => {
                let is_pools = match &context.stacks.stack(event.stack).site.owner {
                    Some(owner) => *owner == Owner::Pool,
                    None => self.libraries.iter().any(|probed| probed.library.is_framework()),
                };
                let failure =
                    if is_pools { OomKind::PoolCall(function) } else { OomKind::Call(function) };
                self.fail(event, device, Some(size).filter(|&size| size > 0), failure, context);
            }
            EventKind::Driver(change) => {
                self.incidents.note_driver_change();
                if let DriverChange::Allocated { size, .. } | DriverChange::Created { size, .. } =
                    change
                {
                    self.incidents.note_grant(event.thread, size);
                }
            }
            EventKind::Sample(Sample::Gpu { .. }) => self.note_used(event.time, context.gpus),
            _ => {}
        }
    }

    fn fail(
        &mut self,
        event: &Event,
        device: Device,
        size: Option<u64>,
        failure: OomKind,
        context: Context,
    ) {
        let Event { time, thread, stack, .. } = *event;
        let request = OomRequest {
            time,
            device: self.narrow(device, context.gpus),
            thread,
            size,
            stack,
            failure,
        };
        self.memory.pool(request.device);
        self.incidents.record(request, &self.memory, &context.cards.latest);
    }

    fn note_used(&mut self, time: Nanos, node: &[Gpu]) {
        for (ordinal, gpu) in self.gpus(node) {
            let device = Device::Gpu(ordinal);
            if let Some(used) = self.usage.gpus.get(&gpu).and_then(super::TimeSeries::current)
                && let Some(account) = self.memory.accounts.get_mut(&device)
            {
                account.note_used(used);
                self.incidents.note_used(time, device, account.unattributed);
            }
        }
    }

    /// An unknown GPU is the only one that the process sees, or the only one that charges it.
    fn narrow(&self, device: Device, node: &[Gpu]) -> Device {
        if device != Device::UnknownGpu {
            return device;
        }
        let visible = self.visibility(node).visible(node);
        let listed = self.listed_gpus();
        match (listed.first(), listed.len(), visible.len()) {
            (_, _, 1) => Device::Gpu(0),
            (Some(gpu), 1, _) => {
                let known = self
                    .gpus(node)
                    .into_iter()
                    .find(|(_, known)| known == gpu)
                    .map(|(ordinal, _)| ordinal);
                let expected = visible.iter().position(|visible| visible == gpu).unwrap_or(0) as u8;
                Device::Gpu(known.unwrap_or(expected))
            }
            _ => device,
        }
    }

    fn visibility(&self, node: &[Gpu]) -> Visibility {
        let vendor = node.first().map_or(Vendor::Nvidia, |gpu| gpu.vendor);
        self.visibility.clone().unwrap_or_else(|| Visibility::unrestricted(vendor))
    }

    fn listed_gpus(&self) -> BTreeSet<GpuIndex> {
        self.usage.gpus.keys().copied().collect()
    }
}
