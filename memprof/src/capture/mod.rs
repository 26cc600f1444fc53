//! Produces events from a live node: the collector's probes and the sampler's counters, merged on
//! one clock.
//!
//! `collector` holds the code that may need root. It runs as its own process, which
//! `remote` starts and exchanges `protocol` messages with. Only the re-exports below import it:
//! its entry points, and two checks of whether probes would work, which attach nothing.

mod clock;
mod collector;
mod environment;
mod heap;
mod identity;
mod launch;
mod libraries;
mod library_file;
mod merge;
mod packed_events;
mod pools;
mod probe_stream;
mod protocol;
mod provisional;
mod remote;
mod sampler;
mod session_info;
mod snapshot;
mod stacks;
mod symbolizer;
mod symbols;
mod target;
mod timeouts;
mod visibility;

use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;

pub use self::clock::Clock;
pub use self::collector::{check_probes, connect_to_memprof, return_probes_are_safe, serve};
use self::heap::HeapWalker;
pub(crate) use self::heap::{WalkRequest, WalkScope, read_heaps};
pub use self::identity::identify;
pub use self::launch::GatedCommand;
pub(crate) use self::launch::why_not_preloadable;
pub(crate) use self::library_file::{HAS_LIBRARY, LibraryUse, install_library};
use self::merge::Merger;
use self::probe_stream::{ProbeStream, STALL_SECONDS, Update};
pub use self::protocol::{Features, Request};
pub(crate) use self::protocol::{PreloadRequest, UseEbpf};
pub use self::remote::Collector;
use self::sampler::{Reading, Sampler};
pub use self::session_info::describe_session;
pub use self::snapshot::snapshot;
pub(crate) use self::symbolizer::serve_symbols;
pub use self::target::Target;
#[doc(hidden)]
pub use crate::compat::capture::*;
use crate::host::{Gpus, process};
use crate::model::words::duration;
use crate::model::{Event, Extension, Fact, Gap, Nanos, ProcessId};

pub(crate) const COLLECTOR_DIED_NOTE: &str = "The collector died, so no allocation or driver call is traced until one is started again. Counters are still read.";
/// How long a driver that hangs may delay the start or the end.
const SAMPLER_TIMEOUT: Duration = Duration::from_secs(2);
const DETACH_TIMEOUT: Duration = Duration::from_secs(1);
const WALK_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Past this many, the sampler waits.
const MAX_QUEUED_READINGS: usize = 1024;

/// A running capture: a stream of events in order of time.
pub struct Capture {
    clock: Clock,
    sampler: Sampler,
    readings: mpsc::Receiver<Reading>,
    probes: Option<ProbeStream>,
    merger: Merger,
    /// The times up to which the collector's and the sampler's events have arrived.
    probed_until: Nanos,
    sampled_until: Nanos,
    is_stopping: bool,
    /// The collector has stalled or died, and not recovered since.
    is_interrupted: bool,
    restarts: u64,
    /// Walks heaps while no collector does.
    walker: HeapWalker,
    walk_scope: Option<WalkScope>,
}

/// How well a capture keeps up.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CaptureHealth {
    /// How long ago the time is up to which all events have arrived.
    pub lag: Duration,
    pub is_collector_down: bool,
    pub collector_restarts: u64,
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
        let (sender, mut readings) = mpsc::channel(MAX_QUEUED_READINGS);
        let reads_pools = collector.as_ref().is_none_or(|it| !it.has_ebpf);
        let sampler = Sampler::start(target, gpus, interval, clock, reads_pools, sender)?;
        // The baseline goes before every probed event: it shows which GPU a running job is on.
        let mut merger = Merger::default();
        if let Ok(Some(baseline)) = tokio::time::timeout(SAMPLER_TIMEOUT, readings.recv()).await {
            merger.push(Reading { started: 0, finished: 0, ..baseline });
        }
        let probes = collector.map(|it| ProbeStream::new(it, sampler.clone())).transpose()?;
        Ok(Self {
            clock,
            sampler,
            readings,
            probes,
            merger,
            probed_until: 0,
            sampled_until: 0,
            is_stopping: false,
            is_interrupted: false,
            restarts: 0,
            walker: HeapWalker::new(clock),
            walk_scope: None,
        })
    }

    /// From now on, a collector that dies is replaced.
    pub(crate) fn restart_dead_collectors(&mut self) {
        self.probes.iter_mut().for_each(|probes| probes.restarts_collector = true);
    }

    /// From now on, the collector walks a process's heap at an OOM and at its exit.
    pub(crate) fn enable_walks(&mut self, scope: Option<WalkScope>) {
        self.walk_scope = scope;
        if let Some((collector, scope)) =
            self.probes.as_ref().and_then(ProbeStream::connection).zip(scope)
        {
            collector.enable_walks(scope);
        }
    }

    /// The walk's outcome comes as an event.
    pub(crate) fn walk_heap(&mut self, request: WalkRequest) {
        match self.probes.as_ref().and_then(ProbeStream::connection) {
            Some(collector) if self.is_flowing() => collector.walk_heap(request),
            _ => self.walker.request(request, false),
        }
    }

    /// The next events, in order of time. `None` after [`Self::stop`], once all are returned.
    /// This method is cancel safe.
    pub async fn next(&mut self) -> Option<Vec<Event>> {
        let is_flowing = self.is_flowing();
        let mut queued = if is_flowing { Vec::new() } else { self.merger.take_all() };
        // A process that has gone must not come back by a late event.
        let walks = self.walker.poll().into_iter().filter(|&(id, _)| process::is_running(id));
        queued.extend(walks.map(|(process, fact)| Event { process, ..self.merger.stamp(fact) }));
        if !queued.is_empty() {
            return Some(queued);
        }
        let timeout = if self.is_stopping { SAMPLER_TIMEOUT } else { Duration::MAX };
        let update = async { Some(self.probes.as_mut()?.next().await) };
        tokio::select! {
            Some(update) = update => Some(self.on_update(update)),
            reading = tokio::time::timeout(timeout, self.readings.recv()), if !is_flowing => {
                self.queue(reading.ok()??);
                Some(self.merger.take_all())
            }
            () = tokio::time::sleep(WALK_POLL_INTERVAL), if !self.walker.is_idle() && !self.is_stopping => Some(Vec::new()),
        }
    }

    /// All events up to now, with a fresh reading of `process`.
    pub async fn catch_up(&mut self, process: ProcessId) -> Vec<Event> {
        self.sampler.refresh(process);
        let now = self.clock.now();
        let mut events = Vec::new();
        if let Some(collector) = self.probes.as_ref().and_then(ProbeStream::connection) {
            collector.flush();
        }
        while self.is_flowing() && self.probed_until < now {
            events.extend(self.next().await.into_iter().flatten());
        }
        if !self.is_flowing() {
            self.queue_readings();
            events.extend(self.merger.take_all());
        }
        events
    }

    pub(crate) fn health(&self) -> CaptureHealth {
        let probed_until = if self.probes.is_some() { self.probed_until } else { Nanos::MAX };
        let complete_until = probed_until.min(self.sampled_until);
        CaptureHealth {
            lag: Duration::from_nanos(self.clock.now().saturating_sub(complete_until)),
            is_collector_down: self.is_interrupted,
            collector_restarts: self.restarts,
        }
    }

    pub fn stop(&mut self) {
        self.is_stopping = true;
        match self.probes.as_ref().and_then(ProbeStream::connection) {
            Some(collector) if self.is_flowing() => collector.stop(),
            _ => self.stop_sampler(),
        }
    }

    /// Waits briefly for the collector to detach its probes. On an older kernel that takes longer,
    /// and the collector finishes in the background.
    pub async fn wait_for_detach(self) {
        if let Some(probes) = self.probes {
            let _ = tokio::time::timeout(DETACH_TIMEOUT, probes.wait_for_exit()).await;
        }
    }

    fn is_flowing(&self) -> bool {
        self.probes.as_ref().is_some_and(ProbeStream::is_flowing)
    }

    fn stop_sampler(&mut self) {
        self.probes.iter_mut().for_each(ProbeStream::abandon);
        self.sampler.stop();
    }

    fn on_update(&mut self, update: Update) -> Vec<Event> {
        self.queue_readings();
        let when = duration(self.clock.now() as f64 / 1e9);
        let facts = match update {
            Update::Events(probed, complete_until) => return self.on_events(probed, complete_until),
            Update::Restarted => {
                self.restarts += 1;
                self.enable_walks(self.walk_scope);
                self.sampler.read_pools(false);
                return Vec::new();
            }
            Update::Stopped => Vec::new(),
            Update::Stalled => vec![Gap::CollectorStalled.note(&format!(
                " at {when}, after {STALL_SECONDS} s of silence. Counters are still read. If it comes back, its events from meanwhile get that time."
            ))],
            Update::Died(status) => {
                self.sampler.read_pools(true);
                let cause = status.map(|status| format!(": it {status}")).unwrap_or_default();
                let consequence = Fact::Note { text: COLLECTOR_DIED_NOTE.into() };
                vec![Gap::CollectorDied.note(&format!(" at {when}{cause}.")), consequence]
            }
        };
        for fact in &facts {
            if let Fact::Note { text } = fact {
                self.is_interrupted = true;
                log::warn!("{text}");
            }
        }
        if self.is_stopping {
            self.stop_sampler();
        }
        facts.into_iter().map(|fact| self.merger.stamp(fact)).collect()
    }

    fn on_events(&mut self, mut probed: Vec<Event>, complete_until: Nanos) -> Vec<Event> {
        self.probed_until = complete_until;
        if std::mem::take(&mut self.is_interrupted) {
            log::info!("The collector is running again.");
            probed.insert(0, self.merger.stamp(Extension::CollectorRecovered.into()));
        }
        self.merger.merge(probed, complete_until)
    }

    fn queue_readings(&mut self) {
        while let Ok(reading) = self.readings.try_recv() {
            self.queue(reading);
        }
    }

    fn queue(&mut self, reading: Reading) {
        self.sampled_until = reading.finished;
        self.merger.push(reading);
    }
}
