//! Traces a process whose floor rises at level `tensor` for a moment, to name the line.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use clap::Args;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::rolling::PREFIXES;
use crate::analysis::{Detail, Finding, Kind};
use crate::cli::{bundle, input, options, output};
use crate::ledger::Ledger;
use crate::model::ProcessId;
use crate::recording;

/// After a burst, no process has one for this many times as long.
const NODE_REST: u32 = 3;

#[derive(Args, Clone)]
#[command(next_help_heading = "Investigation")]
pub struct InvestigationOptions {
    /// Trace a process whose floor rises for a moment, and record the line. This slows it, and so its whole job, meanwhile
    #[arg(long)]
    investigate: bool,
    /// How long such a burst lasts
    #[arg(long, value_name = "S", default_value = "10", value_parser = options::duration)]
    investigate_duration: Duration,
    /// The least time between two bursts on one process
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = options::duration)]
    investigate_rest: Duration,
}

pub struct Investigator {
    folder: PathBuf,
    options: InvestigationOptions,
    sudo: bool,
    burst: Option<(ProcessId, Child, PathBuf)>,
    rested: Instant,
    /// When each had its last burst, and what that found.
    results: BTreeMap<ProcessId, (Instant, Vec<Finding>)>,
}

impl Investigator {
    pub fn new(folder: &Path, options: &InvestigationOptions, sudo: bool) -> Self {
        Self {
            folder: folder.into(),
            options: options.clone(),
            sudo,
            burst: None,
            rested: Instant::now(),
            results: BTreeMap::new(),
        }
    }

    /// Starts a burst if one is due, and adds to `findings` what earlier ones found.
    pub fn advance(&mut self, ledger: &Ledger, findings: &mut Vec<Finding>) {
        self.collect();
        self.results.retain(|&id, _| ledger.process(id).is_some_and(|it| it.exited.is_none()));
        let growing =
            findings.iter().filter(|it| it.kind == Kind::HighMemoryGrowth && it.is_risk());
        let growing: Vec<_> =
            growing.filter_map(|finding| Some(ledger.process_with_pid(finding.pid)?.id)).collect();
        let is_due = |id: &&ProcessId| {
            self.results
                .get(id)
                .is_none_or(|(last, _)| last.elapsed() >= self.options.investigate_rest)
        };
        if self.options.investigate
            && self.burst.is_none()
            && Instant::now() >= self.rested
            && let Some(&id) = growing.iter().find(is_due)
        {
            self.results.insert(id, (Instant::now(), Vec::new()));
            self.rested = Instant::now() + self.options.investigate_duration * (1 + NODE_REST);
            match self.start(id) {
                Ok(burst) => self.burst = Some(burst),
                Err(error) => log::warn!("cannot investigate process {}: {error}", id.pid()),
            }
        }
        findings.extend(self.results.values().flat_map(|(_, found)| found).cloned());
    }

    pub fn stop(&mut self) {
        if let Some((_, mut child, _)) = self.burst.take() {
            let _ = signal::kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
            let _ = child.wait();
        }
    }

    /// In a process of its own, so that whatever it meets, the agent goes on.
    fn start(&self, id: ProcessId) -> Result<(ProcessId, Child, PathBuf)> {
        let name = format!(
            "{}{}-{}.{}",
            PREFIXES[1],
            bundle::compact_time(SystemTime::now()),
            id.pid(),
            recording::EXTENSION
        );
        let path = self.folder.join(name);
        let report = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path.with_extension("txt"))?;
        output::give_to_sudo_user(&report);
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["track", "--level", "tensor", "--no-children", "--pid", &id.pid().to_string()])
            .args(self.sudo.then_some("--sudo"));
        command
            .arg("--duration")
            .arg(self.options.investigate_duration.as_secs_f64().to_string())
            .arg("--output")
            .arg(&path);
        log::info!("Process {} is growing, so it is traced for a moment.", id.pid());
        Ok((id, command.stdin(Stdio::null()).stdout(report).stderr(Stdio::null()).spawn()?, path))
    }

    fn collect(&mut self) {
        let Some((id, _, path)) =
            self.burst.take_if(|(_, child, _)| !matches!(child.try_wait(), Ok(None)))
        else {
            return;
        };
        match input::summary(std::slice::from_ref(&path), Detail::default()) {
            Ok(mut summary) => {
                summary
                    .findings
                    .retain(|it| matches!(it.kind, Kind::LeakSuspected | Kind::DelayedRelease));
                let site = summary.findings.first().and_then(|finding| finding.site.as_ref());
                let verdict = site.map_or("showed no leaking line".into(), |site| {
                    format!("leaks at {}", site.place())
                });
                log::info!(
                    "Process {} {verdict}: see {}",
                    id.pid(),
                    path.with_extension("txt").display()
                );
                self.results.insert(id, (Instant::now(), summary.findings));
            }
            Err(error) => log::warn!("the burst on process {} failed: {error:#}", id.pid()),
        }
    }
}
