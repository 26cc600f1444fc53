//! Follows processes through their forks, execs, libraries and exits.

use super::state::Tracer;
use crate::capture::clock::monotonic;
use crate::capture::collector::process_event::{ProcessChange, ProcessEvent};
use crate::capture::collector::traced_process::{MAX_PROBE_DELAY, ProcessImage, TracedProcess};
use crate::capture::libraries::library_at;
use crate::capture::pools::PoolMonitor;
use crate::capture::provisional::provisional_id;
use crate::host::{self, Mapping, process};
use crate::model::{Event, Extension, Fact, Gap, Library, Nanos, ProcessId};

/// Most forks exec or exit at once, and probing them would slow them. One that lives on, and has
/// not asked for probes, gets them after this long.
const FORK_PROBE_DELAY: Nanos = 200_000_000;

impl Tracer {
    pub(super) fn on_process_event(
        &mut self,
        ProcessEvent { time: raw_time, pid, change }: ProcessEvent,
    ) {
        let time = self.advance_to(raw_time);
        match change {
            ProcessChange::Forked { parent } => self.on_fork(pid, parent, time, raw_time),
            ProcessChange::Executed { name } => self.on_exec(pid, name, time),
            ProcessChange::MappedCode(mapping) => self.on_mapping(mapping, time, raw_time),
            ProcessChange::ThreadExited { thread } => {
                if let Some(traced) = self.processes.get_mut(&pid) {
                    traced.image.decoder.forget_thread(thread);
                    traced.image.stacks.forget_thread(thread);
                    traced.main_thread_exited |= thread == pid;
                }
            }
            ProcessChange::Hooked => self.on_hooked(pid, time, raw_time),
            ProcessChange::Loaded => self.scan_hooked(pid, time),
            ProcessChange::Missed => self.rescan_proc(),
        }
    }

    /// The processes that have exited, and the PIDs of those that have exec'd unseen. Without eBPF
    /// no record reports either, so all are looked at when `is_check_due`.
    pub(super) fn ended_processes(&self, is_check_due: bool) -> (Vec<ProcessId>, Vec<u32>) {
        let is_polled = is_check_due && !self.has_ebpf();
        let suspects =
            self.processes.values().filter(|traced| traced.main_thread_exited || is_polled);
        let (running, exited): (Vec<_>, Vec<_>) =
            suspects.partition(|traced| process::is_running(traced.id));
        // A process that is exiting has no memory either.
        let has_execd = |traced: &&TracedProcess| {
            let is_outdated = traced.image.pools.as_ref().is_some_and(PoolMonitor::is_outdated);
            is_polled && is_outdated && process::resident_bytes(traced.id.pid()).is_some()
        };
        let replaced = running.into_iter().filter(has_execd).map(|traced| traced.id.pid());
        (exited.iter().map(|traced| traced.id).collect(), replaced.collect())
    }

    fn on_fork(&mut self, pid: u32, parent: u32, time: Nanos, raw_time: u64) {
        if self.processes.get(&pid).is_some_and(|traced| process::is_running(traced.id)) {
            // A scan of `/proc` has already found it.
            return;
        }
        // The PID's previous process has exited.
        self.remove_process(pid, time);
        let is_followed = self.target.includes_children() && pid != 0;
        let Some(of_parent) = self.processes.get(&parent).filter(|_| is_followed) else { return };
        let (allocates, is_held) = (of_parent.image.allocates(), of_parent.is_held(self.scope));
        let is_deferred = is_held || self.scope.preloads && !allocates;
        let image = &mut self.add_process(provisional_id(pid, raw_time), Some(parent)).image;
        if is_deferred {
            image.deferred_scan = allocates.then_some((time + FORK_PROBE_DELAY, time));
            return;
        }
        if !process::share_memory(parent, pid) {
            self.scan(pid, time, false);
        }
        if allocates && !self.scope.whole_node {
            self.check_probe_delay(pid, time);
        }
    }

    fn on_exec(&mut self, pid: u32, name: String, time: Nanos) {
        if let Some(mut ring) = self.rings.active.remove(&pid) {
            self.drain(&mut ring);
        }
        let Some(traced) = self.processes.get_mut(&pid) else { return };
        if let Some(ebpf) = &mut self.ebpf {
            // When another thread execs, it takes over from the main one, which the probes were tied
            // to. And the new program may not have the hooks that some probes were left out for.
            if traced.main_thread_exited || traced.image.hooks().is_some() {
                ebpf.attachments.detach_process(pid);
            }
            ebpf.attachments.programs.unregister_interpreter(pid);
        }
        traced.note_missing_library(time, &mut self.events);
        (traced.main_thread_exited, traced.image) = (false, ProcessImage::new(traced.id));
        traced.info.on_exec(time, name, &mut self.events);
        if !self.scope.preloads && self.has_ebpf() {
            self.scan(pid, time, false);
        }
    }

    fn on_mapping(&mut self, mapping: Mapping, time: Nanos, raw_time: u64) {
        let (pid, library) = (mapping.pid, library_at(&mapping.path));
        let is_new_process =
            self.scope.whole_node && pid != 0 && !self.processes.contains_key(&pid);
        if let Some(library) = library.filter(|library| is_new_process && library.allocates()) {
            self.add_process(provisional_id(pid, raw_time), None)
                .image
                .decoder
                .library_probed(library, false);
        }
        let Some((traced, ebpf)) = self.processes.get_mut(&pid).zip(self.ebpf.as_ref()) else {
            return;
        };
        let needs_probes = library.is_some_and(Library::allocates)
            && !ebpf.attachments.is_attached_for_all(mapping.inode);
        traced.image.stacks.map_code(mapping);
        let is_wanted = match library {
            Some(Library::Python) => !self.scope.preloads || traced.info.is_announced(),
            // The library is about to hook these, and then asks for a scan.
            Some(Library::Torch | Library::TorchOperators) => traced.image.hooks().is_none(),
            other => other.is_some(),
        };
        if is_wanted && traced.image.scanned <= raw_time {
            self.scan(pid, time, false);
        }
        if needs_probes {
            self.check_probe_delay(pid, time);
        }
    }

    fn on_hooked(&mut self, pid: u32, time: Nanos, raw_time: u64) {
        let Some(mut ring) = self.rings.take_arrived(pid) else { return };
        let stat = process::stat(pid);
        let now = stat.map(|stat| stat.id);
        if !self.has_ebpf()
            && self.processes.get(&pid).is_some_and(|it| now.is_some_and(|id| id != it.id))
        {
            self.remove_process(pid, time);
        }
        // Each program opens one ring.
        if self.rings.active.contains_key(&pid) {
            self.on_exec(pid, String::new(), time);
        }
        if !self.processes.contains_key(&pid) {
            let traced = self.add_process(provisional_id(pid, raw_time), ring.forked_from());
            traced.main_thread_exited = now.is_none();
            // Forks that opened no ring may lie between the two.
            stat.inspect(|stat| traced.info.set_parent(stat.parent));
        }
        if !self.has_ebpf() && ring.forked_from().is_none() {
            let traced = self.processes.entry(pid);
            traced.and_modify(|it| it.info.refresh_command(time, &mut self.events));
        }
        ring.watch_exit(self.processes[&pid].id);
        let is_fork = ring.forked_from().is_some();
        self.rings.active.insert(pid, ring);
        // Any other process is about to ask for it.
        if is_fork {
            self.scan_hooked(pid, time);
        }
    }

    fn scan_hooked(&mut self, pid: u32, time: Nanos) {
        let Some((traced, ring)) = self.processes.get_mut(&pid).zip(self.rings.active.get(&pid))
        else {
            return;
        };
        traced.set_hooks(ring.image(), self.ebpf.as_mut().map(|it| &mut it.attachments));
        traced.image.deferred_scan = None;
        self.scan(pid, time, false);
    }

    /// Records a gap if `pid` has run for long without the probes that it has needed since `time`.
    /// It may have exited meanwhile, and left no other trace.
    fn check_probe_delay(&mut self, pid: u32, time: Nanos) {
        let delay = self.scope.clock.now().saturating_sub(time);
        let Some(traced) = self.processes.get_mut(&pid) else { return };
        if traced.is_held(self.scope) || delay <= MAX_PROBE_DELAY {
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
    pub(super) fn rescan_proc(&mut self) {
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
            self.add_process(provisional_id(pid, monotonic()), None);
        }
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.scan(pid, self.time, true);
        }
        for traced in self.processes.values_mut() {
            traced.main_thread_exited |= !process::is_running(traced.id);
        }
    }

    /// Adds the process that has the PID of `fallback`, which is its id if it has gone.
    pub(super) fn add_process(
        &mut self,
        fallback: ProcessId,
        parent: Option<u32>,
    ) -> &mut TracedProcess {
        let pid = fallback.pid();
        let stat = process::stat(pid);
        let id = stat.map_or(fallback, |stat| stat.id);
        let forked_from = parent.and_then(|parent| self.processes.get(&parent));
        let command =
            forked_from.map_or_else(|| process::command(pid), |it| it.info.command().to_vec());
        let mut traced = TracedProcess::new(id, parent.or(stat.map(|stat| stat.parent)), command);
        if let Some(parent) = forked_from {
            traced.inherit_image(parent);
        }
        self.processes.entry(pid).insert_entry(traced).into_mut()
    }

    pub(super) fn scan(&mut self, pid: u32, time: Nanos, late: bool) {
        if let Some(traced) = self.processes.get_mut(&pid) {
            let attachments = self.ebpf.as_mut().map(|it| &mut it.attachments);
            traced.scan([time; 2], late, self.scope, attachments, &mut self.events);
        }
    }

    pub(super) fn remove_process(&mut self, pid: u32, time: Nanos) {
        let mut ring = self.rings.active.remove(&pid);
        ring.iter_mut().for_each(|ring| self.drain(ring));
        let Some(mut traced) = self.processes.remove(&pid) else { return };
        traced.note_missing_library(time, &mut self.events);
        traced.emit_notes(time, &[], &mut self.events);
        let status = ring.and_then(|ring| ring.exit_status()).map(|it| Extension::Exit(it).into());
        for fact in status.into_iter().chain([Fact::Exited]) {
            traced.info.emit(time, fact, &mut self.events);
        }
        if let Some(ebpf) = &mut self.ebpf {
            ebpf.attachments.programs.unregister_interpreter(pid);
            ebpf.attachments.detach_process(pid);
        }
    }
}
