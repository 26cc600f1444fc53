//! Former names in [`crate::recording`].

use std::path::Path;

use crate::model::{Event, ProcessId};
use crate::recording::Checkpoint;

#[deprecated = "renamed to `Checkpoint`"]
pub type Prelude = Checkpoint;

#[deprecated = "renamed to `event_count`"]
pub fn length(path: &Path) -> Option<u64> {
    crate::recording::event_count(path)
}

impl Checkpoint {
    #[deprecated = "renamed to `apply`"]
    pub fn absorb(&mut self, event: &Event) {
        self.apply(event);
    }

    #[deprecated = "renamed to `retain_processes`"]
    pub fn keep_only(&mut self, is_known: impl Fn(ProcessId) -> bool) {
        self.retain_processes(is_known);
    }
}
