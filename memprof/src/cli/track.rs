//! `memprof track` and `memprof monitor`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::book::{Book, WatchOptions};
use super::options::{self, ProbeOptions, RecordingOptions};
use super::output;
use super::session::{Plan, Referee, Session};
use super::whom::{Whom, WhomOptions};
use crate::model::ProcessId;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    whom: WhomOptions,
    /// Stop after this time, in seconds or with a unit [default: at Ctrl-C, or when the PIDs have exited]
    #[arg(short, long, value_name = "S", value_parser = options::duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    recording: RecordingOptions,
    #[command(flatten)]
    watch: WatchOptions,
}

pub fn run(arguments: &Arguments, probes: &ProbeOptions) -> Result<()> {
    let Arguments { whom, duration, recording, watch } = arguments;
    let whom = whom.find()?;
    output::check_recording(recording)?;
    let mut session = Session::attach(plan(&whom, probes, watch, recording.interval)?)?;
    session.record_to(output::create_recording(recording, &whom.subject)?)?;
    session.shows_status = !recording.quiet;
    let into =
        session.path.as_ref().map(|path| format!(", into {}", path.display())).unwrap_or_default();
    let greeting =
        format!("Tracking {} at level {}{into}. Ctrl-C stops.", whom.words, session.level);
    let ended = session.follow(&mut UntilExit::new(&whom, Some(greeting)), *duration)?;
    ended.summary(recording.quiet)?;
    ended.finish()
}

pub fn plan<'a>(
    whom: &Whom,
    probes: &'a ProbeOptions,
    watch: &'a WatchOptions,
    interval: Duration,
) -> Result<Plan<'a>> {
    let roots = whom.target.roots();
    ensure!(
        watch.alerts.watchdog_signal.is_none() || !roots.is_empty(),
        "--watchdog-signal would reach any process on the node. Name the job with --pid"
    );
    let commands = roots.iter().map(|root| crate::host::process::command(root.pid())).collect();
    Ok(Plan {
        target: whom.target.clone(),
        commands,
        default_level: whom.default_level(),
        probes,
        watch,
        interval,
    })
}

/// Ends a session when the processes that were named have exited.
pub struct UntilExit {
    roots: Vec<ProcessId>,
    greeting: Option<String>,
}

impl UntilExit {
    pub fn new(whom: &Whom, greeting: Option<String>) -> Self {
        Self { roots: whom.target.roots().to_vec(), greeting }
    }
}

impl Referee for UntilExit {
    fn begin(&mut self) {
        self.greeting.iter().for_each(|greeting| log::info!("{greeting}"));
    }

    fn is_over(&mut self, book: &mut Book) -> bool {
        let has_exited =
            |&root| book.ledger.process(root).is_some_and(|process| process.exited.is_some());
        !self.roots.is_empty() && self.roots.iter().all(has_exited)
    }
}
