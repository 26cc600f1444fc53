//! What `run`, `track` and `monitor` share: attach, record until told to stop, and sum up.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, anyhow};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use tokio::time::{Instant, MissedTickBehavior};

use super::options::{self, ProbeOptions, RecordingOptions};
use super::output;
use super::signals::{self, Received, Signals};
use crate::analysis::{Detail, Summary};
use crate::capture::{self, Capture, Clock, Collector, Request, Target};
use crate::host::Gpus;
use crate::ledger::Ledger;
use crate::model::{Event, Fact, Level, ProcessId};
use crate::recording::Recorder;
use crate::view::{self, StatusLine};

const STATUS_INTERVAL: Duration = Duration::from_millis(250);
/// How long to wait for the last events from a collector that has stopped answering.
const LONGEST_DRAIN: Duration = Duration::from_secs(10);

/// Decides when a session is over.
pub trait Referee {
    /// From now on nothing is missed.
    fn begin(&self) {}
    fn is_over_after_signal(&mut self, received: &Received) -> bool;
    fn is_over_after_events(&self, ledger: &Ledger) -> bool;
}

/// The probes are on and the recording is open.
pub struct Session {
    pub level: Level,
    pub path: PathBuf,
    target: Target,
    clock: Clock,
    gpus: Gpus,
    collector: Option<Collector>,
    signals: SignalFd,
    book: Book,
    interval: Duration,
    quiet: bool,
}

/// Where each event goes.
struct Book {
    ledger: Ledger,
    recorder: Recorder,
}

impl Book {
    fn enter(&mut self, events: Vec<Event>) {
        events.iter().for_each(|event| self.ledger.apply(event));
        self.recorder.record(events);
    }
}

impl Session {
    /// `commands` are those of the target's roots, and `subject` goes into the default file name.
    pub fn attach(
        target: Target,
        commands: Vec<Vec<String>>,
        subject: &str,
        probes: &ProbeOptions,
        recording: &RecordingOptions,
    ) -> Result<Self> {
        let (clock, started) = (Clock::start(), SystemTime::now());
        let mut facts = Vec::new();
        let wanted = probes.level.unwrap_or(if matches!(target, Target::Node) {
            Level::Driver
        } else {
            Level::Tensor
        });
        let request = Request {
            target: target.clone(),
            level: wanted,
            clock,
            interval: recording.interval,
            ring_bytes: probes.ring_size,
            features: options::features()?,
        };
        let through_sudo = probes.sudo && !nix::unistd::geteuid().is_root();
        let collector = match (wanted > Level::Counters)
            .then(|| Collector::start(request, through_sudo))
            .transpose()
        {
            Ok(collector) => collector,
            Err(error) if probes.level.is_some() || probes.sudo => {
                return Err(error.context(format!("cannot trace at level {wanted}")));
            }
            Err(error) => {
                let text =
                    format!("Only counters are recorded, so no line can be named: {error:#}.");
                log::warn!("{text}");
                facts.push((ProcessId::NODE, Fact::Note { text }));
                None
            }
        };
        let level = if collector.is_some() { wanted } else { Level::Counters };

        let signals = signals::block()?;
        let gpus = Gpus::discover();
        let session = capture::describe_session(level, started, &gpus);
        facts.insert(0, (ProcessId::NODE, Fact::Session(session)));
        facts.extend(
            target
                .roots()
                .iter()
                .zip(commands)
                .map(|(&root, command)| (root, Fact::Process { parent: None, command })),
        );
        let first: Vec<_> =
            facts.into_iter().map(|(process, fact)| Event::fact(0, process, fact)).collect();

        let writer = output::create_recording(recording, subject)?;
        let path = writer.path().to_owned();
        let recorder = Recorder::start(writer, &first).map_err(|error| {
            let _ = std::fs::remove_file(&path);
            anyhow!(
                "cannot write {}: {error}. Give --output a path on a disk with room",
                path.display()
            )
        })?;
        let ledger = Ledger::from_iter(&first);
        let (book, interval, quiet) =
            (Book { ledger, recorder }, recording.interval, recording.quiet);
        Ok(Self { level, path, target, clock, gpus, collector, signals, book, interval, quiet })
    }

    /// For a command that did not start.
    pub fn discard(self) {
        let _ = self.book.recorder.close();
        let _ = std::fs::remove_file(self.path);
    }

    pub fn record(self, referee: &mut impl Referee, duration: Option<Duration>) -> Result<()> {
        let Self {
            path, target, clock, gpus, collector, signals, mut book, interval, quiet, ..
        } = self;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let mut capture = Capture::start(target, gpus, interval, clock, collector).await?;
            referee.begin();
            let status = StatusLine::new().filter(|_| !quiet);
            let followed = follow(&mut capture, &mut book, &Signals::new(signals)?, status, referee, duration).await;

            capture.stop();
            while let Ok(Some(events)) = tokio::time::timeout(LONGEST_DRAIN, capture.next()).await {
                book.enter(events);
            }
            book.enter(vec![Event::fact(clock.now(), ProcessId::NODE, Fact::Closed)]);
            let closed = book.recorder.close().map_err(|error| {
                anyhow!("{} is incomplete: {error}. It opens as far as it goes; next time, give --output a disk with room", path.display())
            });

            if !quiet {
                let detail = Detail { blocks: false, timeline_points: Some(view::TIMELINE_COLUMNS) };
                let summary = Summary::of(Some(&path), &book.ledger, detail);
                output::print(format_args!("\n{}", view::report(&summary)))?;
            }
            capture.wait_for_detach().await;
            followed.and(closed)
        })
    }
}

async fn follow(
    capture: &mut Capture,
    book: &mut Book,
    signals: &Signals,
    mut status: Option<StatusLine>,
    referee: &mut impl Referee,
    duration: Option<Duration>,
) -> Result<()> {
    let deadline = tokio::time::sleep_until(Instant::now() + duration.unwrap_or_default());
    tokio::pin!(deadline);
    let mut redraw = tokio::time::interval(STATUS_INTERVAL);
    redraw.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            events = capture.next() => {
                book.enter(events.context("the sampler died")?);
                if referee.is_over_after_events(&book.ledger) {
                    return Ok(());
                }
            }
            received = signals.next() => {
                let received = received?;
                if referee.is_over_after_signal(&received) {
                    return Ok(());
                }
                if received.signal == Signal::SIGTSTP {
                    status.iter_mut().for_each(StatusLine::clear);
                    signals::suspend();
                }
            }
            _ = redraw.tick(), if status.is_some() => {
                status.iter_mut().for_each(|status| status.draw(&view::status_text(&book.ledger)));
            }
            () = &mut deadline, if duration.is_some() => return Ok(()),
        }
    }
}
