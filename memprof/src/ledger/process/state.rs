//! One process's state.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use crate::ledger::allocator_config::AllocatorConfig;
use crate::ledger::fork_filter::ForkFilter;
use crate::ledger::heap::HeapHistory;
use crate::ledger::loops::Loops;
use crate::ledger::memory::ProcessMemory;
use crate::ledger::oom_events::OomEvents;
use crate::ledger::sleep::Sleep;
use crate::ledger::teardown::Teardown;
use crate::ledger::training::Sequence;
use crate::ledger::{Account, Accounts, Calls, SegmentUse, Training, Usage};
use crate::model::{
    BlockTable, Device, EventKind, ExitStatus, FunctionId, Identity, Library, Nanos, PoolReadError,
    ProcessId, ReadFailure, Region, Segment, StackId, Visibility,
};

const MIN_NANOS_TO_FIND_POOL: Nanos = 2_000_000_000;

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
    /// The framework whose allocator is read from outside.
    pub framework: Option<Library>,
    /// Why that allocator cannot be read.
    pub obstacle: Option<PoolReadError>,
    pub threads: Vec<ThreadStack>,
    /// For each profiled function, the number of calls and their sums. The peak is their maximum.
    pub regions: BTreeMap<String, (u64, Region)>,
    pub identity: Identity,
    /// The OOMs that the process met, apart from a kill by the kernel.
    pub incidents: OomEvents,
    /// `Some` once the parent has died. It holds the time at which the process went idle, if it has.
    pub orphan: Option<Option<Nanos>>,
    /// When the kernel's OOM killer ended the process, and its cgroup's memory limit.
    pub oom_kill: Option<(Nanos, Option<u64>)>,
    /// The process has allocated through a framework or on a GPU, and so is past its imports.
    pub is_at_work: bool,
    pub(crate) heap: HeapHistory,
    pub(crate) loops: Loops,
    pub(crate) allocator_config: AllocatorConfig,
    /// The process was running during a gap or a loss of events.
    pub(in crate::ledger) has_missed_events: bool,
    pub(in crate::ledger) used_stacks: FxHashSet<StackId>,
    /// For each device, the time of an unconfirmed sample that may have raced with a driver call.
    pub(super) raced_samples: BTreeMap<Device, Nanos>,
    pub(super) exit_status: Option<ExitStatus>,
    pub(super) read_failure: Option<ReadFailure>,
    pub(super) fork_filter: Option<ForkFilter>,
    pub(super) sequence: Sequence,
    pub(super) visibility: Option<Visibility>,
    pub(super) memory: ProcessMemory,
    pub(super) teardown: Teardown,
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
    /// The library was in use before the probes were attached.
    pub late: bool,
}

impl Process {
    pub(in crate::ledger) fn new(id: ProcessId, first_seen: Nanos) -> Self {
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
            heap: HeapHistory::default(),
            loops: Loops::default(),
            allocator_config: AllocatorConfig::default(),
            has_missed_events: false,
            used_stacks: FxHashSet::default(),
            raced_samples: BTreeMap::new(),
            exit_status: None,
            read_failure: None,
            fork_filter: None,
            sequence: 0,
            visibility: None,
            memory: ProcessMemory::default(),
            teardown: Teardown::default(),
        }
    }

    /// The accounts by the process's own device ordinals. [`Self::gpus`] maps those to the node's
    /// GPUs.
    pub fn accounts(&self) -> &Accounts {
        &self.memory.accounts
    }

    pub(in crate::ledger) fn account_mut(&mut self, device: Device) -> Option<&mut Account> {
        self.memory.accounts.get_mut(&device)
    }

    /// When the interpreter began to tear down or, failing that, when the process exited.
    pub fn end(&self) -> Option<Nanos> {
        self.teardown.since().or(self.exited)
    }

    /// How the process ended, if that is known.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.exit_status
    }

    /// Why the framework's allocator cannot be read, if it cannot.
    pub fn unreadable_reason(&self) -> Option<&'static str> {
        // A process that was on a GPU so briefly may have started its allocator after the last poll.
        let was_brief = self.end().is_some_and(|end| {
            self.usage.gpus.values().all(|used| used.known_duration(end) < MIN_NANOS_TO_FIND_POOL)
        });
        let was_missed = was_brief && self.obstacle == Some(PoolReadError::NotFound);
        let failure = self.read_failure.or(was_missed.then_some(ReadFailure::Exited));
        failure.map(ReadFailure::reason).or(self.obstacle.map(PoolReadError::reason))
    }

    /// The device and size of what a free, a release or an unmap refers to, which its event may
    /// lack. Call it before the event is applied.
    pub(crate) fn target_of(&self, kind: &EventKind) -> Option<(Device, Option<u64>)> {
        self.memory.target_of(kind)
    }

    /// How often the process has run out of memory, on any device.
    pub fn oom_count(&self) -> u64 {
        self.incidents.count + u64::from(self.oom_kill.is_some() && !self.has_torn_down())
    }

    /// The last step of a job that trains.
    pub(crate) fn last_step(&self) -> Option<u32> {
        self.training.last_step(self.end().is_none() || self.oom_count() > 0)
    }

    /// Whether the process was running during a gap or a loss of events.
    pub(crate) fn has_missed_events(&self) -> bool {
        self.has_missed_events
    }

    /// Whether the Python interpreter began an orderly teardown.
    pub fn has_torn_down(&self) -> bool {
        self.teardown.since().is_some()
    }

    pub fn probed_table(&self, device: Device) -> Option<BlockTable> {
        self.memory.probed_table(device)
    }

    /// The address and size of each traced segment of a pool, in order of address.
    pub(crate) fn pool_segments(&self, device: Device) -> Vec<(u64, u64)> {
        let plain = self.memory.allocations.segments(device);
        let mut all: Vec<_> = plain.chain(self.memory.virtual_memory.segments(device)).collect();
        all.sort_unstable();
        all.dedup();
        all
    }

    pub(crate) fn sleep(&self, device: Device) -> Option<&Sleep> {
        self.memory.sleeps.get(&device)
    }

    /// The pool's allocated and reserved bytes, less those that were traced being unmapped.
    pub(crate) fn mapped_totals(&self, device: Device) -> (Option<u64>, Option<u64>) {
        self.memory.mapped_totals(device)
    }

    pub(crate) fn unmapped_in(&self, segment: &Segment) -> u64 {
        self.memory.virtual_memory.unmapped_at(segment.address).map_or(0, |(_, bytes)| bytes)
    }

    pub fn segment_use(&self, segment: &Segment) -> Option<SegmentUse> {
        self.memory.usage(segment)
    }

    /// The events so far were a checkpoint, so they count as neither OOMs nor growth.
    pub(in crate::ledger) fn resume(&mut self) {
        self.incidents = OomEvents::default();
        self.training.skip_setup();
        self.restart_trends();
    }

    pub(in crate::ledger) fn restart_trends(&mut self) {
        (self.usage.gpu_trends, self.usage.private_trend) = Default::default();
        self.memory.accounts.values_mut().for_each(Account::clear_trends);
    }
}
