//! Gives one id to a process that was gone before the collector could read its start time.
//!
//! The sampler may have found it alive, and recorded it under its true id. So the collector's id for
//! it is provisional, and is replaced as its events arrive.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

use super::clock::ticks_since_boot;
use crate::model::{Event, Fact, ProcessId};

/// The top bit of an id. A start time would take centuries to reach it.
const PROVISIONAL: u64 = 1 << 63;
const MAX_EXITED: usize = 4096;

/// `seen` is a monotonic time at which the process was alive.
pub fn provisional_id(pid: u32, seen: u64) -> ProcessId {
    ProcessId(ProcessId::new(pid, ticks_since_boot(seen)).0 | PROVISIONAL)
}

/// The processes that the sampler has found, and that the collector has not reported.
#[derive(Default)]
pub struct Unclaimed {
    running: BTreeSet<ProcessId>,
    /// Oldest first, each with the tick by which it had exited.
    exited: VecDeque<(ProcessId, u64)>,
}

impl Unclaimed {
    pub fn add(&mut self, id: ProcessId) {
        self.running.insert(id);
    }

    pub fn mark_exited(&mut self, id: ProcessId, tick: u64) {
        if self.running.remove(&id) {
            self.exited.push_back((id, tick));
        }
        if self.exited.len() > MAX_EXITED {
            self.exited.pop_front();
        }
    }

    pub fn claim(&mut self, id: ProcessId) {
        if !self.running.remove(&id) {
            self.exited.retain(|&(it, _)| it != id);
        }
    }

    /// Claims the process that had the PID of `guess` at the tick which that gives as its start.
    fn claim_match(&mut self, guess: ProcessId) -> Option<ProcessId> {
        let running = self.running.iter().map(|&id| (id, u64::MAX));
        let lifetimes = running.chain(self.exited.iter().copied());
        let is_match = |&(id, end): &(ProcessId, u64)| {
            id.pid() == guess.pid() && (id.start()..=end).contains(&guess.start())
        };
        lifetimes.filter(is_match).map(|(id, _)| id).max().inspect(|&id| self.claim(id))
    }
}

#[derive(Clone, Default)]
pub struct SharedUnclaimed(Arc<Mutex<Unclaimed>>);

impl SharedUnclaimed {
    pub fn lock(&self) -> MutexGuard<'_, Unclaimed> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The lasting id for each provisional one, until its process's last event.
#[derive(Default)]
pub struct IdResolver(FxHashMap<ProcessId, ProcessId>);

impl IdResolver {
    pub fn resolve(&mut self, events: &mut [Event], unclaimed: &SharedUnclaimed) {
        for event in events.iter_mut().filter(|event| event.process.0 & PROVISIONAL != 0) {
            let (provisional, guess) = (event.process, ProcessId(event.process.0 & !PROVISIONAL));
            let find = || unclaimed.lock().claim_match(guess).unwrap_or(guess);
            event.process = *self.0.entry(provisional).or_insert_with(find);
            if matches!(event.as_fact(), Some(Fact::Exited)) {
                self.0.remove(&provisional);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(start: u64) -> ProcessId {
        ProcessId::new(7, start)
    }

    /// The sampler's finds, each with the tick of its exit if it has seen that.
    fn found(lifetimes: &[(ProcessId, Option<u64>)]) -> SharedUnclaimed {
        let unclaimed = SharedUnclaimed::default();
        for &(id, end) in lifetimes {
            unclaimed.lock().add(id);
            end.inspect(|&tick| unclaimed.lock().mark_exited(id, tick));
        }
        unclaimed
    }

    /// The one id that the events get of a process which was alive at `tick`.
    fn resolve(tick: u64, unclaimed: &SharedUnclaimed) -> ProcessId {
        let (provisional, mut resolver) =
            (ProcessId(id(tick).0 | PROVISIONAL), IdResolver::default());
        let mut events = [Fact::Exec, Fact::Exited].map(|fact| Event::fact(0, provisional, fact));
        events.chunks_mut(1).for_each(|batch| resolver.resolve(batch, unclaimed));
        assert_eq!((events[0].process, resolver.0.len()), (events[1].process, 0));
        events[0].process
    }

    #[test]
    fn a_provisional_id_becomes_that_of_the_process_which_had_the_pid_then() {
        let other = (ProcessId::new(8, 21), None);
        let lifetimes = [(id(10), Some(22)), (id(20), Some(25)), other, (id(40), None)];
        let starts = [9, 10, 21, 25, 26, 99].map(|tick| resolve(tick, &found(&lifetimes)).start());
        assert_eq!(starts, [9, 10, 20, 20, 26, 40]);
    }

    #[test]
    fn a_process_that_the_collector_has_reported_is_not_taken_for_a_later_one() {
        let unclaimed = found(&[(id(10), Some(15)), (id(20), None), (id(30), Some(35))]);
        [id(10), id(20)].into_iter().for_each(|it| unclaimed.lock().claim(it));
        assert_eq!(
            [12, 22, 32, 33].map(|tick| resolve(tick, &unclaimed).start()),
            [12, 22, 30, 33]
        );
    }

    #[test]
    fn an_id_that_was_read_stays_as_it_is() {
        let mut events = [Event::fact(0, id(12), Fact::Exec)];
        IdResolver::default().resolve(&mut events, &found(&[(id(10), None)]));
        assert_eq!(events[0].process, id(12));
    }

    #[test]
    fn only_the_latest_exits_are_kept() {
        let lifetimes = (0..=MAX_EXITED as u64).map(|it| (id(it * 10), Some(it * 10 + 5)));
        let unclaimed = found(&lifetimes.collect::<Vec<_>>());
        assert_eq!([2, 12].map(|tick| resolve(tick, &unclaimed).start()), [2, 10]);
    }
}
