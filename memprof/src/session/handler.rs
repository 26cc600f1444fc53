//! The callbacks through which a command steers its session.

use std::ops::ControlFlow;

use nix::sys::signal::Signal;

use super::pipeline::EventPipeline;
use super::signals;
use crate::capture::Target;
use crate::model::{Event, ProcessId};

/// A callback that returns [`ControlFlow::Break`] ends the session.
pub trait SessionHandler {
    /// Whether a collector that dies is replaced. Otherwise the session goes on with counters.
    const RESTARTS_COLLECTOR: bool = false;

    /// Called once the capture runs, so that no later event is missed.
    fn on_start(&mut self) {}

    /// Called after each batch of events, and at least once a tick.
    fn on_tick(&mut self, pipeline: &mut EventPipeline) -> ControlFlow<()>;

    fn on_events(&mut self, pipeline: &mut EventPipeline, events: Vec<Event>) {
        pipeline.push(events);
    }

    fn on_signal(&mut self, signal: Signal) -> ControlFlow<()> {
        stop_if(signals::TERMINATING.contains(&signal))
    }

    /// Called after the last events, before the recording is closed.
    fn on_end(&mut self, _: &mut EventPipeline) {}

    /// Waits for a request that needs a fresh reading of a process. It must be cancel-safe.
    async fn next_request(&mut self) -> ProcessId {
        std::future::pending().await
    }

    /// Called after [`Self::next_request`], once the pipeline has every event up to now.
    fn on_request(&mut self, _: &mut EventPipeline) {}
}

pub(super) fn stop_if(condition: bool) -> ControlFlow<()> {
    if condition { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

/// Ends a session when all the processes that were named have exited.
pub struct UntilExit {
    roots: Vec<ProcessId>,
    start_message: Option<String>,
}

impl UntilExit {
    pub fn new(target: &Target, start_message: Option<String>) -> Self {
        Self { roots: target.roots().to_vec(), start_message }
    }
}

impl SessionHandler for UntilExit {
    fn on_start(&mut self) {
        self.start_message.iter().for_each(|message| log::info!("{message}"));
    }

    fn on_tick(&mut self, pipeline: &mut EventPipeline) -> ControlFlow<()> {
        let has_exited =
            |&root| pipeline.ledger.process(root).is_some_and(|process| process.exited.is_some());
        stop_if(!self.roots.is_empty() && self.roots.iter().all(has_exited))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::Level;
    use crate::testing::Trace;

    fn stops(target: &Target, trace: &Trace) -> bool {
        let mut pipeline =
            EventPipeline::new(&<_>::default(), target, Duration::from_secs(1)).unwrap();
        pipeline.push(trace.events());
        UntilExit::new(target, None).on_tick(&mut pipeline).is_break()
    }

    #[test]
    fn a_session_lasts_until_the_last_named_process_exits() {
        let mut trace = Trace::new(Level::Counters, 0, 0);
        let roots = [1, 2].map(|pid| trace.spawn(pid, "job").process_id()).into();
        let target = Target::Processes { roots, children: true };

        assert!(!stops(&target, trace.select(1).exit()));
        assert!(stops(&target, trace.select(2).exit()));
        assert!(!stops(&Target::Node, &trace));
    }
}
