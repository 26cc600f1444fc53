//! Briefly traces a process whose memory baseline grows at level `tensor`, to name the line.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Instant, SystemTime};

use anyhow::Result;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::config::InvestigationConfig;
use super::rolling::INVESTIGATION_PREFIX;
use crate::analysis::{Detail, Finding, Kind};
use crate::files::{input, output};
use crate::ledger::Ledger;
use crate::model::ProcessId;
use crate::recording;

/// After an investigation, the node has no other for this many times its duration.
const NODE_COOLDOWN_FACTOR: u32 = 3;

pub struct Investigator {
    directory: PathBuf,
    config: InvestigationConfig,
    sudo: bool,
    /// The process under investigation, the `memprof track` that traces it, and its recording.
    running: Option<(ProcessId, Child, PathBuf)>,
    next_allowed: Instant,
    /// When each process was last investigated, and what that found.
    results: BTreeMap<ProcessId, (Instant, Vec<Finding>)>,
}

impl Investigator {
    pub fn new(directory: &Path, config: InvestigationConfig, sudo: bool) -> Self {
        Self {
            directory: directory.into(),
            config,
            sudo,
            running: None,
            next_allowed: Instant::now(),
            results: BTreeMap::new(),
        }
    }

    /// Starts an investigation if one is due, and adds to `findings` what earlier ones found.
    pub fn on_tick(&mut self, ledger: &Ledger, findings: &mut Vec<Finding>) {
        self.collect_result();
        self.results.retain(|&id, _| ledger.process(id).is_some_and(|it| it.exited.is_none()));
        let growing =
            findings.iter().filter(|it| it.kind == Kind::HighMemoryGrowth && it.is_risk());
        let growing: Vec<_> =
            growing.filter_map(|finding| Some(ledger.process_with_pid(finding.pid)?.id)).collect();
        let is_due = |id: &&ProcessId| {
            self.results.get(id).is_none_or(|(last, _)| last.elapsed() >= self.config.cooldown)
        };
        if self.running.is_none()
            && Instant::now() >= self.next_allowed
            && let Some(&id) = growing.iter().find(is_due)
        {
            self.results.insert(id, (Instant::now(), Vec::new()));
            self.next_allowed = Instant::now() + self.config.duration * (1 + NODE_COOLDOWN_FACTOR);
            match self.start(id) {
                Ok(running) => self.running = Some(running),
                Err(error) => log::warn!("cannot investigate process {}: {error}", id.pid()),
            }
        }
        findings.extend(self.results.values().flat_map(|(_, found)| found).cloned());
    }

    pub fn stop(&mut self) {
        if let Some((_, mut child, _)) = self.running.take() {
            let _ = signal::kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
            let _ = child.wait();
        }
    }

    /// The trace runs in a child process, so that its failure cannot stop the agent.
    fn start(&self, id: ProcessId) -> Result<(ProcessId, Child, PathBuf)> {
        let name = format!(
            "{}{}-{}.{}",
            INVESTIGATION_PREFIX,
            output::compact_time(SystemTime::now()),
            id.pid(),
            recording::EXTENSION
        );
        let path = self.directory.join(name);
        let report = output::create_private(&path.with_extension("txt"))?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["track", "--level", "tensor", "--no-children", "--pid", &id.pid().to_string()])
            .args(self.sudo.then_some("--sudo"));
        command
            .arg("--duration")
            .arg(self.config.duration.as_secs_f64().to_string())
            .arg("--output")
            .arg(&path);
        log::info!("Process {} is growing, so it is traced briefly.", id.pid());
        Ok((id, command.stdin(Stdio::null()).stdout(report).stderr(Stdio::null()).spawn()?, path))
    }

    fn collect_result(&mut self) {
        let Some((id, _, path)) =
            self.running.take_if(|(_, child, _)| !matches!(child.try_wait(), Ok(None)))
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
                    format!("leaks at {}", site.location())
                });
                log::info!(
                    "Process {} {verdict}: see {}",
                    id.pid(),
                    path.with_extension("txt").display()
                );
                self.results.insert(id, (Instant::now(), summary.into_summary().findings));
            }
            Err(error) => log::warn!("the investigation of process {} failed: {error:#}", id.pid()),
        }
    }
}
