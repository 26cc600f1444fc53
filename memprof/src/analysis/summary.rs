//! The result of `analyze` for one or more recordings.

use std::path::Path;

use serde::Serialize;

use super::detail::Detail;
use super::device_name::DeviceName;
use super::device_view::device_views;
use super::devices::DeviceSummary;
use super::findings::{self, Finding};
use super::jobs::{JobSummary, summarize_jobs};
use super::optimization::Optimization;
use super::process_summary::{ProcessSummary, summarize_process};
use super::recording_summary::{RecordingSummary, summarize_recording};
use crate::ledger::Ledger;

pub(super) const SCHEMA_VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub struct Summary {
    pub schema_version: u32,
    pub lost_events: u64,
    pub recordings: Vec<RecordingSummary>,
    pub processes: Vec<ProcessSummary>,
    /// The jobs that have more than one rank.
    pub jobs: Vec<JobSummary>,
    /// The findings, most severe first.
    pub findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub optimization: Option<Optimization>,
}

impl Default for Summary {
    fn default() -> Self {
        Self {
            schema_version: SCHEMA_VERSION,
            lost_events: 0,
            recordings: Vec::new(),
            processes: Vec::new(),
            jobs: Vec::new(),
            findings: Vec::new(),
            optimization: None,
        }
    }
}

impl Summary {
    /// Summarizes one recording. For several, call [`Self::add`] with each, then [`Self::finish`].
    pub fn of(path: Option<&Path>, ledger: &Ledger, detail: Detail) -> Self {
        let mut summary = Self::default();
        summary.add(path, ledger, detail);
        summary.finish();
        summary
    }

    pub fn add(&mut self, path: Option<&Path>, ledger: &Ledger, detail: Detail) {
        let (recording, processes) = (self.recordings.len(), ledger.processes().iter());
        let views: Vec<_> = processes.clone().flat_map(|it| device_views(ledger, it)).collect();
        let findings = findings::find(ledger, detail.thresholds.unwrap_or(ledger.thresholds));
        let peak_share_in_use = findings::peak_in_use(&views);

        self.lost_events = self.lost_events.saturating_add(ledger.lost_events());
        self.recordings.push(summarize_recording(path, ledger, &views, peak_share_in_use));
        self.findings.extend(findings.into_iter().map(|finding| Finding { recording, ..finding }));
        self.processes.extend(processes.map(|it| summarize_process(ledger, it, recording, detail)));
    }

    /// Adds what needs all the recordings, which is the jobs and their outliers, and sorts the findings.
    pub fn finish(&mut self) {
        self.findings.extend(findings::imbalances(&self.recordings, &self.processes));
        findings::sort(&mut self.findings);
        self.jobs = summarize_jobs(&self.recordings, &self.processes, &self.findings);
    }

    /// Each process on each GPU. If no GPU was used, each process on the host, leaving out those
    /// without tensors if any has them.
    pub fn main_devices(&self) -> impl Iterator<Item = (&ProcessSummary, &DeviceSummary)> {
        let all = || {
            self.processes
                .iter()
                .flat_map(|process| process.devices.iter().map(move |it| (process, it)))
        };
        let is_host_only = all().all(|(_, device)| device.device == DeviceName::Cpu);
        let has_tensors = all().any(|(_, device)| device.peak_allocated_bytes > Some(0));
        all().filter(move |(_, device)| {
            if is_host_only {
                !has_tensors || device.peak_allocated_bytes > Some(0)
            } else {
                device.device != DeviceName::Cpu
            }
        })
    }
}
