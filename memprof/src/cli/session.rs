//! What `run`, `track` and `monitor` share: attach, record until told to stop, and sum up.

use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context as _, Result, anyhow};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use tokio::time::{Instant, MissedTickBehavior};

use super::options::{self, ProbeOptions, RecordingOptions};
use super::output;
use super::signals::{self, Received, Signals};
use crate::analysis::{Detail, Summary};
use crate::capture::{Capture, Clock, Collector, Request, Target};
use crate::host::{Gpus, HostMemory, System};
use crate::ledger::Ledger;
use crate::model::{self, Event, Fact, Level, ProcessId};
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
                let text = format!(
                    "Only counters are recorded, so allocated and reserved are unknown: {error:#}."
                );
                log::warn!("{text}");
                facts.push((ProcessId::NODE, Fact::Note { text }));
                None
            }
        };
        let level = if collector.is_some() { wanted } else { Level::Counters };

        let signals = signals::block()?;
        let (gpus, system) = (Gpus::discover(), System::describe());
        let session = model::Session {
            started: started.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
            level,
            memprof_version: env!("CARGO_PKG_VERSION").into(),
            hostname: system.hostname,
            kernel: system.kernel,
            host_total_bytes: HostMemory::read().map(|memory| memory.total),
            gpus: gpus.list.clone(),
        };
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
        let mut ledger = Ledger::default();
        first.iter().for_each(|event| ledger.apply(event));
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
                let mut summary = Summary::default();
                summary.add(&path, &book.ledger, Detail { blocks: false, timeline_points: Some(view::TIMELINE_COLUMNS) });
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
