//! A place in one process's events, which both passes count alike.

use std::ops::RangeInclusive;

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
