//! Starts a heap walk at an OOM or an exit, which only the probes see in time.

use std::time::{Duration, Instant};

use crate::capture::Clock;
use crate::capture::heap::{HeapWalker, WalkRequest, WalkScope};
use crate::model::{ProcessId, WalkReason};

/// A held job waits this long for all the walks of one moment. It is less than the hold's timeout.
const MAX_WAIT: Duration = Duration::from_secs(4);
/// A job that recovers from its OOMs gets a few walks, and then one in each interval.
const MAX_PROMPT_OOM_WALKS: u32 = 2;
const OOM_WALK_INTERVAL: Duration = Duration::from_secs(60);
/// An exit shows as several endings in a row.
const END_WALK_INTERVAL: Duration = Duration::from_secs(5);

pub struct HeapTriggers {
    pub walker: HeapWalker,
    /// `None` until memprof has turned the walks on.
    pub scope: Option<WalkScope>,
    /// The OOMs and the endings of this round.
    pub noticed: Vec<(ProcessId, WalkReason)>,
    waiting_since: Option<Instant>,
}

/// When one process was last walked.
#[derive(Default)]
pub struct RecentWalks {
    ooms: u32,
    last_oom: Option<Instant>,
    last_end: Option<Instant>,
}

impl RecentWalks {
    /// Counts a walk, unless it is too soon for one.
    fn try_add(&mut self, reason: WalkReason, now: Instant) -> bool {
        let (last, interval) = match reason {
            WalkReason::End => (&mut self.last_end, END_WALK_INTERVAL),
            _ if self.ooms < MAX_PROMPT_OOM_WALKS => (&mut self.last_oom, Duration::ZERO),
            _ => (&mut self.last_oom, OOM_WALK_INTERVAL),
        };
        let is_due = last.is_none_or(|last| now >= last + interval);
        if is_due {
            *last = Some(now);
            self.ooms += u32::from(reason != WalkReason::End);
        }
        is_due
    }
}

impl HeapTriggers {
    pub fn new(clock: Clock) -> Self {
        Self {
            walker: HeapWalker::new(clock),
            scope: None,
            noticed: Vec::new(),
            waiting_since: None,
        }
    }

    /// `is_held` says whether the job's thread waits at an OOM or an ending.
    pub fn trigger(
        &mut self,
        process: ProcessId,
        reason: WalkReason,
        is_held: bool,
        recent: &mut RecentWalks,
    ) {
        let Some(scope) = self.scope.filter(|_| recent.try_add(reason, Instant::now())) else {
            return;
        };
        let request = WalkRequest { process, reason, scope };
        if !is_held {
            self.walker.request(WalkRequest { scope: WalkScope::Quick, ..request }, false);
        }
        self.walker.request(request, is_held);
    }

    /// Whether a held job should go on waiting.
    pub fn is_awaited(&mut self) -> bool {
        if self.waiting_since.get_or_insert_with(Instant::now).elapsed() >= MAX_WAIT {
            self.walker.stop_awaiting();
        }
        self.waiting_since.take_if(|_| !self.walker.is_awaited());
        self.waiting_since.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_keeps_failing_is_walked_twice_and_then_once_a_minute() {
        let (mut recent, start) = (RecentWalks::default(), Instant::now());
        let mut is_walked =
            |reason, seconds| recent.try_add(reason, start + Duration::from_secs(seconds));
        let walked: Vec<_> =
            (0..130).filter(|&it| is_walked(WalkReason::OutOfMemory, it)).collect();
        assert_eq!(walked, [0, 1, 61, 121]);
        assert_eq!([130, 131, 135].map(|it| is_walked(WalkReason::End, it)), [true, false, true]);
    }
}
