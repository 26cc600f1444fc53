//! Follows the target's processes as they start and exit, and routes each record to its process.

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::attachments::Attachments;
use super::heap_triggers::HeapTriggers;
use super::input::InputQueue;
use super::kernel::{self, ProcessChange, ProcessEvent, ProcessWatcher, Record, RingBuffer};
use super::probes::{MAX_PROBES, PROBES, ProbePolicy};
use super::ptrace_hold;
use super::stacks::SharedStacks;
use super::traced_process::{MAX_PROBE_DELAY, ProcessImage, TraceScope, TracedProcess};
use crate::capture::clock::monotonic;
use crate::capture::libraries::library_at;
use crate::capture::pools::PoolMonitor;
use crate::capture::protocol::Request;
use crate::capture::stacks::Catalog;
use crate::capture::timeouts::timeout_note;
use crate::capture::{Clock, Target};
use crate::host::job_timeout::{self, JobResource};
use crate::host::{self, process};
use crate::model::{
    Event, EventKind, ExitStatus, Extension, Fact, Gap, Level, Library, Nanos, ProcessId,
    WalkReason,
};

const MAX_BATCH_EVENTS: usize = 8192;
const SLOW_INTERVAL_NANOS: u64 = 1_000_000_000;
/// While the collector waits for a job, it queues this many ring buffers' worth of records.
const BACKLOG_RINGS: usize = 4;
const FILE_CHECK_NANOS: u64 = 100_000_000;

/// Takes a batch of events, and the time up to which no more will come.
pub type Sink<'a> = dyn FnMut(Vec<Event>, Nanos) -> Result<()> + 'a;

pub struct Tracer {
    pub heaps: HeapTriggers,
    target: Target,
    scope: TraceScope,
    clock: Clock,
    ring: RingBuffer,
    watcher: ProcessWatcher,
    attachments: Attachments,
    processes: FxHashMap<u32, TracedProcess>,
    stacks: SharedStacks,
    events: Vec<Event>,
    /// Processes that have hit an OOM or begun to tear down, and have yet to be sampled.
    sample_requests: Vec<ProcessId>,
    /// The OOMs and the endings of this round.
    walk_triggers: Vec<(ProcessId, WalkReason)>,
    /// The held processes whose exit status has yet to come.
    exiting: FxHashMap<u32, ProcessId>,
    is_function_named: [bool; MAX_PROBES],
    files_checked: u64,
    interval: Nanos,
    next_poll: Nanos,
    last_record_time: Nanos,
    complete_until: Nanos,
}

impl Tracer {
    pub fn start(request: Request, last_id: u32, inputs: &InputQueue) -> Result<Self> {
        let Request { target, level, clock, interval, ring_bytes, features } = request;
        let (programs, ring, watcher) = kernel::load(ring_bytes, features.multi_links)?;
        let return_probes = features.return_probes && kernel::return_probes_are_safe();
        inputs.wake_for(ring.descriptor()?)?;
        job_timeout::enable(ring.drainer(BACKLOG_RINGS * ring_bytes as usize));
        watcher.descriptors().try_for_each(|descriptor| inputs.wake_for(descriptor))?;

        let mut events = Vec::new();
        let mut hold = false;
        if let Target::Command { process, hold: wants_hold } = target {
            let start =
                || ptrace_hold::start(process.pid(), inputs.sender(), programs.activity.clone());
            let text = match wants_hold.then(start) {
                Some(Ok(())) => None,
                Some(Err(error)) => Some(format!(
                    "The command could not be paused while probes were attached (ptrace: {error}), so its first allocations may be missing."
                )),
                None => Some(
                    "The command was not paused while probes were attached (--no-hold), so its first allocations may be missing.".into(),
                ),
            };
            hold = text.is_none();
            events.extend(
                text.map(|text| Event::fact(clock.now(), ProcessId::NODE, Fact::Note { text })),
            );
        }
        let (whole_node, catalog) = (matches!(target, Target::Node), Catalog::after(last_id));
        let mut tracer = Self {
            scope: TraceScope { whole_node, hold, level, clock },
            attachments: Attachments::new(programs, ProbePolicy { level, hold, return_probes })?,
            processes: FxHashMap::default(),
            stacks: SharedStacks { catalog, retires_unused: whole_node, ..<_>::default() },
            exiting: FxHashMap::default(),
            sample_requests: Vec::new(),
            walk_triggers: Vec::new(),
            heaps: HeapTriggers::new(clock, hold),
            is_function_named: [false; MAX_PROBES],
            files_checked: 0,
            interval: interval.as_nanos() as Nanos,
            next_poll: 0,
            last_record_time: 0,
            complete_until: 0,
            target,
            clock,
            ring,
            watcher,
            events,
        };
        for root in tracer.target.roots().to_vec() {
            tracer.add_process(root.pid(), None, 0).info.mark_announced();
        }
        tracer.rescan_proc();
        tracer.poll_pools(clock.now());
        Ok(tracer)
    }

    /// Handles all that has happened so far, in order.
    pub fn catch_up(&mut self, sink: &mut Sink) -> Result<()> {
        // These are listed before the clock is read, so their last records are in this round.
        let exited: Vec<_> = self
            .processes
            .values()
            .filter(|traced| traced.main_thread_exited && !process::is_running(traced.id))
            .map(|traced| traced.id)
            .collect();
        let now = monotonic();

        for event in self.watcher.read_until(now) {
            self.read_ring(event.time, sink)?;
            self.on_process_event(event);
        }
        self.read_ring(now, sink)?;

        let time = self.clock.since_origin(now);
        for (reason, count) in self.ring.new_losses() {
            self.events.push(Event::fact(time, ProcessId::NODE, Fact::Lost { reason, count }));
            for TracedProcess { image, .. } in self.processes.values_mut() {
                image.decoder.forget_open_calls();
                image.pools.iter_mut().for_each(PoolMonitor::on_events_lost);
            }
        }
        for traced in self.processes.values_mut() {
            traced.info.read_command(time, &mut self.events);
            // This precedes the poll, which may find a pool whose settings are still in the ring.
            traced.emit_torch_settings(time, &mut self.events);
        }
        self.poll_pools(time);
        self.walk_heaps(time);
        self.report_timeouts(time);
        for id in exited {
            if self.processes.get(&id.pid()).is_some_and(|traced| traced.id == id) {
                self.remove_process(id.pid(), time);
            }
        }
        if now - self.files_checked > FILE_CHECK_NANOS {
            self.files_checked = now;
            self.release_unused(time);
            self.scan_unblocked(time);
        }
        self.complete_until = time;
        sink(std::mem::take(&mut self.events), time)
    }

    /// Whether polling can slow down: only driver calls are probed, and none has come lately.
    pub fn is_idle(&self) -> bool {
        self.scope.level < Level::Tensor
            && self.heaps.walker.is_idle()
            && self.interval >= SLOW_INTERVAL_NANOS
            && self.clock.now().saturating_sub(self.last_record_time) > SLOW_INTERVAL_NANOS
    }

    pub fn poll_pools_soon(&mut self) {
        self.next_poll = 0;
    }

    /// Makes the next round read the block tables of the PIDs for which `is_ending` holds.
    pub fn request_block_tables(&mut self, is_ending: impl Fn(u32) -> bool) {
        let ending = self.processes.iter_mut().filter(|&(&pid, _)| is_ending(pid));
        ending
            .filter_map(|(_, traced)| traced.image.pools.as_mut())
            .for_each(PoolMonitor::request_table);
    }

    /// The processes to sample now, each with whether it is among `exiting`.
    pub fn take_sample_requests(&mut self, exiting: &[u32]) -> Vec<(ProcessId, bool)> {
        let exiting = exiting
            .iter()
            .filter_map(|pid| self.processes.get(pid))
            .filter(|traced| traced.info.is_announced());
        self.exiting.extend(exiting.clone().map(|traced| (traced.id.pid(), traced.id)));
        self.sample_requests
            .drain(..)
            .map(|id| (id, false))
            .chain(exiting.map(|traced| (traced.id, true)))
            .collect()
    }

    pub fn on_hold_timeout(&mut self) {
        let note = Gap::LateProbes.note(
            " and resumed the command, so what it started or loaded meanwhile was probed late.",
        );
        self.events.push(Event::fact(self.complete_until, ProcessId::NODE, note));
    }

    pub fn on_exit_status(&mut self, thread: u32, status: ExitStatus) {
        let running = self.processes.get(&thread).filter(|traced| traced.info.is_announced());
        if let Some(id) = self.exiting.remove(&thread).or(running.map(|traced| traced.id)) {
            self.events.push(Event::fact(self.complete_until, id, Extension::Exit(status).into()));
        }
    }

    pub fn detach(self) {
        self.attachments.detach_all();
    }

    /// A data loader's worker is not walked, since it would then be slow to exit.
    fn walk_heaps(&mut self, time: Nanos) {
        for (id, reason) in self.walk_triggers.drain(..) {
            let Some(traced) = self.processes.get(&id.pid()).filter(|it| it.image.has_torch())
            else {
                continue;
            };
            let is_wanted = match reason {
                WalkReason::End if self.scope.whole_node => false,
                WalkReason::End => {
                    traced.image.has_gpu_pool()
                        || self.target.roots().contains(&id)
                        || !self.processes.values().any(|it| it.image.has_gpu_pool())
                }
                _ => true,
            };
            if is_wanted && let Some(traced) = self.processes.get_mut(&id.pid()) {
                self.heaps.trigger(id, reason, &mut traced.walks);
            }
        }
        // A process that has gone must not come back by a late event.
        let is_traced = |id: ProcessId| self.processes.get(&id.pid()).is_some_and(|it| it.id == id);
        let ended = self.heaps.walker.poll().into_iter().filter(|&(id, _)| is_traced(id));
        self.events.extend(ended.map(|(id, fact)| Event::fact(time, id, fact)));
    }

    fn report_timeouts(&mut self, time: Nanos) {
        for (pid, resource) in job_timeout::take_timeouts() {
            let Some(traced) = self.processes.get_mut(&pid) else { continue };
            traced.info.emit(time, timeout_note(resource), &mut self.events);
            if resource == JobResource::Process && !std::mem::replace(&mut traced.needs_scan, true)
            {
                let rest = format!(
                    " by process {pid}, which could not be read. What that loads meanwhile is probed late."
                );
                self.events.push(Event::fact(time, ProcessId::NODE, Gap::LateProbes.note(&rest)));
            }
        }
    }

    fn scan_unblocked(&mut self, time: Nanos) {
        for (&pid, traced) in &mut self.processes {
            if traced.needs_scan && !job_timeout::is_hung(pid, JobResource::Process) {
                traced.needs_scan = false;
                traced.scan(time, true, self.scope, &mut self.attachments, &mut self.events);
            }
        }
    }

    fn release_unused(&mut self, time: Nanos) {
        let mark_used = |tracer: &Self| {
            tracer
                .attachments
                .mark_used(tracer.processes.values().flat_map(|it| it.image.files.keys()))
        };
        if mark_used(self) {
            // A forked child that has made no call yet may still have the file mapped.
            self.rescan_proc();
            mark_used(self);
        }
        let rewritten = self.attachments.detach_rewritten_and_idle_files();
        for traced in self.processes.values_mut() {
            traced.emit_notes(time, &rewritten, &mut self.events);
        }
        self.stacks.modules.release_if_idle();
        let is_running =
            |id: ProcessId| self.processes.get(&id.pid()).is_some_and(|it| it.id == id);
        if let Some(retired) = self.stacks.catalog.retire_unused(is_running) {
            self.events.push(Event::fact(time, ProcessId::NODE, retired));
            process::trim_own_heap();
        }
    }

    /// Every event up to `time` has been handled, and all later ones will follow these readings.
    fn poll_pools(&mut self, time: Nanos) {
        let is_due = time >= self.next_poll;
        if is_due {
            self.next_poll = time + self.interval;
        }
        for TracedProcess { id, image, .. } in self.processes.values_mut() {
            if let Some(pools) = image.pools.as_mut().filter(|pools| is_due || pools.is_urgent()) {
                self.events
                    .extend(pools.poll().into_iter().map(|kind| Event::new(time, *id, kind)));
            }
        }
    }

    fn read_ring(&mut self, limit: u64, sink: &mut Sink) -> Result<()> {
        while let Some(record) = self.ring.next_until(limit) {
            let time = self.clock.since_origin(record.time());
            self.last_record_time = time;
            self.route(time, &record);
            if self.events.len() >= MAX_BATCH_EVENTS {
                sink(std::mem::take(&mut self.events), time)?;
            }
        }
        Ok(())
    }

    fn route(&mut self, time: Nanos, record: &Record) {
        let header = record.header();
        let row = usize::from(header.cookie.probe());
        let (Some(owner), Some(probe)) =
            (self.attachments.owner(header.cookie.attachment()), PROBES.get(row))
        else {
            return;
        };
        let pid = owner.unwrap_or(header.pid);
        if pid != 0
            && owner.is_none()
            && probe.library.allocates()
            && !self.processes.contains_key(&pid)
        {
            self.add_process(pid, None, header.time);
            self.scan(pid, time, true);
        }
        let Some(traced) = self.processes.get_mut(&pid) else { return };
        if matches!(record, Record::Return(_))
            && !std::mem::replace(&mut self.is_function_named[row], true)
        {
            self.events.push(Event::fact(
                time,
                ProcessId::NODE,
                Fact::Function { id: row as u16, name: probe.symbol.into() },
            ));
        }
        let start = self.events.len();
        traced.on_record(time, record, probe, &mut self.stacks, &mut self.events);
        for event in &self.events[start..] {
            let is_ending = matches!(event.as_fact(), Some(Fact::Ending(_)));
            if (is_ending || event.kind.is_out_of_memory())
                && !self.sample_requests.contains(&traced.id)
            {
                self.sample_requests.push(traced.id);
            }
            // A pool may yet recover from a driver call that fails.
            if is_ending || matches!(event.kind, EventKind::OutOfMemory { .. }) {
                self.walk_triggers.push((
                    traced.id,
                    if is_ending { WalkReason::End } else { WalkReason::OutOfMemory },
                ));
            }
        }
    }

    fn on_process_event(&mut self, ProcessEvent { time: raw_time, pid, change }: ProcessEvent) {
        let time = self.clock.since_origin(raw_time);
        match change {
            ProcessChange::Forked { parent } => {
                if self.processes.get(&pid).is_some_and(|traced| process::is_running(traced.id)) {
                    // A scan of `/proc` has already found it.
                    return;
                }
                // The PID's previous process has exited.
                self.remove_process(pid, time);
                let is_followed =
                    self.target.includes_children() && self.processes.contains_key(&parent);
                if is_followed && pid != 0 {
                    self.add_process(pid, Some(parent), raw_time);
                    if !process::share_memory(parent, pid) {
                        self.scan(pid, time, false);
                    }
                    if self.processes[&parent].image.allocates() && !self.scope.whole_node {
                        self.check_probe_delay(pid, time);
                    }
                }
            }
            ProcessChange::Executed { name } => {
                let Some(traced) = self.processes.get_mut(&pid) else { return };
                // When another thread execs, it takes over from the main one, which the probes were
                // tied to.
                if traced.main_thread_exited {
                    self.attachments.detach_process(pid);
                }
                self.attachments.programs.unregister_interpreter(pid);
                (traced.main_thread_exited, traced.image) = (false, ProcessImage::new(traced.id));
                traced.info.on_exec(time, name, &mut self.events);
                self.scan(pid, time, false);
            }
            ProcessChange::MappedCode(mapping) => {
                let library = library_at(&mapping.path);
                let is_new_process =
                    self.scope.whole_node && pid != 0 && !self.processes.contains_key(&pid);
                if let Some(library) =
                    library.filter(|library| is_new_process && library.allocates())
                {
                    self.add_process(pid, None, raw_time)
                        .image
                        .decoder
                        .library_probed(library, false);
                }
                let Some(traced) = self.processes.get_mut(&pid) else { return };
                let needs_probes = library.is_some_and(Library::allocates)
                    && !self.attachments.is_attached_for_all(mapping.inode);
                traced.image.stacks.map_code(mapping);
                if library.is_some() && traced.image.scanned <= raw_time {
                    self.scan(pid, time, false);
                }
                if needs_probes {
                    self.check_probe_delay(pid, time);
                }
            }
            ProcessChange::ThreadExited { thread } => {
                if let Some(traced) = self.processes.get_mut(&pid) {
                    traced.image.decoder.forget_thread(thread);
                    traced.image.stacks.forget_thread(thread);
                    traced.main_thread_exited |= thread == pid;
                }
            }
            ProcessChange::Missed => self.rescan_proc(),
        }
    }

    /// Records a gap if `pid` has run for long without the probes that it has needed since `time`.
    /// It may have exited meanwhile, and left no other trace.
    fn check_probe_delay(&mut self, pid: u32, time: Nanos) {
        let delay = self.clock.now().saturating_sub(time);
        let Some(traced) = self.processes.get_mut(&pid) else { return };
        if self.scope.hold || delay <= MAX_PROBE_DELAY {
            return;
        }
        traced.image.pools.iter_mut().for_each(PoolMonitor::on_events_lost);
        if !std::mem::replace(&mut traced.was_probed_late, true) {
            let seconds = delay as f64 / 1e9;
            let rest = format!(", so process {pid} ran for up to {seconds:.1} s without probes.");
            self.events.push(Event::fact(time, ProcessId::NODE, Gap::LateProbes.note(&rest)));
        }
    }

    /// Scans `/proc` for what no record reported: at the start, and after a ring buffer overflow.
    fn rescan_proc(&mut self) {
        let others =
            process::all_pids().into_iter().filter(|pid| !self.processes.contains_key(pid));
        let found: Vec<u32> = if self.scope.whole_node {
            let allocates = |path: &str| library_at(path).is_some_and(Library::allocates);
            // A symbolizer maps these libraries too, but not as code.
            others
                .filter(|&pid| host::mappings(pid, allocates).iter().any(|it| it.is_code))
                .collect()
        } else if self.target.includes_children() {
            let descendants = process::descendants(
                |pid| self.processes.contains_key(&pid),
                others.filter_map(process::stat).collect(),
            );
            descendants.iter().map(|descendant| descendant.id.pid()).collect()
        } else {
            Vec::new()
        };
        for pid in found {
            self.add_process(pid, None, monotonic());
        }
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.scan(pid, self.clock.now(), true);
        }
        for traced in self.processes.values_mut() {
            traced.main_thread_exited |= !process::is_running(traced.id);
        }
    }

    /// `seen` stands in for the start time of a process that has already exited.
    fn add_process(&mut self, pid: u32, parent: Option<u32>, seen: u64) -> &mut TracedProcess {
        let stat = process::stat(pid);
        let id = stat.map_or_else(
            || ProcessId::new(pid, seen / (1_000_000_000 / procfs::ticks_per_second())),
            |stat| stat.id,
        );
        let inherited = parent
            .and_then(|parent| self.processes.get(&parent))
            .map(|parent| parent.info.command().to_vec());
        let command = inherited.unwrap_or_else(|| process::command(pid));
        let traced = TracedProcess::new(id, parent.or(stat.map(|stat| stat.parent)), command);
        self.processes.entry(pid).insert_entry(traced).into_mut()
    }

    fn scan(&mut self, pid: u32, time: Nanos, late: bool) {
        if let Some(traced) = self.processes.get_mut(&pid) {
            traced.scan(time, late, self.scope, &mut self.attachments, &mut self.events);
        }
    }

    fn remove_process(&mut self, pid: u32, time: Nanos) {
        if let Some(mut traced) = self.processes.remove(&pid) {
            traced.emit_notes(time, &[], &mut self.events);
            traced.info.emit(time, Fact::Exited, &mut self.events);
            self.attachments.programs.unregister_interpreter(pid);
            self.attachments.detach_process(pid);
        }
    }
}
