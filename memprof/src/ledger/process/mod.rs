//! One process: its state, and the filters that its events pass before they are applied.

mod checkpoint;
mod devices;
mod events;
mod facts;
mod oom;
mod state;
mod unattributed;

pub use self::state::{ProbedLibrary, Process, ThreadStack};
use super::node_context::NodeContext;
use super::teardown::Disposition;
use crate::model::Event;

impl Process {
    #[inline]
    pub(super) fn apply(&mut self, event: &Event, context: NodeContext) {
        if event.stack != 0 {
            self.used_stacks.insert(event.stack);
        }
        if let Some(fork_filter) = self.fork_filter.take_if(|filter| filter.shows_gpu_use(event)) {
            fork_filter.into_deferred().iter().for_each(|event| self.apply(event, context));
        }
        if self.fork_filter.as_mut().is_some_and(|filter| filter.defer(event)) {
            return;
        }
        if let Some(fact) = event.as_fact() {
            return self.apply_fact(event, fact, context.stacks);
        }
        match self.teardown.classify(event, || self.memory.live_count()) {
            Disposition::Apply => {}
            Disposition::Defer => return,
            Disposition::Replay(deferred) => {
                deferred.iter().for_each(|event| self.apply_frequent(event, context))
            }
        }
        self.apply_frequent(event, context);
    }
}
