//! One process's part of a summary.

use serde::Serialize;

use super::attribution::{self, FunctionSummary, RangeSummary, SiteSummary};
use super::calls::{CallSummary, summarize_calls};
use super::detail::Detail;
use super::device_view::{device_views, used_block_sets};
use super::devices::{DeviceSummary, summarize_devices};
use super::training::{TrainingSummary, summarize_training};
use super::units::seconds;
use crate::ledger::{Ledger, Process};
use crate::model::{Frame, Identity, Library};

const MAX_BRIEF_SITES: usize = 8;

#[derive(Debug, Serialize)]
pub struct ProcessSummary {
    pub pid: u32,
    pub command: String,
    pub parent_pid: Option<u32>,
    #[serde(flatten)]
    pub identity: Identity,
    /// An index into the summary's `recordings`.
    pub recording: usize,
    pub first_seen_seconds: f64,
    /// Null if the process was still running when the recording ended.
    pub end_seconds: Option<f64>,
    pub devices: Vec<DeviceSummary>,
    pub calls: Vec<CallSummary>,
    pub libraries: Vec<LibrarySummary>,
    pub notes: Vec<String>,
    /// The number of allocations whose stack trace was truncated.
    pub cut_stacks: u64,
    /// The number of allocations with no stack trace.
    pub missing_stacks: u64,
    pub sites: Vec<SiteSummary>,
    pub functions: Vec<FunctionSummary>,
    pub ranges: Vec<RangeSummary>,
    pub training: Vec<TrainingSummary>,
    /// In a dump, the threads that are in Python code.
    pub threads: Vec<ThreadSummary>,
}

#[derive(Debug, Serialize)]
pub struct ThreadSummary {
    pub thread_id: Option<u32>,
    pub name: Option<String>,
    pub stack: Vec<Frame>,
    /// The stack trace is truncated.
    pub is_cut: bool,
}

#[derive(Debug, Serialize)]
pub struct LibrarySummary {
    pub kind: Library,
    pub path: String,
    pub attached_late: bool,
}

pub(super) fn summarize_process(
    ledger: &Ledger,
    process: &Process,
    recording: usize,
    detail: Detail,
) -> ProcessSummary {
    let (stacks, sets) = (&ledger.stacks, used_block_sets(ledger, process));
    let libraries = process.libraries.iter().map(|probed| LibrarySummary {
        kind: probed.library,
        path: probed.path.clone(),
        attached_late: probed.late,
    });
    let threads = process.threads.iter().map(|thread| ThreadSummary {
        thread_id: thread.id,
        name: thread.name.clone(),
        stack: attribution::frames(stacks, thread.stack),
        is_cut: stacks.stack(thread.stack).stack.is_cut,
    });
    let mut ranges = attribution::ranges(stacks, &process.training, &sets);
    ranges.extend(attribution::regions(ledger, process));
    let training = sets.iter().filter_map(|set| summarize_training(process, set));
    let mut summary = ProcessSummary {
        pid: process.id.pid(),
        command: process.command.join(" "),
        parent_pid: process.parent,
        identity: process.identity.clone(),
        recording,
        first_seen_seconds: seconds(process.first_seen),
        end_seconds: process.end().map(seconds),
        devices: summarize_devices(ledger, process, detail),
        calls: summarize_calls(ledger, process),
        libraries: libraries.collect(),
        notes: process.notes.clone(),
        cut_stacks: sets.iter().map(|set| set.attribution.cut_stacks).sum(),
        missing_stacks: sets.iter().map(|set| set.attribution.missing_stacks).sum(),
        sites: attribution::sites(stacks, &sets),
        functions: attribution::functions(stacks, &sets),
        ranges,
        threads: threads.collect(),
        training: training.collect(),
    };
    let devices = device_views(ledger, process).zip(&summary.devices);
    summary.notes.extend(devices.filter_map(|(view, it)| view.sleep_note(it.breakdown.as_ref())));
    if detail.is_brief {
        summary.make_brief();
    }
    summary
}

impl ProcessSummary {
    /// Drops what [`Detail::is_brief`] leaves out.
    pub(super) fn make_brief(&mut self) {
        self.sites.sort_by_key(|site| std::cmp::Reverse(site.bytes_at_peak.max(site.live_bytes)));
        self.sites.truncate(MAX_BRIEF_SITES);
        self.sites.shrink_to_fit();
        self.sites.iter_mut().for_each(|site| site.stack = Vec::new());
        (self.functions, self.ranges, self.training, self.calls, self.libraries) =
            Default::default();
        for device in &mut self.devices {
            (device.timeline, device.last_refused_stack) = (None, None);
        }
    }
}
