//! Runs the agent's session, and publishes its metrics and findings at each interval.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::ControlFlow;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::json;

use super::config::AgentConfig;
use super::http::{self, Health, Publisher};
use super::investigator::Investigator;
use super::oom_history::OomHistory;
use super::rolling::RollingRecording;
use crate::analysis::{Detail, Heaps, Summary};
use crate::capture::{CaptureHealth, Target};
use crate::export::metrics::{AgentStatus, Metrics, public_finding};
use crate::files::output;
use crate::host::process;
use crate::ledger::Ledger;
use crate::model::{Event, Keys, Level, Nanos};
use crate::session::{
    EventPipeline, PipelineConfig, Session, SessionConfig, SessionHandler, bundle,
};
use crate::view;

/// An exited process is kept this long, as its last samples and its OOM kill can arrive late.
const EXIT_GRACE_PERIOD: Nanos = 3_000_000_000;
/// A trend has a fixed number of points, so in a longer run a new leak would take long to show.
const TREND_WINDOW: Duration = Duration::from_secs(6 * 3600);

struct Agent {
    start_message: String,
    why_no_gpus: Option<String>,
    recording: RollingRecording,
    investigator: Option<Investigator>,
    metrics: Metrics,
    publisher: Publisher,
    ooms: OomHistory,
    /// For each growing process, the last walk that its holder was looked for in.
    seen_walks: BTreeMap<u32, Nanos>,
    interval: Duration,
    next_publish: Instant,
    trends_started: Instant,
    forgot_processes: bool,
}

pub fn run(config: AgentConfig) -> Result<()> {
    let AgentConfig { directory, interval, probes, alerts, mut flight_recorder, .. } = config;
    ensure!(
        alerts.watchdog_signal.is_none(),
        "an agent signals no process. Use `memprof track --pid` for --watchdog-signal"
    );
    let _lock = lock(&directory)?;
    let listener = http::bind(config.listen)?;
    flight_recorder.directory = directory.join(&flight_recorder.directory);
    bundle::remove_drafts(&flight_recorder.directory);

    let flight_recorder = Some(flight_recorder);
    let session = Session::attach(SessionConfig {
        capture: None,
        target: Target::Node,
        commands: Vec::new(),
        default_level: Level::Driver,
        probes,
        pipeline: PipelineConfig {
            alerts,
            flight_recorder,
            redact_commands: false,
            heap: config.heap,
        },
        interval,
    })?;
    let mut agent = Agent {
        start_message: format!(
            "Tracking the whole node at level {}, into {}, and listening on {}.",
            session.level(),
            directory.display(),
            listener.local_addr()?
        ),
        why_no_gpus: session.why_no_gpus(),
        recording: RollingRecording::new(&directory, config.retention),
        investigator: config.investigation.map(|it| Investigator::new(&directory, it, probes.sudo)),
        metrics: Metrics::new(config.max_processes)
            .with_container_names(crate::host::container_name),
        publisher: http::serve(listener, interval)?,
        ooms: OomHistory::default(),
        seen_walks: BTreeMap::new(),
        interval,
        next_publish: Instant::now(),
        trends_started: Instant::now(),
        forgot_processes: false,
    };
    let stopped = session.run(&mut agent, None)?;
    agent.investigator.iter_mut().for_each(Investigator::stop);
    agent.recording.close(stopped.ledger.duration);
    stopped.finish()
}

/// The kernel releases the lock however the agent ends.
fn lock(directory: &Path) -> Result<File> {
    let open = || {
        output::create_directory(directory)?;
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(directory.join(".lock"))
    };
    let name = directory.display();
    let file = open()
        .with_context(|| format!("cannot write in {name}; give --dir a writable directory"))?;
    if let Err(std::fs::TryLockError::WouldBlock) = file.try_lock() {
        bail!("another agent is using {name}. Stop it, or give --dir another directory");
    }
    Ok(file)
}

impl SessionHandler for Agent {
    const RESTARTS_COLLECTOR: bool = true;

    fn on_start(&mut self) {
        log::info!("{}", self.start_message);
        if let Some(reasons) = &self.why_no_gpus {
            log::warn!("No GPU is visible. {reasons} The agent keeps trying NVML.");
        }
    }

    fn on_events(&mut self, pipeline: &mut EventPipeline, events: Vec<Event>) {
        let events =
            pipeline.apply_with(events, |event, ledger| self.metrics.observe(event, ledger));
        self.recording.record(events, &pipeline.ledger);
    }

    fn on_tick(&mut self, pipeline: &mut EventPipeline) -> ControlFlow<()> {
        let (start, ledger) = (Instant::now(), &mut pipeline.ledger);
        if start >= self.next_publish && ledger.node.resident.current().is_some() {
            self.publish(ledger, pipeline.capture);
            let forgotten = ledger.forgotten;
            ledger.forget_exited(ledger.duration.saturating_sub(EXIT_GRACE_PERIOD));
            // The heap is trimmed one round later, when the recording has dropped them too.
            if std::mem::replace(&mut self.forgot_processes, ledger.forgotten > forgotten) {
                process::trim_own_heap();
            }
            if self.trends_started.elapsed() >= TREND_WINDOW {
                self.trends_started = start;
                ledger.restart_trends();
            }
            // Publishing takes at most 5% of the time, however many processes there are.
            self.next_publish = start + (self.interval * 9 / 10).max(start.elapsed() * 20);
        }
        ControlFlow::Continue(())
    }
}

impl Agent {
    /// The HTTP routes give no paths, so the log is where a leak's holder is named.
    fn log_holders(&mut self, ledger: &Ledger, summary: &Summary) {
        self.seen_walks.retain(|&pid, _| ledger.process_with_pid(pid).is_some());
        let mut heaps = None;
        for leak in summary.findings.iter().filter(|it| it.kind.is_growth()) {
            if let Some(walk) =
                ledger.process_with_pid(leak.pid).and_then(|it| it.heap.walks.last())
                && self.seen_walks.insert(leak.pid, walk.started) != Some(walk.started)
                && let Some(path) =
                    heaps.get_or_insert_with(|| Heaps::of(ledger, Keys::Folded)).held_by(leak)
            {
                log::info!(
                    "Process {} is growing on {}, held by {}.",
                    leak.pid,
                    leak.device,
                    view::format::plain(path)
                );
            }
        }
    }

    fn publish(&mut self, ledger: &Ledger, capture: CaptureHealth) {
        let mut summary = Summary::of(None, ledger, Detail { is_brief: true, ..Detail::default() });
        for (cause, count) in self.ooms.update(ledger, &summary) {
            self.metrics.count_ooms(cause, count);
        }
        for cause in self.ooms.update_harmful(ledger, &summary, self.interval.as_nanos() as Nanos) {
            self.metrics.count_oom_alerts(cause, 1);
        }
        let is_running = |pid| ledger.process_with_pid(pid).is_some_and(|it| it.exited.is_none());
        summary.processes.retain(|process| is_running(process.pid));
        summary.findings.retain(|finding| is_running(finding.pid));
        self.log_holders(ledger, &summary);
        self.investigator.iter_mut().for_each(|it| it.on_tick(ledger, &mut summary.findings));

        let current = summary.findings.iter().map(|finding| public_finding(finding, ledger));
        let past = self.ooms.latest().filter(|it| !is_running(it.0)).map(|it| it.1.clone());
        let findings =
            json!({ "schema_version": 1, "findings": current.chain(past).collect::<Vec<_>>() });
        let is_recording = self.recording.is_recording();
        let (cpu_seconds, resident_bytes) = process::own_overhead();
        let status = AgentStatus {
            is_recording,
            cpu_seconds,
            resident_bytes,
            event_lag: capture.lag,
            collector_restarts: capture.collector_restarts,
        };
        let health = match (capture.is_collector_down, is_recording) {
            (true, _) => Health::CollectorDown,
            (false, false) => Health::NotRecording,
            (false, true) if ledger.gpus().is_empty() => Health::NoGpus,
            (false, true) => Health::Ok,
        };
        self.publisher.publish(
            self.metrics.encode(&summary, status),
            findings.to_string(),
            health,
            capture.lag,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_agent_cannot_use_the_same_directory() {
        let root = tempfile::tempdir().unwrap();
        let _first = lock(&root.path().join("a")).unwrap();
        let error = lock(&root.path().join("a")).unwrap_err();
        assert!(error.to_string().starts_with("another agent is using"), "{error}");
        lock(&root.path().join("b")).unwrap();
    }
}
