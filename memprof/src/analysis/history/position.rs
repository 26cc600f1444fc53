//! A place in one process's events and in its loop, which both passes count alike.

use std::ops::RangeInclusive;

use crate::ledger::Process;
use crate::model::{Event, EventKind, Nanos};

/// The times that a plot covers.
pub(crate) type Stretch = RangeInclusive<Nanos>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    /// How many events that may change memory there have been.
    pub ordinal: u64,
    /// The latest time so far, since events of two CPUs can be a little out of order.
    pub time: Nanos,
}

impl Position {
    /// Returns whether `event` may change memory.
    #[inline]
    pub fn advance(&mut self, event: &Event) -> bool {
        let counts = !matches!(event.kind, EventKind::Mark(_) | EventKind::Call { status: 0, .. });
        self.ordinal += u64::from(counts);
        self.time = self.time.max(event.time);
        counts
    }
}

/// What the job's loop is counted in.
#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Turn {
    Step,
    /// A backward pass or, if the job has none, a call of its model.
    Pass,
}

impl Turn {
    pub fn of(self, process: &Process) -> u32 {
        match self {
            Self::Step => process.training.step,
            Self::Pass => process.loops.turns().try_into().unwrap_or(u32::MAX),
        }
    }
}
