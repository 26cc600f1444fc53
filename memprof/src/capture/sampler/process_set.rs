//! Keeps the set of sampled processes up to date.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use super::sampled_process::SampledProcess;
use super::usage::UsageByGpu;
use crate::capture::Target;
use crate::capture::clock::{monotonic, ticks_since_boot};
use crate::capture::provisional::SharedUnclaimed;
use crate::host::{KernelLog, process};
use crate::model::{Event, Extension, Fact, ProcessId};

pub struct ProcessSet {
    target: Target,
    by_pid: BTreeMap<u32, SampledProcess>,
    /// The PIDs at the last update, so that only new ones are read.
    known_pids: BTreeSet<u32>,
    unclaimed: SharedUnclaimed,
    kernel_log: Option<KernelLog>,
}

impl ProcessSet {
    pub fn new(target: Target, unclaimed: SharedUnclaimed) -> Self {
        let mut processes = Self {
            target,
            by_pid: BTreeMap::new(),
            known_pids: BTreeSet::new(),
            unclaimed,
            kernel_log: KernelLog::open(),
        };
        for root in processes.target.roots().to_vec() {
            processes.add_process(root, Vec::new());
        }
        processes
    }

    pub fn contains(&self, pid: u32) -> bool {
        self.by_pid.contains_key(&pid)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut SampledProcess> {
        self.by_pid.values_mut()
    }

    /// Adds a process of the collector's. `command` is what the trace already has for it, if any.
    pub fn add_reported(&mut self, id: ProcessId, command: Vec<String>) -> &mut SampledProcess {
        self.unclaimed.lock().claim(id);
        self.add_process(id, command)
    }

    fn add_process(&mut self, id: ProcessId, command: Vec<String>) -> &mut SampledProcess {
        let is_traced_from_start = matches!(self.target, Target::Command { .. });
        match self.by_pid.entry(id.pid()) {
            Entry::Occupied(known) if known.get().id == id => known,
            entry => {
                if let Entry::Occupied(replaced) = &entry {
                    mark_exited(&self.unclaimed, replaced.get().id);
                }
                entry.insert_entry(SampledProcess::new(id, command, is_traced_from_start))
            }
        }
        .into_mut()
    }

    fn find_new(&mut self, usage: &UsageByGpu) -> Vec<ProcessId> {
        // The lock spans the search: once a process has gone, it is listed or never will be.
        let mut unclaimed = self.unclaimed.lock();
        let found: Vec<_> = match self.target {
            Target::Node => {
                let pids = usage
                    .values()
                    .flat_map(BTreeMap::keys)
                    .filter(|pid| !self.by_pid.contains_key(pid));
                pids.filter_map(|&pid| process::stat(pid)).collect()
            }
            _ if self.target.includes_children() => {
                let pids = BTreeSet::from_iter(process::all_pids());
                let fresh = pids
                    .difference(&self.known_pids)
                    .filter_map(|&pid| process::stat(pid))
                    .collect();
                self.known_pids = pids;
                process::descendants(|pid| self.by_pid.contains_key(&pid), fresh)
            }
            _ => Vec::new(),
        };
        let is_known = |id: &ProcessId| self.by_pid.get(&id.pid()).is_some_and(|it| it.id == *id);
        let running = found.into_iter().filter(|found| found.is_running).map(|found| found.id);
        running.filter(|id| !is_known(id)).inspect(|&id| unclaimed.add(id)).collect()
    }

    pub fn update(&mut self, usage: &UsageByGpu, events: &mut Vec<Event>) {
        for id in self.find_new(usage) {
            self.add_process(id, Vec::new());
        }
        self.by_pid.retain(|&pid, sampled| {
            let stat = process::stat(pid).filter(|stat| stat.id == sampled.id && stat.is_running);
            match stat {
                Some(stat) => sampled.update_info(&stat, events),
                None if sampled.is_recorded() || self.target.roots().contains(&sampled.id) => {
                    let status = sampled.exit.status().map(|it| Extension::Exit(it).into());
                    let oom_kill = sampled.lifecycle.oom_kill(pid, self.kernel_log.as_mut());
                    let facts = oom_kill.into_iter().chain(status);
                    events.extend(
                        facts.chain([Fact::Exited]).map(|it| Event::fact(0, sampled.id, it)),
                    );
                }
                None => {}
            }
            if stat.is_none() {
                mark_exited(&self.unclaimed, sampled.id);
            }
            stat.is_some()
        });
    }
}

fn mark_exited(unclaimed: &SharedUnclaimed, id: ProcessId) {
    unclaimed.lock().mark_exited(id, ticks_since_boot(monotonic()));
}
