//! The gaps that a trace has had.

use std::collections::BTreeSet;

use crate::model::Gap;

#[derive(Debug, Default)]
pub(super) struct Gaps {
    all: BTreeSet<Gap>,
    /// The collector's failure, until it has recovered.
    open: Option<Gap>,
}

impl Gaps {
    pub fn all(&self) -> impl Iterator<Item = Gap> {
        self.all.iter().copied()
    }

    pub fn open(&self) -> impl Iterator<Item = Gap> {
        self.open.into_iter()
    }

    pub fn is_collector_dead(&self) -> bool {
        self.open == Some(Gap::CollectorDied)
    }

    pub fn add(&mut self, gap: Gap) {
        self.all.insert(gap);
        if matches!(gap, Gap::CollectorDied | Gap::CollectorStalled) {
            self.open = Some(gap);
        }
    }

    /// A stall loses nothing by itself: the ring buffer holds the events, or counts them as lost.
    pub fn on_collector_recovered(&mut self) {
        self.open = None;
        self.all.remove(&Gap::CollectorStalled);
    }
}
