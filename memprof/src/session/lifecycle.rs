//! A session from start to end: attach, record until the handler stops it, and detach.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, anyhow};
use nix::sys::signal::Signal;
use tokio::time::{Instant, MissedTickBehavior};

use super::config::{self, SessionConfig};
use super::handler::SessionHandler;
use super::pipeline::EventPipeline;
use super::signals::{self, SignalSource, Signals};
use super::tracers::{self, PreloadedLibrary, Tracers};
use crate::analysis::{Detail, Report};
use crate::capture::{self, Capture, Clock, Collector, Request, Target};
use crate::files::input;
use crate::host::Gpus;
use crate::ledger::Ledger;
use crate::model::{Event, Fact, Level, ProcessId};
use crate::recording::{Recorder, Writer};
use crate::view::{self, StatusLine};

const TICK: Duration = Duration::from_millis(250);
const LAST_WALKS_TIMEOUT: Duration = Duration::from_secs(4);

/// A trace whose probes are attached, and that has yet to run.
pub struct Session {
    pub shows_status: bool,
    /// What the target is to load, if anything.
    pub library: Option<PreloadedLibrary>,
    level: Level,
    pipeline: EventPipeline,
    path: Option<PathBuf>,
    signals: Option<SignalSource>,
    target: Target,
    clock: Clock,
    gpus: Gpus,
    collector: Option<Collector>,
    interval: Duration,
    /// The events that the recording opens with.
    header: Vec<Event>,
}

/// A trace that has ended, though its probes may still be detaching.
pub struct StoppedSession {
    pub ledger: Ledger,
    path: Option<PathBuf>,
    /// An error if the trace ended early, or the recording lacks events.
    outcome: Result<()>,
    detach: Box<dyn FnOnce()>,
}

impl Session {
    /// Blocks the signals that the session handles, so call it before any thread starts.
    pub fn attach(config: SessionConfig) -> Result<Self> {
        let SessionConfig { target, commands, default_level, probes, capture, pipeline, interval } =
            config;
        // If a signal ended memprof now, the command would run on without ever getting it.
        let relayed = match target {
            Target::Command { process, .. } => {
                Some(signals::relay_to(process, &commands.concat())?)
            }
            _ => None,
        };
        let pipeline = EventPipeline::new(&pipeline, &target, interval)?;
        let (clock, started) = (Clock::start(), SystemTime::now());
        let mut facts = vec![(ProcessId::NODE, Fact::Thresholds(pipeline.ledger.thresholds))];
        let wanted = probes.level.unwrap_or(default_level);
        let features = config::kernel_features()?;
        let request = Request {
            target: target.clone(),
            level: wanted,
            clock,
            interval,
            ring_bytes: probes.ring_buffer_bytes,
            features,
        };
        let Tracers { collector, library, notes } = tracers::start(request, probes, capture)?;
        facts.extend(notes.into_iter().map(|text| (ProcessId::NODE, Fact::Note { text })));
        let level = if collector.is_some() { wanted } else { Level::Counters };

        let signals = Some(relayed.map_or_else(|| signals::block().map(SignalSource::Direct), Ok)?);
        let gpus = Gpus::discover();
        facts.insert(
            0,
            (ProcessId::NODE, Fact::Session(capture::describe_session(level, started, &gpus))),
        );
        let roots = target.roots().iter().zip(commands);
        facts.extend(roots.map(|(&root, command)| (root, Fact::Process { parent: None, command })));
        let header =
            facts.into_iter().map(|(process, fact)| Event::fact(0, process, fact)).collect();
        Ok(Self {
            level,
            pipeline,
            path: None,
            shows_status: false,
            library,
            target,
            clock,
            gpus,
            collector,
            signals,
            interval,
            header,
        })
    }

    pub fn level(&self) -> Level {
        self.level
    }

    /// Each vendor's reason, if the session starts with no GPU.
    pub fn why_no_gpus(&self) -> Option<String> {
        let reasons = self.gpus.sources.iter().map(|source| {
            format!("{}: {}.", source.name, source.reason.as_deref().unwrap_or("it lists none"))
        });
        self.gpus.list.is_empty().then(|| reasons.collect::<Vec<_>>().join(" "))
    }

    pub fn recording_path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Adds to the notes on what the trace lacks, before the recording has begun.
    pub fn add_note(&mut self, text: String) {
        self.header.push(Event::fact(0, ProcessId::NODE, Fact::Note { text }));
    }

    /// For a session on a thread of its own: another thread handles the signals.
    pub fn ignore_signals(&mut self) {
        self.signals = None;
    }

    pub fn record_to(&mut self, writer: Writer) -> Result<()> {
        let path = writer.path().to_owned();
        let header = self.pipeline.apply(std::mem::take(&mut self.header));
        self.pipeline.record_to(Recorder::start(writer, &header).map_err(|error| {
            let _ = std::fs::remove_file(&path);
            anyhow!(
                "cannot write {}: {error}. Give --output a path on a disk with free space",
                path.display()
            )
        })?);
        self.path = Some(path);
        Ok(())
    }

    /// Deletes the recording, for a command that did not start.
    pub fn discard(mut self) {
        let _ = self.pipeline.close(0);
        self.path.map(std::fs::remove_file);
    }

    /// Records until `handler` stops the session, or `duration` has passed.
    pub fn run(
        self,
        handler: &mut impl SessionHandler,
        duration: Option<Duration>,
    ) -> Result<StoppedSession> {
        let Self {
            mut pipeline,
            path,
            shows_status,
            target,
            clock,
            gpus,
            collector,
            signals,
            interval,
            header,
            ..
        } = self;
        handler.on_events(&mut pipeline, header);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (capture, outcome) = runtime.block_on(async {
            let mut capture = Capture::start(target, gpus, interval, clock, collector).await?;
            capture.enable_walks(pipeline.heap_schedule.scope());
            handler.on_start();
            let status = StatusLine::new().filter(|_| shows_status);
            let outcome = event_loop(
                &mut capture,
                &mut pipeline,
                signals.map(Signals::new).transpose()?,
                status,
                handler,
                duration,
            )
            .await;
            walk_heaps_at_the_end(&mut capture, &mut pipeline, handler).await;
            capture.stop();
            while let Some(events) = capture.next().await {
                handler.on_events(&mut pipeline, events);
            }
            handler.on_end(&mut pipeline);
            anyhow::Ok((capture, outcome))
        })?;
        let closed = pipeline.close(clock.now()).map_err(|error| {
            let name = path.as_ref().map_or("the recording".into(), |path| path.display().to_string());
            anyhow!("{name} is incomplete: {error}. It opens as far as it goes; next time, give --output a disk with free space")
        });
        let detach = Box::new(move || runtime.block_on(capture.wait_for_detach()));
        Ok(StoppedSession { ledger: pipeline.ledger, path, outcome: outcome.and(closed), detach })
    }
}

impl StoppedSession {
    pub fn report(&self) -> Report {
        let detail = Detail { timeline_points: Some(view::TIMELINE_COLUMNS), ..Detail::default() };
        let mut report = Report::of(self.path.as_deref(), &self.ledger, detail);
        self.path
            .iter()
            .for_each(|path| input::replay_into(&mut report, path, &self.ledger, false));
        report
    }

    /// Waits for the probes to detach, so call it once the results are out.
    pub fn finish(self) -> Result<()> {
        (self.detach)();
        self.outcome
    }
}

async fn event_loop<H: SessionHandler>(
    capture: &mut Capture,
    pipeline: &mut EventPipeline,
    mut signals: Option<Signals>,
    mut status: Option<StatusLine>,
    handler: &mut H,
    duration: Option<Duration>,
) -> Result<()> {
    let deadline = tokio::time::sleep_until(Instant::now() + duration.unwrap_or_default());
    tokio::pin!(deadline);
    let mut tick = tokio::time::interval(TICK);
    tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
    if H::RESTARTS_COLLECTOR {
        capture.restart_dead_collectors();
    }
    let mut walk_scope = pipeline.heap_schedule.scope();
    while handler.on_tick(pipeline).is_continue() {
        tokio::select! {
            events = capture.next() => handler.on_events(pipeline, events.context("the sampler died")?),
            process = handler.next_request() => {
                let events = capture.catch_up(process).await;
                handler.on_events(pipeline, events);
                handler.on_request(pipeline);
            }
            Some(received) = async { Some(signals.as_mut()?.next().await) } => {
                let received = received?;
                if handler.on_signal(received).is_break() {
                    break;
                }
                if received == Signal::SIGTSTP {
                    status.iter_mut().for_each(StatusLine::clear);
                    signals::suspend();
                }
            }
            _ = tick.tick() => {
                if let Some(status) = status.as_mut().filter(|_| is_in_foreground()) {
                    status.show(&view::status_text(&pipeline.ledger));
                }
            }
            () = &mut deadline, if duration.is_some() => break,
        }
        pipeline.capture = capture.health();
        if walk_scope != pipeline.heap_schedule.scope() {
            walk_scope = pipeline.heap_schedule.scope();
            capture.enable_walks(walk_scope);
        }
        let due = pipeline.heap_schedule.due(&pipeline.ledger, std::time::Instant::now());
        due.into_iter().for_each(|request| capture.walk_heap(request));
    }
    Ok(())
}

async fn walk_heaps_at_the_end(
    capture: &mut Capture,
    pipeline: &mut EventPipeline,
    handler: &mut impl SessionHandler,
) {
    let (requests, now) =
        (pipeline.heap_schedule.at_the_end(&pipeline.ledger), pipeline.ledger.duration);
    requests.iter().for_each(|&request| capture.walk_heap(request));
    let is_awaited = |ledger: &Ledger, id| {
        ledger.process(id).is_some_and(|it| it.exited.is_none() && !it.heap.has_ended_since(now))
    };
    let deadline = Instant::now() + LAST_WALKS_TIMEOUT;
    while requests.iter().any(|it| is_awaited(&pipeline.ledger, it.process))
        && let Ok(Some(events)) = tokio::time::timeout_at(deadline, capture.next()).await
    {
        handler.on_events(pipeline, events);
    }
}

/// A background job must not draw over the shell.
fn is_in_foreground() -> bool {
    nix::unistd::tcgetpgrp(std::io::stderr()) == Ok(nix::unistd::getpgrp())
}
