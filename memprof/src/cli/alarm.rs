//! Acts on alerts: logs them, runs the user's command, and signals the job if asked to.

use std::collections::BTreeMap;
use std::io::Write as _;
use std::os::unix::process::CommandExt as _;
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use clap::Args;
use nix::sys::signal::{self, SigSet, Signal};
use nix::unistd::Pid;
use serde_json::json;

use super::options::ThresholdOptions;
use crate::analysis::{AlertSummary, Alerts};
use crate::host::{SudoUser, process};
use crate::ledger::Ledger;
use crate::model::words::{counted, size};
use crate::model::{Alert, AlertKind, Event, Fact, ProcessId};

const SHORTEST_WINDOW: Duration = Duration::from_secs(1);
const MOST_COMMANDS: usize = 8;
/// At the end, memprof waits this long for commands that are still running.
const LAST_WAIT: Duration = Duration::from_secs(2);

#[derive(Args, Clone)]
#[command(next_help_heading = "Alerts")]
pub struct AlertOptions {
    #[command(flatten)]
    pub thresholds: ThresholdOptions,
    /// Run this through the shell at each alert, with the alert as JSON on its standard input
    #[arg(long, value_name = "COMMAND")]
    on_alert: Option<String>,
    /// At each alert, say what could be reclaimed
    #[arg(long)]
    pub watchdog: bool,
    /// And send this signal to the process that holds the most, such as USR1
    #[arg(long, value_name = "SIGNAL", requires = "watchdog", value_parser = parse_signal)]
    pub watchdog_signal: Option<Signal>,
}

fn parse_signal(text: &str) -> Result<Signal, &'static str> {
    let by_name = || format!("SIG{}", text.to_uppercase().trim_start_matches("SIG")).parse().ok();
    let by_number = text.parse::<i32>().ok().and_then(|number| Signal::try_from(number).ok());
    by_number.or_else(by_name).ok_or("give a signal's name or number, such as USR1, SIGTERM or 10")
}

pub struct Alarm {
    options: AlertOptions,
    alerts: Alerts,
    commands: Vec<Child>,
    /// Those under way, by PID.
    cleanups: BTreeMap<u32, JoinHandle<Option<Alert>>>,
}

impl Alarm {
    pub fn new(options: &AlertOptions, interval: Duration) -> Self {
        let window = SHORTEST_WINDOW.max(2 * interval).as_nanos() as u64;
        Self {
            options: options.clone(),
            alerts: Alerts::new(options.watchdog, window),
            commands: Vec::new(),
            cleanups: BTreeMap::new(),
        }
    }

    /// Returns the alerts, to be recorded.
    pub fn check(&mut self, ledger: &Ledger) -> Vec<Event> {
        self.commands.retain_mut(is_running);
        let mut alerts = self.alerts.check(ledger);
        alerts.extend(
            self.cleanups
                .extract_if(.., |_, it| it.is_finished())
                .filter_map(|(_, it)| it.join().ok()?),
        );
        for alert in &alerts {
            let summary = AlertSummary::of(ledger, ledger.duration, alert);
            log::info!("Alert: {}.", summary.message);
            self.run_command(ledger, &summary);
            if self.options.watchdog
                && !matches!(alert.kind, AlertKind::Cleared | AlertKind::Cleanup)
            {
                self.ask_for_cleanup(ledger, alert);
                self.bark(ledger, &summary);
            }
        }
        alerts
            .into_iter()
            .map(|alert| Event::fact(ledger.duration, ProcessId::NODE, Fact::Alert(alert)))
            .collect()
    }

    pub fn finish(&mut self) {
        let start = Instant::now();
        while !self.commands.is_empty() && start.elapsed() < LAST_WAIT {
            thread::sleep(Duration::from_millis(10));
            self.commands.retain_mut(is_running);
        }
    }

    fn ask_for_cleanup(&mut self, ledger: &Ledger, alert: &Alert) {
        let Some(job) = alert.pid.and_then(|pid| ledger.process_with_pid(pid)) else { return };
        let (pid, own_pid, alert) = (job.id.pid(), job.identity.container_pid, alert.clone());
        let ask = move || {
            let done = super::cleanup::ask(pid, own_pid.unwrap_or(pid))?;
            log::info!(
                "Watchdog: process {pid} has done {}.",
                counted(done.cleanups, "clean-up", "clean-ups")
            );
            Some(Alert { kind: AlertKind::Cleanup, bytes: done.freed_bytes, limit: None, ..alert })
        };
        self.cleanups.entry(pid).or_insert_with(|| thread::spawn(ask));
    }

    fn bark(&self, ledger: &Ledger, alert: &AlertSummary) {
        match alert.reclaimable_bytes {
            Some(idle @ 1..) => log::info!(
                "Watchdog: up to {} of idle cache on {} could be reclaimed, with torch.cuda.empty_cache().",
                size(idle),
                alert.device
            ),
            _ => log::info!(
                "Watchdog: nothing on {} can be reclaimed without freeing what is in use.",
                alert.device
            ),
        }
        let is_shortage =
            matches!(alert.kind, AlertKind::Warning | AlertKind::Critical | AlertKind::Threshold);
        let job = alert
            .pid
            .and_then(|pid| ledger.process_with_pid(pid))
            .filter(|job| is_shortage && process::is_running(job.id));
        if let Some((signal, job)) = self.options.watchdog_signal.zip(job) {
            match signal::kill(Pid::from_raw(job.id.pid() as i32), signal) {
                Ok(()) => log::info!("Watchdog: sent {signal} to process {}.", job.id.pid()),
                Err(error) => {
                    log::warn!("cannot send {signal} to process {}: {error}", job.id.pid())
                }
            }
        }
    }

    fn run_command(&mut self, ledger: &Ledger, alert: &AlertSummary) {
        let Some(text) = &self.options.on_alert else { return };
        if self.commands.len() == MOST_COMMANDS {
            return log::warn!(
                "--on-alert is skipped, as {MOST_COMMANDS} of its commands are still running"
            );
        }
        let (mut command, user) = (Command::new("/bin/sh"), SudoUser::current());
        // Standard output is for results.
        command.args(["-c", text]).stdin(Stdio::piped()).stdout(std::io::stderr());
        // SAFETY: these are plain system calls, which allocate nothing.
        unsafe {
            command.pre_exec(move || {
                SigSet::empty().thread_set_mask()?;
                Ok(user.as_ref().map_or(Ok(()), SudoUser::assume)?)
            })
        };
        let mut input = json!(alert);
        input["hostname"] = json!(ledger.session.as_ref().map(|session| &session.hostname));
        match command.spawn() {
            Ok(mut child) => {
                // It fits a pipe, and the command is free not to read it.
                child.stdin.take().map(|mut stdin| writeln!(stdin, "{input}"));
                self.commands.push(child);
            }
            Err(error) => log::warn!("cannot run the --on-alert command: {error}"),
        }
    }
}

fn is_running(command: &mut Child) -> bool {
    let status = command.try_wait();
    if let Ok(Some(status)) = &status
        && !status.success()
    {
        log::warn!("the --on-alert command failed ({status})");
    }
    matches!(status, Ok(None))
}
