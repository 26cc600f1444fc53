//! Applies a process's rare events, the facts.

use super::state::{ProbedLibrary, Process, ThreadStack};
use crate::ledger::allocator_config::AllocatorConfig;
use crate::ledger::change_context::ChangeContext;
use crate::ledger::heap::HeapHistory;
use crate::ledger::notes::add_note;
use crate::ledger::teardown::Teardown;
use crate::ledger::{Phase, Stacks};
use crate::model::{Device, Event, Extension, Fact, Region};

impl Process {
    pub(super) fn apply_fact(&mut self, event: &Event, fact: &Fact, stacks: &Stacks) {
        let at = &ChangeContext {
            time: event.time,
            sequence: self.sequence + 1,
            stack: 0,
            phase: Phase::Other,
            range_path: 0,
            stacks,
            training: &self.training,
            loops: &self.loops,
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
                (self.framework, self.obstacle, self.fork_filter) = (None, None, None);
                self.read_failure = None;
                self.heap = HeapHistory::default();
                self.allocator_config = AllocatorConfig::default();
                self.teardown = Teardown::default();
                self.visibility = None;
                self.libraries.iter_mut().for_each(|library| library.late = false);
            }
            Fact::Library { library, path, late } => {
                if *late && library.is_framework() {
                    self.training.skip_setup();
                }
                match self.libraries.iter_mut().find(|known| known.path == *path) {
                    // A new collector has taken over.
                    Some(known) => known.late |= *late && self.has_missed_events,
                    None => self.libraries.push(ProbedLibrary {
                        library: *library,
                        path: path.clone(),
                        late: *late,
                    }),
                }
            }
            // The driver reads the environment once, so the earliest reading is the best.
            Fact::Visibility(visibility) => drop(self.visibility.get_or_insert(visibility.clone())),
            Fact::Allocator { framework, obstacle, may_be_copy } => {
                (self.framework, self.obstacle, self.read_failure) = (*framework, *obstacle, None);
                let is_on_gpu = !self.usage.gpus.is_empty()
                    || self.accounts().keys().any(|&it| it != Device::Cpu);
                self.fork_filter = (*may_be_copy && !is_on_gpu)
                    .then(|| self.fork_filter.take().unwrap_or_default());
            }
            Fact::EarlierPeaks { device, allocated, reserved } => {
                let pool = self.memory.pool(*device);
                pool.allocated.bytes.record_earlier_peak(Some(*allocated));
                pool.reserved.record_earlier_peak(*reserved);
            }
            Fact::Blocks { device, purpose, table } => {
                self.memory.apply_table(at, *device, *purpose, table);
                self.incidents.apply_table(event.time, *device, table, self.memory.pool(*device));
                self.sequence += 1;
            }
            Fact::Region(call) => {
                let allocated = &mut self.memory.pool(call.device).allocated.bytes;
                allocated.record_earlier_peak(Some(call.peak));
                let empty = || (0, Region { duration: 0, allocated: 0, freed: 0, ..call.clone() });
                let (calls, sum) = self.regions.entry(call.name.clone()).or_insert_with(empty);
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
                self.used_stacks.insert(*stack);
                self.threads.push(ThreadStack { id: *id, name: name.clone(), stack: *stack });
            }
            Fact::Ending(ending) => {
                self.teardown.begin(event.time, event.thread, *ending, self.memory.live_count())
            }
            Fact::Exited => {
                self.exited.get_or_insert(event.time);
                self.teardown.on_exit();
            }
            Fact::Note { text } => match Extension::of(fact) {
                None => add_note(&mut self.notes, text),
                Some(Extension::Exit(status)) => self.exit_status = Some(status),
                Some(Extension::AllocatorUnreadable(cause)) => self.read_failure = Some(cause),
                Some(Extension::PoolExhausted { free, idle_in_private_pools, .. }) => {
                    self.incidents.stated = (free, idle_in_private_pools)
                }
                Some(Extension::HeapUnreadable(failure)) => self.heap.fail(event.time, failure),
                Some(Extension::Heap(mut walk)) => {
                    // A forked child has a copy of its parent's tensors, and none of their memory.
                    walk.devices
                        .retain(|it| it.device == Device::Cpu || self.fork_filter.is_none());
                    walk.devices.iter().for_each(|it| {
                        self.memory.pool(it.device).tensors.apply_roles(it, walk.started)
                    });
                    let accounts = &self.memory.accounts;
                    self.heap.add(*walk, |device| Some(&accounts.get(&device)?.pool.tensors));
                }
                Some(Extension::Resumed(resumed)) => {
                    for device in &resumed.devices {
                        self.memory.resume(at, device);
                        self.used_stacks.extend(device.folded.iter().map(|&(stack, ..)| stack));
                    }
                    if let Some(thread) = resumed.finalizing_thread {
                        self.teardown = Teardown::Waiting(thread);
                    }
                }
                Some(other) => self.allocator_config.apply(other),
            },
            // The other facts belong to the node.
            _ => {}
        }
    }
}
