//! Runs heap walks on threads of their own, so that no event waits for one.

use std::collections::VecDeque;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::read::{as_fact, read_heap};
use crate::capture::clock::Clock;
use crate::heap::Limits;
use crate::host::process;
use crate::model::{Fact, HeapWalk, ProcessId, WalkFailure, WalkReason};

const READING_TIMEOUT: Duration = Duration::from_secs(2);
/// A walk that takes this long is stuck in a read, and is abandoned.
const HANG_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_QUEUED_WALKS: usize = 256;
/// A job's ranks may all wait at once for their last walks.
const MAX_PARALLEL_WALKS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WalkRequest {
    pub process: ProcessId,
    pub reason: WalkReason,
    pub scope: WalkScope,
}

/// How many objects a walk may read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WalkScope {
    /// The user's own variables, in the moment that a dying or brief job has left.
    Quick,
    /// What a node agent has the memory for.
    Modest,
    Whole,
}

pub struct HeapWalker {
    clock: Clock,
    /// Each request, and whether its job waits for it.
    queue: VecDeque<(WalkRequest, bool)>,
    running: Vec<RunningWalk>,
    hung: Vec<RunningWalk>,
}

struct RunningWalk {
    process: ProcessId,
    is_awaited: bool,
    since: Instant,
    thread: JoinHandle<Fact>,
}

impl WalkScope {
    fn limits(self) -> Limits {
        let objects = match self {
            Self::Quick => 30_000,
            Self::Modest => 300_000,
            Self::Whole => 4_000_000,
        };
        Limits { time: READING_TIMEOUT, objects }
    }
}

impl HeapWalker {
    pub fn new(clock: Clock) -> Self {
        Self { clock, queue: VecDeque::new(), running: Vec::new(), hung: Vec::new() }
    }

    /// What a job is about to lose, or waits for, goes first.
    pub fn request(&mut self, request: WalkRequest, is_awaited: bool) {
        if is_awaited || request.scope == WalkScope::Quick {
            self.queue.push_front((request, is_awaited));
        } else {
            self.queue.push_back((request, is_awaited));
        }
        self.queue.truncate(MAX_QUEUED_WALKS);
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.running.is_empty()
    }

    pub fn is_awaited(&self) -> bool {
        self.queue.iter().any(|it| it.1) || self.running.iter().any(|it| it.is_awaited)
    }

    /// No job waits any longer for the walks that have been requested.
    pub fn stop_awaiting(&mut self) {
        self.queue.iter_mut().for_each(|it| it.1 = false);
        self.running.iter_mut().for_each(|it| it.is_awaited = false);
    }

    /// Starts the walks that are due, and returns one fact for each that has ended.
    pub fn poll(&mut self) -> Vec<(ProcessId, Fact)> {
        let timed_out = |process| (process, as_fact(Err(WalkFailure::TimedOut)));
        let mut facts = Vec::new();
        let has_ended =
            |it: &mut RunningWalk| it.thread.is_finished() || it.since.elapsed() > HANG_TIMEOUT;
        for walk in self.running.extract_if(.., has_ended) {
            if walk.thread.is_finished() {
                facts.extend(walk.thread.join().map(|fact| (walk.process, fact)));
                process::trim_own_heap();
            } else {
                facts.push(timed_out(walk.process));
                self.hung.push(walk);
            }
        }
        self.hung.retain(|walk| !walk.thread.is_finished());
        while let Some((request, is_awaited)) = self.queue.pop_front_if(|(request, is_awaited)| {
            let is_urgent = *is_awaited
                || request.scope == WalkScope::Quick
                || request.reason == WalkReason::End;
            self.running.len() < if is_urgent { MAX_PARALLEL_WALKS } else { 1 }
        }) {
            let process = request.process;
            let is_hung = self.hung.iter().any(|walk| walk.process == process);
            match (!is_hung).then(|| self.start(request)).flatten() {
                Some(thread) => self.running.push(RunningWalk {
                    process,
                    is_awaited,
                    since: Instant::now(),
                    thread,
                }),
                None => facts.push(timed_out(process)),
            }
        }
        facts
    }

    fn start(
        &self,
        WalkRequest { process, reason, scope }: WalkRequest,
    ) -> Option<JoinHandle<Fact>> {
        if scope == WalkScope::Modest {
            process::pin_mmap_threshold();
        }
        let started = self.clock.now();
        let walk = move || {
            as_fact(read_heap(process, scope.limits()).map(|walk| HeapWalk {
                reason,
                started,
                ..walk
            }))
        };
        thread::Builder::new().name("heap-walk".into()).spawn(walk).ok()
    }
}
