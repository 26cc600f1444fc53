//! One round of the collector: all that has happened since the last, and the work that is due.

use anyhow::Result;

use super::state::{Sink, Tracer};
use crate::capture::clock::monotonic;
use crate::capture::collector::process_event::{ProcessChange, ProcessEvent};
use crate::capture::collector::traced_process::TracedProcess;
use crate::capture::pools::PoolMonitor;
use crate::capture::timeouts::timeout_note;
use crate::host::job_timeout::{self, JobResource};
use crate::host::process;
use crate::model::{Event, Fact, Gap, Level, Nanos, ProcessId, WalkReason};

const SLOW_INTERVAL_NANOS: u64 = 1_000_000_000;
const FILE_CHECK_NANOS: u64 = 100_000_000;

impl Tracer {
    /// Handles all that has happened so far, in order.
    pub fn catch_up(&mut self, sink: &mut Sink) -> Result<()> {
        let is_check_due = monotonic() - self.files_checked > FILE_CHECK_NANOS;
        // These are listed before the clock is read, so their last records are in this round.
        let (exited, replaced) = self.ended_processes(is_check_due);
        // So are these, or a gap could lie behind the block table that is read to repair it.
        let losses = self.take_losses();
        let now = monotonic();

        let mut changes =
            self.ebpf.as_mut().map(|it| it.watcher.read_until(now)).unwrap_or_default();
        changes.extend(replaced.into_iter().map(|pid| ProcessEvent {
            time: 0,
            pid,
            change: ProcessChange::Executed { name: String::new() },
        }));
        changes.extend(self.rings.read_changes(now));
        changes.sort_by_key(|event| event.time);
        for event in changes {
            self.read_records(event.time, sink)?;
            self.on_process_event(event);
        }
        self.read_records(now, sink)?;

        let time = self.advance_to(now);
        self.report_losses(losses, time);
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
        if is_check_due {
            self.files_checked = now;
            self.release_unused(time);
            self.scan_deferred(time);
        }
        self.rings.controls.beat();
        sink(std::mem::take(&mut self.events), time)
    }

    /// Whether polling can slow down: only driver calls are probed, and none has come lately.
    pub fn is_idle(&self) -> bool {
        self.scope.level < Level::Tensor
            && self.heaps.walker.is_idle()
            && self.interval >= SLOW_INTERVAL_NANOS
            && self.scope.clock.now().saturating_sub(self.last_probe_time) > SLOW_INTERVAL_NANOS
    }

    /// Whether all recent records have come from the preloaded library, and nothing else is due soon.
    pub fn is_only_hooked(&self) -> bool {
        !self.rings.active.is_empty()
            && self.heaps.walker.is_idle()
            && self.interval >= FILE_CHECK_NANOS
            && self.time.saturating_sub(self.last_probe_time) > SLOW_INTERVAL_NANOS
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
        let exiting = exiting.iter().filter_map(|pid| self.processes.get(pid));
        let exiting =
            exiting.filter(|traced| traced.info.is_announced()).map(|traced| (traced.id, true));
        self.sample_requests.drain(..).map(|id| (id, false)).chain(exiting).collect()
    }

    /// The new losses, each with the PID of its ring. The kernel's ring has none.
    fn take_losses(&mut self) -> Vec<(Option<u32>, Fact)> {
        let probed = self.ebpf.iter_mut().flat_map(|it| it.ring.new_losses());
        let probed = probed.map(|(reason, count)| (None, Fact::Lost { reason, count }));
        let hooked = self.rings.active.iter_mut();
        probed.chain(hooked.filter_map(|(&pid, it)| Some((Some(pid), it.take_losses()?)))).collect()
    }

    fn report_losses(&mut self, losses: Vec<(Option<u32>, Fact)>, time: Nanos) {
        for (owner, lost) in losses {
            self.events.push(Event::fact(time, ProcessId::NODE, lost));
            let affected =
                self.processes.iter_mut().filter(|&(&pid, _)| owner.is_none_or(|it| it == pid));
            for (_, TracedProcess { image, .. }) in affected {
                image.decoder.forget_open_calls();
                image.pools.iter_mut().for_each(PoolMonitor::on_events_lost);
            }
        }
        for ring in self.rings.active.values_mut() {
            // The hooks themselves need no collector.
            if ring.take_timeout() && self.ebpf.is_some() {
                let rest = " and resumed the command, so what it started or loaded meanwhile was probed late.";
                self.events.push(Event::fact(time, ProcessId::NODE, Gap::LateProbes.note(rest)));
            }
        }
    }

    /// A data loader's worker is not walked, since it would then be slow to exit.
    fn walk_heaps(&mut self, time: Nanos) {
        for (id, reason) in std::mem::take(&mut self.heaps.noticed) {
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
                self.heaps.trigger(id, reason, traced.is_held(self.scope), &mut traced.walks);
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

    /// Scans what could not be read before, and what was left for the preloaded library to ask for.
    fn scan_deferred(&mut self, time: Nanos) {
        for (&pid, traced) in &mut self.processes {
            let is_unblocked =
                traced.needs_scan && !job_timeout::is_hung(pid, JobResource::Process);
            let due = traced.image.deferred_scan.take_if(|&mut (due, _)| due < time);
            if is_unblocked || due.is_some() {
                traced.needs_scan &= !is_unblocked;
                let (mapped, attachments) =
                    (due.map_or(time, |it| it.1), self.ebpf.as_mut().map(|it| &mut it.attachments));
                traced.scan(
                    [mapped, time],
                    is_unblocked,
                    self.scope,
                    attachments,
                    &mut self.events,
                );
            }
        }
    }

    fn release_unused(&mut self, time: Nanos) {
        let mark_used = |tracer: &Self| {
            let used = tracer.processes.values().flat_map(|it| it.image.files.keys());
            tracer.ebpf.as_ref().is_some_and(|it| it.attachments.mark_used(used))
        };
        if mark_used(self) {
            // A forked child that has made no call yet may still have the file mapped.
            self.rescan_proc();
            mark_used(self);
        }
        let rewritten = self
            .ebpf
            .as_mut()
            .map(|it| it.attachments.detach_rewritten_and_idle_files())
            .unwrap_or_default();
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
    pub(super) fn poll_pools(&mut self, time: Nanos) {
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
}
