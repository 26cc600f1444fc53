//! A summary, with what has been added to it since its release.
//!
//! [`Summary`] and its parts have only public fields, so one more would break a program that builds
//! or destructures them. Newer fields live here, and join the others in the JSON.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::Path;

use super::detail::Detail;
use super::heaps::{Heaps, ProcessKey, key};
use super::process_summary::ProcessSummary;
use super::summary::Summary;
use crate::ledger::Ledger;
use crate::model::{ExitStatus, Keys};

/// The result of `memprof analyze`. It dereferences to its [`Summary`].
#[derive(Debug, Default)]
pub struct Report {
    summary: Summary,
    exits: BTreeMap<ProcessKey, ExitStatus>,
    pub heaps: Heaps,
    /// Whether the text and the JSON list the largest tensors.
    pub lists_tensors: bool,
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
        self.heaps.add(self.summary.recordings.len(), ledger, Keys::Shown, detail.is_brief);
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
