//! `memprof agent`.

mod http;
mod investigator;
mod rolling;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::net::{SocketAddr, ToSocketAddrs as _};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow};
use clap::Args;
use serde_json::{Value, json};

use self::http::Published;
use self::investigator::{InvestigationOptions, Investigator};
use self::rolling::{Rolling, RollingOptions};
use super::book::{Book, WatchOptions};
use super::options::{self, ProbeOptions};
use super::session::{Plan, Referee, Session};
use super::{bundle, output};
use crate::analysis::{Detail, Finding, Kind, Summary};
use crate::capture::Target;
use crate::export::metrics::{Metrics, public_finding};
use crate::model::{Event, Level, Nanos};

/// Samples and the cause of its death can follow a process's exit.
const AFTERLIFE: Nanos = 3_000_000_000;
/// A trend has a fixed number of points, so in a longer run a new leak would take long to show.
const TREND_WINDOW: Duration = Duration::from_secs(6 * 3600);
const MOST_PAST_FAILURES: usize = 64;

#[derive(Args)]
#[command(mut_arg("ring_size", |it| it.default_value("16MiB")))]
pub struct Arguments {
    /// Where to serve /metrics, /healthz and /findings
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9477", value_parser = address)]
    listen: SocketAddr,
    /// Where the recordings and bundles go
    #[arg(long, value_name = "DIR", default_value = "/var/lib/memprof")]
    dir: PathBuf,
    /// Time between samples of the counters
    #[arg(short, long, value_name = "S", default_value = "2", value_parser = options::interval)]
    interval: Duration,
    /// The most processes that have metrics of their own, largest first
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_processes: usize,
    #[command(flatten)]
    probes: ProbeOptions,
    #[command(flatten)]
    rolling: RollingOptions,
    #[command(flatten)]
    investigation: InvestigationOptions,
    #[command(flatten)]
    watch: WatchOptions,
}

/// A port alone is on loopback.
fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback =
        text.trim_start_matches(':').parse::<u16>().ok().map(|port| ([127, 0, 0, 1], port).into());
    on_loopback
        .or_else(|| text.to_socket_addrs().ok()?.next())
        .ok_or("give an address and a port, such as 127.0.0.1:9477")
}

struct Agent {
    greeting: String,
    rolling: Rolling,
    investigator: Investigator,
    metrics: Metrics,
    published: Published,
    /// For each process: its failures that have been counted, and when it first had more.
    failures: BTreeMap<u32, (u64, Option<Instant>)>,
    /// Those of processes that have gone, which are the ones that an operator comes looking for.
    past_failures: VecDeque<(u32, Value)>,
    interval: Duration,
    due: Instant,
    trends_began: Instant,
    has_forgotten: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { dir, interval, probes, .. } = arguments;
    anyhow::ensure!(
        arguments.watch.alerts.watchdog_signal.is_none(),
        "an agent signals no process. Use `memprof track --pid` for --watchdog-signal"
    );
    let _lock = lock(arguments)?;
    let listener = http::bind(arguments.listen)?;
    let mut watch = arguments.watch.clone();
    watch.flight.oom_flight_recorder = true;
    watch.flight.oom_dump_dir = dir.join(&watch.flight.oom_dump_dir);
    bundle::remove_drafts(&watch.flight.oom_dump_dir);

    let plan = Plan {
        target: Target::Node,
        commands: Vec::new(),
        default_level: Level::Driver,
        probes,
        watch: &watch,
        interval: *interval,
    };
    let session = Session::attach(plan)?;
    let mut agent = Agent {
        greeting: format!(
            "Tracking the whole node at level {}, into {}, and listening on {}.",
            session.level,
            dir.display(),
            listener.local_addr()?
        ),
        rolling: Rolling::new(dir, &arguments.rolling),
        investigator: Investigator::new(dir, &arguments.investigation, probes.sudo),
        metrics: Metrics::new(arguments.max_processes),
        published: http::serve(listener, *interval)?,
        failures: BTreeMap::new(),
        past_failures: VecDeque::new(),
        interval: *interval,
        due: Instant::now(),
        trends_began: Instant::now(),
        has_forgotten: false,
    };
    let ended = session.follow(&mut agent, None)?;
    agent.investigator.stop();
    agent.rolling.close(ended.ledger.duration);
    anyhow::ensure!(
        !ended.ledger.notes.iter().any(|note| note == crate::capture::COLLECTOR_DIED),
        "the collector died. Start the agent again"
    );
    ended.finish()
}

/// The kernel lets go of it however the agent ends.
fn lock(Arguments { dir, .. }: &Arguments) -> Result<File> {
    let open = || {
        output::create_folder(dir)?;
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(dir.join(".lock"))
    };
    let file = open().with_context(|| {
        format!("cannot write in {}; give --dir a folder where you can", dir.display())
    })?;
    match file.try_lock() {
        Err(std::fs::TryLockError::WouldBlock) => Err(anyhow!(
            "another agent is using {}. Stop it, or give --dir another folder",
            dir.display()
        )),
        _ => Ok(file),
    }
}

impl Referee for Agent {
    fn begin(&mut self) {
        log::info!("{}", self.greeting);
    }

    fn enter(&mut self, book: &mut Book, events: Vec<Event>) {
        let events = book.fold_with(events, |event, ledger| self.metrics.observe(event, ledger));
        self.rolling.record(events, &book.ledger);
    }

    /// Without its collector it would only look alive, so it exits, to be started again.
    fn is_over(&mut self, book: &mut Book) -> bool {
        let start = Instant::now();
        if start >= self.due && book.ledger.node.resident.current().is_some() {
            self.publish(book);
            let forgotten = book.ledger.forgotten;
            book.ledger.forget_exited(book.ledger.duration.saturating_sub(AFTERLIFE));
            // The round after, when the recording has let go of them too.
            if std::mem::replace(&mut self.has_forgotten, book.ledger.forgotten > forgotten) {
                crate::host::process::trim_own_heap();
            }
            if self.trends_began.elapsed() >= TREND_WINDOW {
                self.trends_began = start;
                book.ledger.restart_trends();
            }
            self.due = start + (self.interval * 9 / 10).max(start.elapsed() * 20);
        }
        book.ledger.notes.iter().any(|note| note == crate::capture::COLLECTOR_DIED)
    }
}

impl Agent {
    fn publish(&mut self, book: &Book) {
        let ledger = &book.ledger;
        let mut summary = Summary::of(None, ledger, Detail { is_brief: true, ..Detail::default() });
        self.count_failures(book, &summary);
        let is_running = |pid| ledger.process_with_pid(pid).is_some_and(|it| it.exited.is_none());
        summary.processes.retain(|process| is_running(process.pid));
        summary.findings.retain(|finding| is_running(finding.pid));
        self.investigator.advance(ledger, &mut summary.findings);

        let current = summary.findings.iter().map(|finding| public_finding(finding, ledger));
        let past =
            self.past_failures.iter().rev().filter(|it| !is_running(it.0)).map(|it| it.1.clone());
        let findings =
            json!({ "schema_version": 1, "findings": current.chain(past).collect::<Vec<_>>() });
        let trouble = self.rolling.trouble();
        self.published.set(
            self.metrics.render(&summary, trouble.is_none()),
            findings.to_string(),
            trouble,
        );
    }

    /// One round later, when the readings that tell the cause have come.
    fn count_failures(&mut self, book: &Book, summary: &Summary) {
        self.failures.retain(|&pid, _| book.ledger.process_with_pid(pid).is_some());
        for process in book.ledger.processes().iter().filter(|process| process.failures() > 0) {
            let pid = process.id.pid();
            let (counted, seen) = self.failures.entry(pid).or_default();
            if process.failures() <= *counted
                || process.exited.is_none() && seen.replace(Instant::now()).is_none()
            {
                continue;
            }
            let own =
                summary.findings.iter().filter(|it| (it.kind, it.pid) == (Kind::OutOfMemory, pid));
            if let Some(last @ Finding { cause: Some(cause), .. }) =
                own.max_by(|a, b| a.seconds().total_cmp(&b.seconds()))
            {
                self.metrics.count_failures(*cause, process.failures() - *counted);
                self.past_failures.retain(|it| it.0 != pid);
                self.past_failures.push_back((pid, public_finding(last, &book.ledger)));
                self.past_failures
                    .drain(..self.past_failures.len().saturating_sub(MOST_PAST_FAILURES));
            }
            (*counted, *seen) = (process.failures(), None);
        }
    }
}
