//! A summary, with what has been added to it since its release.
//!
//! [`Summary`] and its parts have only public fields, so one more would break a program that builds
//! or destructures them. Newer fields live here, and join the others in the JSON.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::Path;

use anyhow::Result;

use super::detail::Detail;
use super::device_name::DeviceName;
use super::device_view::{device_views, used_block_sets};
use super::findings;
use super::heaps::{Heaps, ProcessKey, key};
use super::optimize::optimize_with;
use super::private_pools::PrivatePools;
use super::process_summary::ProcessSummary;
use super::summary::Summary;
use super::training::{PhaseRow, phases_with_evaluation};
use super::whatif::{self, JobAdvice, Play};
use crate::ledger::Ledger;
use crate::model::{ExitStatus, Keys};

/// The result of `memprof analyze`. It dereferences to its [`Summary`].
#[derive(Debug, Default)]
pub struct Report {
    summary: Summary,
    exits: BTreeMap<ProcessKey, ExitStatus>,
    /// The phases of each device that a process has evaluated on.
    phases: BTreeMap<(ProcessKey, DeviceName), Vec<PhaseRow>>,
    private_pools: BTreeMap<(ProcessKey, DeviceName), PrivatePools>,
    /// The advice for each job that was replayed, with its recording's index.
    advice: Vec<(usize, JobAdvice)>,
    pub heaps: Heaps,
    /// Whether the text and the JSON list the largest tensors.
    pub lists_tensors: bool,
    /// The moment that the recordings were cut off after, if they go on.
    pub at_seconds: Option<f64>,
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
        for (summary, process) in added.clone().filter(|(it, _)| !it.training.is_empty()) {
            self.phases.extend(used_block_sets(ledger, process).iter().filter_map(|set| {
                Some(((key(summary), set.device), phases_with_evaluation(process, set)?))
            }));
        }
        for (summary, process) in added {
            let pools = device_views(ledger, process).filter(|it| it.account.pool.is_known());
            self.private_pools
                .extend(pools.map(|it| ((key(summary), it.name), it.private_pools())));
        }
        self.exits.extend(exits(&self.summary.processes[first..], ledger));
    }

    /// Adds the exits of a summary that is kept elsewhere. `processes` are those of `ledger`.
    pub(super) fn add_exits(&mut self, processes: &[ProcessSummary], ledger: &Ledger) {
        self.exits.extend(exits(processes, ledger));
    }

    /// Replays the recording that was added last, to find its avoidable peaks and to give each fatal
    /// OOM a fix that gets past it.
    /// With `recommends`, it also replays what [`Self::optimize`] needs.
    pub fn replay(&mut self, ledger: &Ledger, play: &Play, recommends: bool) -> Result<()> {
        let recording = self.recordings.len().saturating_sub(1);
        let all = &mut self.summary.findings;
        let advice = whatif::advise_recording(recording, ledger, play, all, recommends);
        findings::sort(all);
        self.advice.extend(advice?.into_iter().map(|it| (recording, it)));
        Ok(())
    }

    /// Adds the scores and the recommendations.
    pub fn optimize(&mut self) {
        self.summary.optimization = Some(optimize_with(&self.summary, &self.advice));
    }

    /// How a process ended, if it did and that is known.
    pub fn exit_status(&self, process: &ProcessSummary) -> Option<ExitStatus> {
        self.exits.get(&key(process)).copied()
    }

    /// The phases that replace the summary's, if the process has evaluated on `device`.
    pub(crate) fn phases(
        &self,
        process: &ProcessSummary,
        device: DeviceName,
    ) -> Option<&[PhaseRow]> {
        self.phases.get(&(key(process), device)).map(Vec::as_slice)
    }

    pub(crate) fn private_pools(
        &self,
        process: &ProcessSummary,
        device: DeviceName,
    ) -> Option<&PrivatePools> {
        self.private_pools.get(&(key(process), device))
    }

    pub fn into_summary(self) -> Summary {
        self.summary
    }
}

fn exits(
    processes: &[ProcessSummary],
    ledger: &Ledger,
) -> impl Iterator<Item = (ProcessKey, ExitStatus)> {
    let both = processes.iter().zip(ledger.processes());
    both.filter_map(|(summary, process)| Some((key(summary), process.exit_status()?)))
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
