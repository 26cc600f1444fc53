//! `memprof track` and `memprof monitor`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use nix::sys::signal::Signal;

use super::options::{self, ProbeOptions, RecordingOptions};
use super::output;
use super::session::{Referee, Session};
use super::signals::Received;
use crate::capture::Target;
use crate::host::process;
use crate::ledger::Ledger;
use crate::model::ProcessId;

#[derive(Args)]
pub struct Arguments {
    /// A process to trace, with its descendants; may be repeated [default: the whole node]
    #[arg(short, long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Leave out the descendants
    #[arg(long, requires = "pid")]
    no_children: bool,
    /// Stop after this time, in seconds or with a unit [default: at Ctrl-C, or when the PIDs have exited]
    #[arg(short, long, value_name = "S", value_parser = options::duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    recording: RecordingOptions,
}

pub fn run(arguments: Arguments, probes: &ProbeOptions) -> Result<()> {
    let roots = process::find_all(&arguments.pid)?;
    output::check_recording(&arguments.recording)?;

    let pids: Vec<_> = roots.iter().map(|root| root.pid().to_string()).collect();
    let target = Target::Processes { roots: roots.clone(), children: !arguments.no_children };
    let (target, subject, whom) = match pids.as_slice() {
        [] => (Target::Node, "node".to_owned(), "the whole node".to_owned()),
        [pid] => (target, pid.clone(), format!("process {pid}")),
        _ => (target, pids.join("-"), format!("processes {}", pids.join(", "))),
    };
    let commands = roots.iter().map(|root| process::command(root.pid())).collect();
    let session = Session::attach(target, commands, &subject, probes, &arguments.recording)?;
    let greeting = format!(
        "Tracking {whom} at level {}, into {}. Ctrl-C stops.",
        session.level,
        session.path.display()
    );
    session.record(&mut Watch { roots, greeting }, arguments.duration)
}

struct Watch {
    roots: Vec<ProcessId>,
    greeting: String,
}

impl Referee for Watch {
    fn begin(&self) {
        log::info!("{}", self.greeting);
    }

    fn is_over_after_signal(&mut self, received: &Received) -> bool {
        matches!(
            received.signal,
            Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP | Signal::SIGQUIT
        )
    }

    fn is_over_after_events(&self, ledger: &Ledger) -> bool {
        let has_exited =
            |&root| ledger.process(root).is_some_and(|process| process.exited.is_some());
        !self.roots.is_empty() && self.roots.iter().all(has_exited)
    }
}
