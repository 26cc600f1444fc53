//! Former names in [`crate::recording`].

use std::path::Path;

use crate::ledger::Ledger;
use crate::model::{Event, Fact, Nanos, ProcessId};

#[deprecated = "use `Ledger::checkpoint`"]
#[derive(Default)]
pub struct Prelude(Ledger);

#[deprecated = "renamed to `event_count`"]
pub fn length(path: &Path) -> Option<u64> {
    crate::recording::event_count(path)
}

#[expect(deprecated, reason = "these are its own methods")]
impl Prelude {
    pub fn absorb(&mut self, event: &Event) {
        self.0.apply(event);
        if event.as_fact() == Some(&Fact::Exited) {
            self.0.forget_exited(Nanos::MAX);
        }
    }

    pub fn keep_only(&mut self, is_known: impl Fn(ProcessId) -> bool) {
        self.0.retain_processes(|process| is_known(process.id));
    }

    pub fn events(&self, time: Nanos) -> Vec<Event> {
        self.0.checkpoint(time)
    }
}
