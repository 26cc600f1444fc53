//! Which processes are sampled.

use std::collections::{BTreeMap, BTreeSet};

use super::member::{AllCharges, Member};
use crate::capture::Target;
use crate::host::{KernelLog, process};
use crate::model::{Event, Fact, ProcessId};

pub struct Roster {
    target: Target,
    members: BTreeMap<u32, Member>,
    /// The PIDs of the last look, so that only new ones are read.
    known_pids: BTreeSet<u32>,
    kernel_log: Option<KernelLog>,
}

impl Roster {
    pub fn new(target: Target) -> Self {
        let mut roster = Self {
            target,
            members: BTreeMap::new(),
            known_pids: BTreeSet::new(),
            kernel_log: KernelLog::open(),
        };
        for root in roster.target.roots().to_vec() {
            roster.adopt(root, Vec::new());
        }
        roster
    }

    pub fn members(&mut self) -> impl Iterator<Item = &mut Member> {
        self.members.values_mut()
    }

    /// `command` is what the recording already says of it.
    pub fn adopt(&mut self, id: ProcessId, command: Vec<String>) {
        if self.members.get(&id.pid()).is_none_or(|member| member.id != id) {
            let is_seen_whole = matches!(self.target, Target::Command { .. });
            self.members.insert(id.pid(), Member::new(id, command, is_seen_whole));
        }
    }

    pub fn update(&mut self, charges: &AllCharges, events: &mut Vec<Event>) {
        let newcomers = match self.target {
            Target::Node => {
                let pids = charges
                    .values()
                    .flat_map(BTreeMap::keys)
                    .filter(|pid| !self.members.contains_key(pid));
                pids.filter_map(|&pid| process::identify(pid)).collect()
            }
            _ if self.target.includes_children() => {
                let pids = BTreeSet::from_iter(process::all_pids());
                let fresh = pids
                    .difference(&self.known_pids)
                    .filter_map(|&pid| process::identify(pid))
                    .collect();
                self.known_pids = pids;
                process::descendants(|pid| self.members.contains_key(&pid), fresh)
            }
            _ => Vec::new(),
        };
        for newcomer in newcomers.into_iter().filter(|newcomer| newcomer.is_running) {
            self.adopt(newcomer.id, Vec::new());
        }
        self.members.retain(|&pid, member| {
            let identity = process::identify(pid)
                .filter(|identity| identity.id == member.id && identity.is_running);
            match identity {
                Some(identity) => member.introduce(&identity, events),
                None if member.is_introduced() || self.target.roots().contains(&member.id) => {
                    let facts =
                        member.life.cause_of_death(pid, self.kernel_log.as_mut()).into_iter();
                    events.extend(
                        facts.chain([Fact::Exited]).map(|it| Event::fact(0, member.id, it)),
                    );
                }
                None => {}
            }
            identity.is_some()
        });
    }
}
