//! What every live trace shares: attach, and record until told to stop.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, anyhow};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use tokio::time::{Instant, MissedTickBehavior};

use super::book::{Book, WatchOptions};
use super::options::{self, ProbeOptions};
use super::output;
use super::signals::{self, Received, Signals};
use crate::analysis::{Detail, Summary};
use crate::capture::{self, Capture, Clock, Collector, Request, Target};
use crate::host::Gpus;
use crate::ledger::Ledger;
use crate::model::{Event, Fact, Level, ProcessId};
use crate::recording::{Recorder, Writer};
use crate::view::{self, StatusLine};

const TICK: Duration = Duration::from_millis(250);
/// How long to wait for the last events from a collector that has stopped answering.
const LONGEST_DRAIN: Duration = Duration::from_secs(10);

/// Decides when a session is over.
pub(super) trait Referee {
    /// From now on nothing is missed.
    fn begin(&mut self) {}

    fn is_over_after_signal(&mut self, received: &Received) -> bool {
        matches!(
            received.signal,
            Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP | Signal::SIGQUIT
        )
    }

    /// Called after each batch of events, and at least once a tick.
    fn is_over(&mut self, book: &mut Book) -> bool;

    /// Ready when it has a question about a process that needs all events up to now. It must be safe to cancel.
    async fn question(&mut self) -> ProcessId {
        std::future::pending().await
    }

    fn answer(&mut self, _: &mut Book) {}

    /// Takes a batch of events.
    fn enter(&mut self, book: &mut Book, events: Vec<Event>) {
        book.enter(events);
    }
}

pub struct Plan<'a> {
    pub target: Target,
    /// Those of the target's roots.
    pub commands: Vec<Vec<String>>,
    pub default_level: Level,
    pub probes: &'a ProbeOptions,
    pub watch: &'a WatchOptions,
    pub interval: Duration,
}

/// The probes are on.
pub struct Session {
    pub level: Level,
    pub book: Book,
    pub path: Option<PathBuf>,
    pub shows_status: bool,
    /// `None` leaves them to another thread.
    pub signals: Option<SignalFd>,
    target: Target,
    clock: Clock,
    gpus: Gpus,
    collector: Option<Collector>,
    interval: Duration,
    /// What the recording opens with.
    first: Vec<Event>,
}

/// A trace that is over, though its probes may still be coming off.
pub struct Ended {
    pub ledger: Ledger,
    pub path: Option<PathBuf>,
    /// An error if it ended early, or the recording lacks events.
    pub outcome: Result<()>,
    detach: Box<dyn FnOnce()>,
}

impl Session {
    pub fn attach(plan: Plan) -> Result<Self> {
        let Plan { target, commands, default_level, probes, watch, interval } = plan;
        let book = Book::new(watch, interval)?;
        let (clock, started) = (Clock::start(), SystemTime::now());
        let mut facts = vec![(ProcessId::NODE, Fact::Thresholds(book.ledger.thresholds))];
        let wanted = probes.level.unwrap_or(default_level);
        let features = options::features()?;
        let request = Request {
            target: target.clone(),
            level: wanted,
            clock,
            interval,
            ring_bytes: probes.ring_size,
            features,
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

        let (signals, gpus) = (Some(signals::block()?), Gpus::discover());
        facts.insert(
            0,
            (ProcessId::NODE, Fact::Session(capture::describe_session(level, started, &gpus))),
        );
        let roots = target.roots().iter().zip(commands);
        facts.extend(roots.map(|(&root, command)| (root, Fact::Process { parent: None, command })));
        let first =
            facts.into_iter().map(|(process, fact)| Event::fact(0, process, fact)).collect();
        Ok(Self {
            level,
            book,
            path: None,
            shows_status: false,
            target,
            clock,
            gpus,
            collector,
            signals,
            interval,
            first,
        })
    }

    pub fn record_to(&mut self, writer: Writer) -> Result<()> {
        let path = writer.path().to_owned();
        let first = self.book.fold(std::mem::take(&mut self.first));
        self.book.recorder = Some(Recorder::start(writer, &first).map_err(|error| {
            let _ = std::fs::remove_file(&path);
            anyhow!(
                "cannot write {}: {error}. Give --output a path on a disk with room",
                path.display()
            )
        })?);
        self.path = Some(path);
        Ok(())
    }

    /// For a command that did not start.
    pub fn discard(mut self) {
        let _ = self.book.close(0);
        self.path.map(std::fs::remove_file);
    }

    pub(super) fn follow(
        self,
        referee: &mut impl Referee,
        duration: Option<Duration>,
    ) -> Result<Ended> {
        let Self {
            mut book,
            path,
            shows_status,
            target,
            clock,
            gpus,
            collector,
            signals,
            interval,
            first,
            ..
        } = self;
        referee.enter(&mut book, first);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (capture, followed) = runtime.block_on(async {
            let mut capture = Capture::start(target, gpus, interval, clock, collector).await?;
            referee.begin();
            let status = StatusLine::new().filter(|_| shows_status);
            let followed = follow(
                &mut capture,
                &mut book,
                signals.map(Signals::new).transpose()?,
                status,
                referee,
                duration,
            )
            .await;
            capture.stop();
            while let Ok(Some(events)) = tokio::time::timeout(LONGEST_DRAIN, capture.next()).await {
                referee.enter(&mut book, events);
            }
            anyhow::Ok((capture, followed))
        })?;
        let closed = book.close(clock.now()).map_err(|error| {
            let name = path.as_ref().map_or("the recording".into(), |path| path.display().to_string());
            anyhow!("{name} is incomplete: {error}. It opens as far as it goes; next time, give --output a disk with room")
        });
        let detach = Box::new(move || runtime.block_on(capture.wait_for_detach()));
        Ok(Ended { ledger: book.ledger, path, outcome: followed.and(closed), detach })
    }
}

impl Ended {
    /// Prints it too, unless `quiet`.
    pub fn summary(&self, quiet: bool) -> Result<Summary> {
        let detail = Detail { timeline_points: Some(view::TIMELINE_COLUMNS), ..Detail::default() };
        let summary = Summary::of(self.path.as_deref(), &self.ledger, detail);
        if !quiet {
            output::print(format_args!("\n{}", view::report(&summary)))?;
        }
        Ok(summary)
    }

    /// Call it once the results are out.
    pub fn finish(self) -> Result<()> {
        (self.detach)();
        self.outcome
    }
}

async fn follow(
    capture: &mut Capture,
    book: &mut Book,
    signals: Option<Signals>,
    mut status: Option<StatusLine>,
    referee: &mut impl Referee,
    duration: Option<Duration>,
) -> Result<()> {
    let deadline = tokio::time::sleep_until(Instant::now() + duration.unwrap_or_default());
    tokio::pin!(deadline);
    let mut tick = tokio::time::interval(TICK);
    tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while !referee.is_over(book) {
        tokio::select! {
            events = capture.next() => referee.enter(book, events.context("the sampler died")?),
            process = referee.question() => {
                let events = capture.catch_up(process).await;
                referee.enter(book, events);
                referee.answer(book);
            }
            Some(received) = async { Some(signals.as_ref()?.next().await) } => {
                let received = received?;
                if referee.is_over_after_signal(&received) {
                    break;
                }
                if received.signal == Signal::SIGTSTP {
                    status.iter_mut().for_each(StatusLine::clear);
                    signals::suspend();
                }
            }
            _ = tick.tick() => status.iter_mut().for_each(|it| it.draw(&view::status_text(&book.ledger))),
            () = &mut deadline, if duration.is_some() => break,
        }
    }
    Ok(())
}
