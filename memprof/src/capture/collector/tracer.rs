//! Follows the target's processes as they come and go, and routes each record to its own.

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::attachments::Attachments;
use super::holder;
use super::inbox::Inbox;
use super::traced::{Coverage, Program, Traced};
use crate::capture::clock::monotonic;
use crate::capture::kernel::{self, Change, Lifecycle, Record, Ring, Watcher};
use crate::capture::pools::PoolWatch;
use crate::capture::probes::{PROBES, Policy, library_at};
use crate::capture::protocol::Request;
use crate::capture::stacks::Shared;
use crate::capture::{Clock, Target};
use crate::host::{self, process};
use crate::model::{Event, Fact, Level, Library, Nanos, ProcessId};

const EVENTS_A_BATCH: usize = 8192;
const SLOW_INTERVAL_NANOS: u64 = 1_000_000_000;
const FILE_CHECK_NANOS: u64 = 100_000_000;

/// Takes a batch of events, and the time up to which no more will come.
pub type Sink<'a> = dyn FnMut(Vec<Event>, Nanos) -> Result<()> + 'a;

pub struct Tracer {
    target: Target,
    coverage: Coverage,
    clock: Clock,
    ring: Ring,
    watcher: Watcher,
    attachments: Attachments,
    processes: FxHashMap<u32, Traced>,
    stacks: Shared,
    events: Vec<Event>,
    /// Those that have run out of memory or begun to tear down, and have yet to be sampled.
    endings: Vec<ProcessId>,
    is_function_named: [bool; PROBES.len()],
    files_checked: u64,
    interval: Nanos,
    next_poll: Nanos,
    last_heard: Nanos,
}

impl Tracer {
    pub fn start(request: Request, inbox: &Inbox) -> Result<Self> {
        let Request { target, level, clock, interval, ring_bytes, features } = request;
        let (programs, ring, watcher) = kernel::load(ring_bytes, features.multi_links)?;
        let return_probes = features.return_probes && kernel::return_probes_are_safe();
        inbox.wake_for(&ring)?;
        watcher.descriptors().try_for_each(|descriptor| inbox.wake_for(descriptor))?;

        let mut events = Vec::new();
        let mut hold = false;
        if let Target::Command { process, hold: true } = target {
            match holder::start(process.pid(), inbox.postbox()) {
                Ok(()) => hold = true,
                Err(error) => {
                    let text = format!(
                        "The command could not be held while probes went on (ptrace: {error}), so its first allocations may be missing."
                    );
                    events.push(Event::fact(clock.now(), ProcessId::NODE, Fact::Note { text }));
                }
            }
        }
        let mut tracer = Self {
            coverage: Coverage { whole_node: matches!(target, Target::Node), hold, level },
            attachments: Attachments::new(programs, Policy { level, hold, return_probes })?,
            processes: FxHashMap::default(),
            stacks: Shared::default(),
            endings: Vec::new(),
            is_function_named: [false; PROBES.len()],
            files_checked: 0,
            interval: interval.as_nanos() as Nanos,
            next_poll: 0,
            last_heard: 0,
            target,
            clock,
            ring,
            watcher,
            events,
        };
        for root in tracer.target.roots().to_vec() {
            tracer.adopt(root.pid(), None, 0).herald.announced_elsewhere();
        }
        tracer.survey();
        tracer.poll_pools(clock.now());
        Ok(tracer)
    }

    /// Handles all that has happened so far, in order.
    pub fn catch_up(&mut self, sink: &mut Sink) -> Result<()> {
        // Before the clock is read, so that the last records of these are in this round.
        let gone: Vec<_> = self
            .processes
            .values()
            .filter(|traced| traced.is_leaving && !process::is_running(traced.id))
            .map(|traced| traced.id)
            .collect();
        let now = monotonic();

        for lifecycle in self.watcher.read_until(now) {
            self.read_ring(lifecycle.time, sink)?;
            self.follow(lifecycle);
        }
        self.read_ring(now, sink)?;

        let time = self.clock.since_origin(now);
        for (reason, count) in self.ring.new_losses() {
            self.events.push(Event::fact(time, ProcessId::NODE, Fact::Lost { reason, count }));
            for Traced { program, .. } in self.processes.values_mut() {
                program.decoder.forget_open_calls();
                program.pools.iter_mut().for_each(PoolWatch::note_loss);
            }
        }
        for traced in self.processes.values_mut() {
            traced.herald.read_command(time, &mut self.events);
        }
        self.poll_pools(time);
        for id in gone {
            if self.processes.get(&id.pid()).is_some_and(|traced| traced.id == id) {
                self.retire(id.pid(), time);
            }
        }
        if now - self.files_checked > FILE_CHECK_NANOS {
            self.files_checked = now;
            self.release_files();
        }
        sink(std::mem::take(&mut self.events), time)
    }

    /// No probe has fired for a while, and only driver calls can.
    pub fn may_doze(&self) -> bool {
        self.coverage.level < Level::Tensor
            && self.interval >= SLOW_INTERVAL_NANOS
            && self.clock.now().saturating_sub(self.last_heard) > SLOW_INTERVAL_NANOS
    }

    pub fn poll_pools_soon(&mut self) {
        self.next_poll = 0;
    }

    /// Has the next round read the pools of those for which `is_ending` holds.
    pub fn look_at_pools(&mut self, is_ending: impl Fn(u32) -> bool) {
        let ending = self.processes.iter_mut().filter(|&(&pid, _)| is_ending(pid));
        ending
            .filter_map(|(_, traced)| traced.program.pools.as_mut())
            .for_each(PoolWatch::look_now);
    }

    /// The processes to sample now, each with whether it is among `exiting`.
    pub fn take_endings(&mut self, exiting: &[u32]) -> Vec<(ProcessId, bool)> {
        let exiting = exiting
            .iter()
            .filter_map(|pid| self.processes.get(pid))
            .filter(|traced| traced.herald.is_announced());
        self.endings
            .drain(..)
            .map(|id| (id, false))
            .chain(exiting.map(|traced| (traced.id, true)))
            .collect()
    }

    pub fn note_missed_hold(&mut self) {
        let text = "memprof was stalled and let the command go on, so what it started or loaded meanwhile was probed late.".into();
        self.events.push(Event::fact(self.clock.now(), ProcessId::NODE, Fact::Note { text }));
    }

    pub fn detach(self) {
        self.attachments.detach_all();
    }

    fn release_files(&mut self) {
        let note_use = |tracer: &Self| {
            tracer.attachments.note_use(tracer.processes.values().flat_map(|it| &it.program.files))
        };
        if note_use(self) {
            // A forked child that has made no call yet may still have it.
            self.survey();
            note_use(self);
        }
        self.attachments.detach_rewritten_and_idle_files();
        self.stacks.modules.release_if_idle();
    }

    /// Every event up to `time` has been handled, and all later ones will follow these readings.
    fn poll_pools(&mut self, time: Nanos) {
        let is_due = time >= self.next_poll;
        if is_due {
            self.next_poll = time + self.interval;
        }
        for Traced { id, program, .. } in self.processes.values_mut() {
            if let Some(pools) = program.pools.as_mut().filter(|pools| is_due || pools.is_urgent())
            {
                self.events
                    .extend(pools.poll().into_iter().map(|kind| Event::new(time, *id, kind)));
            }
        }
    }

    fn read_ring(&mut self, limit: u64, sink: &mut Sink) -> Result<()> {
        while let Some(record) = self.ring.next_until(limit) {
            let time = self.clock.since_origin(record.time());
            self.last_heard = time;
            self.route(time, &record);
            if self.events.len() >= EVENTS_A_BATCH {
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
            self.adopt(pid, None, header.time);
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
        traced.hear(time, record, probe, &mut self.stacks, &mut self.events);
        let wants_sample = |event: &Event| {
            event.kind.is_out_of_memory() || matches!(event.as_fact(), Some(Fact::Ending(_)))
        };
        if self.events[start..].iter().any(wants_sample) && !self.endings.contains(&traced.id) {
            self.endings.push(traced.id);
        }
    }

    fn follow(&mut self, Lifecycle { time: raw_time, pid, change }: Lifecycle) {
        let time = self.clock.since_origin(raw_time);
        match change {
            Change::Forked { parent } => {
                if self.processes.get(&pid).is_some_and(|traced| process::is_running(traced.id)) {
                    // The first survey found it.
                    return;
                }
                // Whoever had this PID has gone.
                self.retire(pid, time);
                let is_followed =
                    self.target.includes_children() && self.processes.contains_key(&parent);
                if is_followed && pid != 0 {
                    self.adopt(pid, Some(parent), raw_time);
                    if !process::share_memory(parent, pid) {
                        self.scan(pid, time, false);
                    }
                }
            }
            Change::Executed { name } => {
                let Some(traced) = self.processes.get_mut(&pid) else { return };
                // When another thread execs, it takes over from the main one, which the probes were tied to.
                if traced.is_leaving {
                    self.attachments.detach_process(pid);
                }
                self.attachments.programs.forget_interpreter(pid);
                (traced.is_leaving, traced.program) = (false, Program::new(traced.id));
                traced.herald.exec(time, name, &mut self.events);
                self.scan(pid, time, false);
            }
            Change::MappedCode(mapping) => {
                let library = library_at(&mapping.path);
                let is_newcomer =
                    self.coverage.whole_node && pid != 0 && !self.processes.contains_key(&pid);
                if let Some(library) = library.filter(|library| is_newcomer && library.allocates())
                {
                    self.adopt(pid, None, raw_time).program.decoder.library_probed(library, false);
                }
                let Some(traced) = self.processes.get_mut(&pid) else { return };
                traced.program.stacks.map_code(mapping);
                if library.is_some() && traced.program.scanned <= raw_time {
                    self.scan(pid, time, false);
                }
            }
            Change::ThreadExited { thread } => {
                if let Some(traced) = self.processes.get_mut(&pid) {
                    traced.program.decoder.forget_thread(thread);
                    traced.program.stacks.forget_thread(thread);
                    traced.is_leaving |= thread == pid;
                }
            }
            Change::Missed => self.survey(),
        }
    }

    /// Finds from `/proc` what no record told of: all there is at the start, or after an overflow.
    fn survey(&mut self) {
        let others =
            process::all_pids().into_iter().filter(|pid| !self.processes.contains_key(pid));
        let found: Vec<u32> = if self.coverage.whole_node {
            let allocates = |path: &str| library_at(path).is_some_and(Library::allocates);
            others.filter(|&pid| !host::mappings(pid, allocates).is_empty()).collect()
        } else if self.target.includes_children() {
            let family = process::descendants(
                |pid| self.processes.contains_key(&pid),
                others.filter_map(process::identify).collect(),
            );
            family.iter().map(|member| member.id.pid()).collect()
        } else {
            Vec::new()
        };
        for pid in found {
            self.adopt(pid, None, monotonic());
        }
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.scan(pid, self.clock.now(), true);
        }
        for traced in self.processes.values_mut() {
            traced.is_leaving |= !process::is_running(traced.id);
        }
    }

    /// `seen` stands in for the start time of a process that has already gone.
    fn adopt(&mut self, pid: u32, parent: Option<u32>, seen: u64) -> &mut Traced {
        let identity = process::identify(pid);
        let id = identity.map_or_else(
            || ProcessId::new(pid, seen / (1_000_000_000 / procfs::ticks_per_second())),
            |identity| identity.id,
        );
        let inherited = parent
            .and_then(|parent| self.processes.get(&parent))
            .map(|parent| parent.herald.command().to_vec());
        let command = inherited.unwrap_or_else(|| process::command(pid));
        let traced = Traced::new(id, parent.or(identity.map(|identity| identity.parent)), command);
        self.processes.entry(pid).insert_entry(traced).into_mut()
    }

    fn scan(&mut self, pid: u32, time: Nanos, late: bool) {
        if let Some(traced) = self.processes.get_mut(&pid) {
            traced.scan(time, late, self.coverage, &mut self.attachments, &mut self.events);
        }
    }

    fn retire(&mut self, pid: u32, time: Nanos) {
        if let Some(mut traced) = self.processes.remove(&pid) {
            traced.herald.tell(time, Fact::Exited, &mut self.events);
            self.attachments.programs.forget_interpreter(pid);
            self.attachments.detach_process(pid);
        }
    }
}
