//! Folds events into who holds what. Live and replayed events take this same path.

mod account;
mod allocation_counter;
mod allocations;
mod allocator_config;
mod attribution;
mod attribution_stats;
mod call_path;
mod calls;
mod change_context;
mod checkpoint;
mod checkpoint_writer;
mod downsampler;
mod evaluation;
mod fork_filter;
mod gaps;
mod gpu_snapshots;
mod grants;
mod heap;
mod held_blocks;
mod histogram;
mod journal;
mod jump;
mod library_loops;
mod loops;
mod memory;
mod memory_checkpoint;
mod memory_sleep;
mod node_context;
mod notes;
mod oom_events;
mod oom_request;
mod pool;
mod process;
mod recovery;
mod roles;
mod site_history;
mod site_timeline;
mod skips;
mod sleep;
mod stacks;
mod steps;
mod survivors;
mod teardown;
mod time_series;
mod totals_source;
mod training;
mod trend;
mod usage;
mod virtual_memory;

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

pub use self::account::{Account, Accounts};
pub use self::allocation_counter::AllocationCounter;
pub use self::attribution::Attribution;
pub(crate) use self::attribution::{BlockChange, RoleTally};
pub use self::attribution_stats::{AttributionKey, AttributionStats};
pub(crate) use self::call_path::CallPath;
pub use self::calls::{CallErrors, Calls};
pub(crate) use self::downsampler::{Downsampler, Mergeable};
use self::gaps::Gaps;
pub use self::gpu_snapshots::GpuSnapshots;
pub(crate) use self::grants::Grants;
pub(crate) use self::held_blocks::HeldBlocks;
pub use self::histogram::Log2Histogram;
pub(crate) use self::journal::BlockKind;
pub(crate) use self::jump::Jump;
use self::node_context::NodeContext;
use self::notes::add_note;
use self::oom_events::FOLLOW_UP_WINDOW_NS;
pub use self::oom_events::OomEvent;
pub use self::oom_request::OomKind;
pub use self::pool::{Pool, SegmentBlocker, SegmentUse};
pub use self::process::{ProbedLibrary, Process, ThreadStack};
pub(crate) use self::recovery::OomOutcome;
pub use self::roles::Roles;
pub use self::site_history::SiteHistory;
pub use self::site_timeline::SiteSnapshot;
pub(crate) use self::sleep::Sleep;
pub use self::stacks::{AllocationSite, Stacks};
pub(crate) use self::survivors::{LoopTurns, Survivors};
pub use self::time_series::TimeSeries;
pub use self::totals_source::TotalsSource;
pub use self::training::{Phase, RangeTimes, Training};
pub use self::trend::{Progress, Trend, TrendPoint};
pub use self::usage::Usage;
#[doc(hidden)]
pub use crate::compat::ledger::*;
use crate::model::{
    Alert, Device, Event, EventKind, Extension, Fact, FunctionId, Gap, Gpu, GpuIndex, ImportedFile,
    Level, Library, LossReason, Nanos, ProcessId, Provenance, Request, SessionInfo, Thresholds,
    WITHOUT_EBPF,
};

const MAX_ALERTS: usize = 1000;

#[derive(Debug, Default)]
pub struct Ledger {
    pub session: Option<SessionInfo>,
    /// The recording was closed, and not cut off by a kill.
    pub closed: bool,
    pub duration: Nanos,
    pub events: u64,
    pub losses: BTreeMap<LossReason, u64>,
    pub notes: Vec<String>,
    pub node: Usage,
    pub thresholds: Thresholds,
    /// The most recent alerts, oldest first.
    pub alerts: VecDeque<(Nanos, Alert)>,
    pub alert_count: usize,
    /// How many exited processes [`Self::forget_exited`] has dropped.
    pub forgotten: usize,
    /// The time of the checkpoint that the recording starts from, if it is part of a longer trace.
    pub resumed: Option<Nanos>,
    /// The snapshots of each GPU's processes.
    pub cards: GpuSnapshots,
    pub stacks: Stacks,
    pub functions: BTreeMap<FunctionId, String>,
    /// The processes, in the order in which they were first seen.
    processes: Vec<Process>,
    positions: FxHashMap<ProcessId, usize>,
    /// The position of the last process to have each PID.
    pids: FxHashMap<u32, usize>,
    /// The processes whose last OOM a GPU snapshot may still describe, with its time.
    recent_ooms: BTreeMap<ProcessId, Nanos>,
    gaps: Gaps,
    provenance: Option<Provenance>,
    /// The first this many processes were there at the last gap or loss.
    marked_processes: usize,
    /// Stacks were retired since the last were forgotten.
    has_new_retired: bool,
}

impl<'a> FromIterator<&'a Event> for Ledger {
    fn from_iter<I: IntoIterator<Item = &'a Event>>(events: I) -> Self {
        let mut ledger = Self::default();
        events.into_iter().for_each(|event| ledger.apply(event));
        ledger
    }
}

impl Ledger {
    pub fn processes(&self) -> &[Process] {
        &self.processes
    }

    pub fn process(&self, id: ProcessId) -> Option<&Process> {
        self.positions.get(&id).map(|&position| &self.processes[position])
    }

    pub fn process_with_pid(&self, pid: u32) -> Option<&Process> {
        self.pids.get(&pid).map(|&position| &self.processes[position])
    }

    pub fn gpus(&self) -> &[Gpu] {
        self.session.as_ref().map_or(&[], |session| &session.gpus)
    }

    /// Whether `gpu` has no memory of its own, so that its totals are the host's.
    pub(crate) fn has_unified_memory(&self, gpu: GpuIndex) -> bool {
        let host_bytes = self.session.as_ref().and_then(|session| session.host_total_bytes);
        let gpu = self.gpus().get(usize::from(gpu)).filter(|_| !self.is_imported());
        gpu.is_some_and(|gpu| gpu.shares_memory_with(host_bytes))
    }

    pub fn is_imported(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.imported_from.is_some())
    }

    /// The kind of file that the trace was imported from, unless it is gpu-memory-profiler's.
    pub(crate) fn imported_file(&self) -> Option<ImportedFile> {
        self.provenance.map(|it| it.file)
    }

    /// Whether the events' times are real, and not just their order.
    pub(crate) fn has_times(&self) -> bool {
        self.provenance.is_none_or(|it| it.has_times)
    }

    pub fn level(&self) -> Level {
        self.session.as_ref().map_or(Level::Counters, |session| session.level)
    }

    /// Whether only the preloaded library traced, which sees nothing but PyTorch.
    pub(crate) fn lacks_ebpf(&self) -> bool {
        self.notes.iter().any(|note| note.starts_with(WITHOUT_EBPF))
    }

    /// The level at which one process was traced.
    pub(crate) fn level_of(&self, process: &Process) -> Level {
        let is_hooked = process.libraries.iter().any(|it| it.library == Library::Torch);
        if is_hooked || !self.lacks_ebpf() { self.level() } else { Level::Counters }
    }

    /// The time that a process's current values refer to.
    pub fn end_of(&self, process: &Process) -> Nanos {
        process.end().unwrap_or(self.duration).max(process.first_seen)
    }

    pub fn lost_events(&self) -> u64 {
        self.losses.values().fold(0, |sum, count| count.saturating_add(sum))
    }

    /// Why parts of the trace are missing, apart from the events that are counted as lost.
    pub fn gaps(&self) -> impl Iterator<Item = Gap> {
        self.gaps.all()
    }

    /// Whether a gap may hide what `process` did.
    pub(crate) fn has_gap_in(&self, process: &Process) -> bool {
        self.gaps.open().next().is_some() && process.exited.is_none()
            || process.has_missed_events && self.gaps().next().is_some()
    }

    pub fn apply(&mut self, event: &Event) {
        if Request::is_encoded_in(&event.kind) {
            return;
        }
        self.events += 1;
        self.duration = self.duration.max(event.time);
        if event.process == ProcessId::NODE {
            return self.apply_to_node(event);
        }
        let position = *self.positions.entry(event.process).or_insert_with(|| {
            self.pids.insert(event.process.pid(), self.processes.len());
            let mut process = Process::new(event.process, event.time);
            process.has_missed_events = self.gaps.is_collector_dead();
            self.processes.push(process);
            self.processes.len() - 1
        });
        let gpus = self.session.as_ref().map_or(&[][..], |session| &session.gpus);
        let context = NodeContext {
            gpus,
            is_unprobed: self.level_of(&self.processes[position]) == Level::Counters
                || self.gaps.is_collector_dead(),
            is_imported: self.provenance.is_some(),
            stacks: &self.stacks,
            gpu_snapshots: &self.cards,
        };
        let process = &mut self.processes[position];
        let ooms = process.incidents.count;
        process.apply(event, context);
        if process.incidents.count > ooms || ooms > 0 && event.kind.is_out_of_memory() {
            self.recent_ooms.insert(event.process, event.time);
        }
    }

    /// The changes to a device's blocks since the last call. The first call gives all live blocks.
    #[inline]
    pub(crate) fn drain_changes(
        &mut self,
        process: ProcessId,
        device: Device,
        take: impl FnMut(BlockKind, BlockChange),
    ) {
        let Some(&position) = self.positions.get(&process) else { return };
        if let Some(account) = self.processes[position].account_mut(device) {
            account.drain_changes(take);
        }
    }

    /// Keeps a ledger that runs for months from growing with every process and stack that it has
    /// seen.
    pub fn forget_exited(&mut self, before: Nanos) {
        self.retain_processes(|process| process.exited.is_none_or(|time| time >= before));
    }

    /// Forgets the other processes, and the retired stacks that only they used.
    pub(crate) fn retain_processes(&mut self, mut keep: impl FnMut(&Process) -> bool) {
        let count = self.processes.len();
        let (marked, mut position) = (self.marked_processes, 0);
        self.processes.retain(|process| {
            let is_kept = keep(process);
            self.marked_processes -= usize::from(!is_kept && position < marked);
            position += 1;
            is_kept
        });
        if std::mem::take(&mut self.has_new_retired) || self.processes.len() < count {
            let is_used = |id| self.processes.iter().any(|it| it.used_stacks.contains(&id));
            self.stacks.forget_retired(is_used);
        }
        if self.processes.len() < count {
            self.forgotten += count - self.processes.len();
            self.processes.shrink_to(2 * self.processes.len());
            self.positions = self.processes.iter().map(|process| process.id).zip(0..).collect();
            self.pids = self.processes.iter().map(|process| process.id.pid()).zip(0..).collect();
            self.cards.reset_end_snapshots();
        }
    }

    /// Drops the trends, so that leak detection starts again from now.
    pub fn restart_trends(&mut self) {
        self.processes.iter_mut().for_each(Process::restart_trends);
    }

    fn apply_to_node(&mut self, event: &Event) {
        if let EventKind::Sample(sample) = event.kind {
            self.node.record(event.time, 0, sample);
        }
        match event.as_fact() {
            Some(Fact::Session(session)) => self.session = Some(session.clone()),
            Some(Fact::Frame { id, frame }) => self.stacks.define_frame(*id, frame),
            Some(Fact::Stack { id, stack }) => self.stacks.define_stack(*id, stack),
            Some(Fact::Range { id, name }) => self.stacks.define_range(*id, name),
            Some(Fact::Card(snapshot)) => {
                let traced = snapshot.tenants.iter().filter(|listed| {
                    let usage = self
                        .process_with_pid(listed.pid)
                        .and_then(|it| it.usage.gpus.get(&snapshot.gpu));
                    usage.is_some_and(|used| used.current() == listed.used)
                });
                self.cards.record(event.time, snapshot, traced.count());
                self.recent_ooms
                    .retain(|_, time| event.time.saturating_sub(*time) < FOLLOW_UP_WINDOW_NS);
                for &position in self.recent_ooms.keys().filter_map(|id| self.positions.get(id)) {
                    self.processes[position].incidents.apply_gpu_snapshot(event.time, snapshot);
                }
            }
            Some(Fact::Thresholds(thresholds)) => self.thresholds = *thresholds,
            Some(Fact::Alert(alert)) => {
                if self.alerts.len() == MAX_ALERTS {
                    self.alerts.pop_front();
                }
                self.alert_count += 1;
                self.alerts.push_back((event.time, alert.clone()));
            }
            Some(Fact::Resumed) => {
                self.resumed = Some(event.time);
                self.processes.iter_mut().for_each(Process::resume);
            }
            Some(Fact::Closed) => self.closed = true,
            Some(Fact::Function { id, name }) => drop(self.functions.insert(*id, name.clone())),
            Some(Fact::Lost { reason, count }) => {
                let lost = self.losses.entry(*reason).or_default();
                *lost = lost.saturating_add(*count);
                self.mark_missed_events();
            }
            Some(fact @ Fact::Note { text }) => match Extension::of(fact) {
                None => self.apply_note(text),
                Some(Extension::ModuleCall { stack, plain, module }) => {
                    self.stacks.define_module_call(stack, plain, module)
                }
                Some(Extension::Gpus(gpus)) => {
                    if let Some(session) = &mut self.session {
                        session.gpus = gpus;
                    }
                }
                Some(Extension::Imported(provenance)) => self.provenance = Some(provenance),
                Some(Extension::CollectorRecovered) => self.gaps.on_collector_recovered(),
                Some(Extension::Retired { stacks, frames }) => {
                    self.stacks.retire(stacks, frames);
                    self.has_new_retired = true;
                }
                Some(_) => {}
            },
            _ => {}
        }
    }

    fn apply_note(&mut self, text: &str) {
        add_note(&mut self.notes, text);
        let Some(gap) = Gap::of(text) else { return };
        self.gaps.add(gap);
        if gap != Gap::CollectorStalled {
            self.mark_missed_events();
        }
        if gap == Gap::CollectorDied {
            // The next collector defines its own.
            self.stacks.retire_all();
            self.has_new_retired = true;
        }
    }

    fn mark_missed_events(&mut self) {
        for process in &mut self.processes[self.marked_processes..] {
            process.has_missed_events |= process.exited.is_none();
        }
        self.marked_processes = self.processes.len();
    }
}

#[cfg(test)]
mod tests;
