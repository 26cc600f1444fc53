//! Produces events from a live node: the collector's probes and the sampler's counters, merged on
//! one clock.
//!
//! `collector` holds the code that cannot work without root. It runs as its own process, which
//! `remote` starts and exchanges `protocol` messages with. Only the re-exports below import it:
//! its entry points, and two checks of whether probes would work, which attach nothing.

mod clock;
mod collector;
mod environment;
mod identity;
mod launch;
mod libraries;
mod merge;
mod pools;
mod protocol;
mod remote;
mod sampler;
mod session_info;
mod snapshot;
mod stacks;
mod symbols;
mod target;
mod visibility;

use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;

pub use self::clock::Clock;
pub use self::collector::{check_probes, connect_to_memprof, return_probes_are_safe, serve};
pub use self::identity::identify;
pub use self::launch::GatedCommand;
use self::merge::Merger;
pub use self::protocol::{Features, Request};
pub use self::remote::Collector;
use self::remote::{Batch, CollectorConnection};
use self::sampler::{Reading, Sampler};
pub use self::session_info::describe_session;
pub use self::snapshot::snapshot;
pub use self::target::Target;
#[doc(hidden)]
pub use crate::compat::capture::*;
use crate::host::Gpus;
use crate::model::{Event, Fact, Nanos, ProcessId};

pub(crate) const COLLECTOR_DIED_NOTE: &str = "The collector died, so only counters were recorded from then on, and allocated and reserved are stale.";
/// How long a driver that hangs may delay the start or the end.
const SAMPLER_TIMEOUT: Duration = Duration::from_secs(2);
const DETACH_TIMEOUT: Duration = Duration::from_secs(1);

/// A running capture: a stream of events in order of time.
pub struct Capture {
    clock: Clock,
    sampler: Sampler,
    readings: mpsc::UnboundedReceiver<Reading>,
    collector: Option<CollectorConnection>,
    merger: Merger,
    complete_until: Nanos,
    is_stopping: bool,
    collector_died: bool,
}

impl Capture {
    /// Without a collector, this is level `counters`.
    pub async fn start(
        target: Target,
        gpus: Gpus,
        interval: Duration,
        clock: Clock,
        collector: Option<Collector>,
    ) -> Result<Self> {
        let (sender, mut readings) = mpsc::unbounded_channel();
        let sampler = Sampler::start(target, gpus, interval, clock, collector.is_none(), sender)?;
        // The baseline goes before every probed event: it shows which GPU a running job is on.
        let mut merger = Merger::default();
        if let Ok(Some(baseline)) = tokio::time::timeout(SAMPLER_TIMEOUT, readings.recv()).await {
            merger.push(Reading { started: 0, finished: 0, ..baseline });
        }
        let collector =
            collector.map(|collector| collector.connect(sampler.clone())).transpose()?;
        Ok(Self {
            clock,
            sampler,
            readings,
            collector,
            merger,
            complete_until: 0,
            is_stopping: false,
            collector_died: false,
        })
    }

    /// The next events, in order of time. `None` after [`Self::stop`], once all are returned.
    /// This method is cancel safe.
    pub async fn next(&mut self) -> Option<Vec<Event>> {
        let Some(collector) = self.collector.as_mut().filter(|collector| collector.is_active)
        else {
            return self.next_samples().await;
        };
        match collector.batches.recv().await {
            Some(Batch::Events(events, complete_until)) => {
                Some(self.on_batch(events, complete_until))
            }
            end => {
                collector.is_active = false;
                let mut events = Vec::new();
                if end.is_none() {
                    self.collector_died = true;
                    let text = COLLECTOR_DIED_NOTE;
                    log::warn!("{text}");
                    events.push(Event::fact(
                        self.clock.now(),
                        ProcessId::NODE,
                        Fact::Note { text: text.into() },
                    ));
                }
                if self.is_stopping {
                    self.sampler.stop();
                }
                Some(events)
            }
        }
    }

    /// All events up to now, with a fresh reading of `process`.
    pub async fn catch_up(&mut self, process: ProcessId) -> Vec<Event> {
        self.sampler.refresh(process);
        let now = self.clock.now();
        let mut events = Vec::new();
        if let Some(collector) = self.collector.as_ref().filter(|collector| collector.is_active) {
            collector.flush();
        }
        while self.collector.as_ref().is_some_and(|it| it.is_active) && self.complete_until < now {
            events.extend(self.next().await.into_iter().flatten());
        }
        if !self.collector.as_ref().is_some_and(|it| it.is_active) {
            self.queue_readings();
            events.extend(self.merger.take_all());
        }
        events
    }

    /// Whether the collector exited without being told to stop. This is true from the moment
    /// that [`Self::next`] or [`Self::catch_up`] has returned the note that says so.
    pub fn collector_died(&self) -> bool {
        self.collector_died
    }

    pub fn stop(&mut self) {
        self.is_stopping = true;
        match &self.collector {
            Some(collector) if collector.is_active => collector.stop(),
            _ => self.sampler.stop(),
        }
    }

    /// Waits briefly for the collector to detach its probes. On an older kernel that takes longer,
    /// and the collector finishes in the background.
    pub async fn wait_for_detach(self) {
        if let Some(mut collector) = self.collector {
            let _ = tokio::time::timeout(DETACH_TIMEOUT, collector.batches.recv()).await;
        }
    }

    async fn next_samples(&mut self) -> Option<Vec<Event>> {
        let queued = self.merger.take_all();
        if !queued.is_empty() {
            return Some(queued);
        }
        let reading = if self.is_stopping {
            tokio::time::timeout(SAMPLER_TIMEOUT, self.readings.recv()).await.ok().flatten()
        } else {
            self.readings.recv().await
        };
        self.merger.push(reading?);
        Some(self.merger.take_all())
    }

    fn on_batch(&mut self, probed: Vec<Event>, complete_until: Nanos) -> Vec<Event> {
        self.complete_until = complete_until;
        self.queue_readings();
        self.merger.merge(probed, complete_until)
    }

    fn queue_readings(&mut self) {
        while let Ok(reading) = self.readings.try_recv() {
            self.merger.push(reading);
        }
    }
}
