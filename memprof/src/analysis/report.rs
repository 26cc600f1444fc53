//! A summary, with what has been added to it since its release.
//!
//! [`Summary`] and its parts have only public fields, so one more would break a program that builds
//! or destructures them. Newer fields live here, and join the others in the JSON.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::Path;

use serde::{Serialize, Serializer};

use super::detail::Detail;
use super::findings::Finding;
use super::jobs::JobSummary;
use super::optimization::Optimization;
use super::process_summary::ProcessSummary;
use super::recording_summary::RecordingSummary;
use super::summary::Summary;
use crate::ledger::Ledger;
use crate::model::ExitStatus;

/// The result of `memprof analyze`. It dereferences to its [`Summary`].
#[derive(Debug, Default)]
pub struct Report {
    summary: Summary,
    exits: BTreeMap<ProcessKey, ExitStatus>,
}

/// A process's recording, its PID and when it was first seen. Callers may filter the processes.
type ProcessKey = (usize, u32, u64);

fn key(process: &ProcessSummary) -> ProcessKey {
    (process.recording, process.pid, process.first_seen_seconds.to_bits())
}

impl Report {
    /// Reports on one recording. For several, call [`Self::add`] with each, then [`Summary::finish`].
    pub fn of(path: Option<&Path>, ledger: &Ledger, detail: Detail) -> Self {
        let mut report = Self::default();
        report.add(path, ledger, detail);
        report.finish();
        report
    }

    pub fn add(&mut self, path: Option<&Path>, ledger: &Ledger, detail: Detail) {
        let first = self.summary.processes.len();
        self.summary.add(path, ledger, detail);
        let added = self.summary.processes[first..].iter().zip(ledger.processes());
        self.exits
            .extend(added.filter_map(|(it, process)| Some((key(it), process.exit_status()?))));
    }

    /// How a process ended, if it did and that is known.
    pub fn exit_status(&self, process: &ProcessSummary) -> Option<ExitStatus> {
        self.exits.get(&key(process)).copied()
    }

    pub fn into_summary(self) -> Summary {
        self.summary
    }
}

impl Deref for Report {
    type Target = Summary;

    fn deref(&self) -> &Summary {
        &self.summary
    }
}

impl DerefMut for Report {
    fn deref_mut(&mut self) -> &mut Summary {
        &mut self.summary
    }
}

#[derive(Serialize)]
struct ReportJson<'a> {
    schema_version: &'a u32,
    lost_events: &'a u64,
    recordings: &'a [RecordingSummary],
    processes: Vec<ProcessJson<'a>>,
    jobs: &'a [JobSummary],
    findings: &'a [Finding],
    #[serde(skip_serializing_if = "Option::is_none")]
    optimization: &'a Option<Optimization>,
}

#[derive(Serialize)]
struct ProcessJson<'a> {
    #[serde(flatten)]
    summary: &'a ProcessSummary,
    exit_code: Option<u8>,
    exit_signal: Option<u8>,
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Summary {
            schema_version,
            lost_events,
            recordings,
            processes,
            jobs,
            findings,
            optimization,
        } = &self.summary;
        let process = |summary| {
            let (exit_code, exit_signal) = match self.exit_status(summary) {
                Some(ExitStatus::Code(code)) => (Some(code), None),
                Some(ExitStatus::Signal(signal)) => (None, Some(signal)),
                None => (None, None),
            };
            ProcessJson { summary, exit_code, exit_signal }
        };
        let processes = processes.iter().map(process).collect();
        ReportJson {
            schema_version,
            lost_events,
            recordings,
            processes,
            jobs,
            findings,
            optimization,
        }
        .serialize(serializer)
    }
}
