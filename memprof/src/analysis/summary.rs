//! What `analyze` says of one or more recordings.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

use super::breakdown::add_up;
use super::calls::summarize_calls;
use super::training::summarize_training;
use super::{
    AlertSummary, CallSummary, DeviceName, DeviceSummary, Finding, FunctionSummary, GpuBreakdown,
    JobSummary, Optimization, RangeSummary, SiteSummary, TrainingSummary, caveats, findings,
    holders, jobs, rows, seconds, summarize_devices,
};
use crate::ledger::{Ledger, Process, TimeSeries};
use crate::model::{Frame, Identity, Level, Library, LossReason, Thresholds};

const SCHEMA_VERSION: u32 = 1;
const BRIEF_SITES: usize = 8;

/// The parts that are left out unless asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Detail {
    pub blocks: bool,
    pub timeline_points: Option<usize>,
    /// Of a process's sites only the largest are kept, without stacks, and none of its functions or steps.
    pub is_brief: bool,
    /// In place of the recording's own.
    pub thresholds: Option<Thresholds>,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub schema_version: u32,
    pub lost_events: u64,
    pub recordings: Vec<RecordingSummary>,
    pub processes: Vec<ProcessSummary>,
    /// Those whose processes have ranks.
    pub jobs: Vec<JobSummary>,
    /// Worst first.
    pub findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub optimization: Option<Optimization>,
}

#[derive(Debug, Serialize)]
pub struct RecordingSummary {
    /// Null in a dump.
    pub path: Option<String>,
    pub hostname: Option<String>,
    pub level: Option<Level>,
    pub imported_from: Option<String>,
    #[serde(skip)]
    pub started: u64,
    /// Null if nothing kept the node's clock in step.
    pub clock_error_seconds: Option<f64>,
    pub started_at: Option<String>,
    pub duration_seconds: f64,
    pub events: u64,
    /// False if memprof was killed, or is still writing.
    pub closed: bool,
    pub lost_events: BTreeMap<LossReason, u64>,
    pub devices: Vec<NodeDevice>,
    pub alerts: Vec<AlertSummary>,
    pub notes: Vec<String>,
    /// What cannot be concluded from it.
    pub caveats: Vec<&'static str>,
    /// It is long enough to show growth.
    pub has_history: bool,
    /// Of the fullest GPU, idle caches aside.
    pub peak_share_in_use: Option<f64>,
}

/// A device as a whole, whoever uses it.
#[derive(Debug, Serialize)]
pub struct NodeDevice {
    pub device: DeviceName,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub total_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub peak_used_bytes: Option<u64>,
    /// When the traced processes were last on it.
    pub ledger: Option<GpuBreakdown>,
}

#[derive(Debug, Serialize)]
pub struct ProcessSummary {
    pub pid: u32,
    pub command: String,
    pub parent_pid: Option<u32>,
    #[serde(flatten)]
    pub identity: Identity,
    /// An index into `recordings`.
    pub recording: usize,
    pub first_seen_seconds: f64,
    /// Null if it was still at work when the recording ended.
    pub end_seconds: Option<f64>,
    pub devices: Vec<DeviceSummary>,
    pub calls: Vec<CallSummary>,
    pub libraries: Vec<LibrarySummary>,
    pub notes: Vec<String>,
    /// How many allocations had a stack that lacks its outer frames, or had none.
    pub cut_stacks: u64,
    pub missing_stacks: u64,
    pub sites: Vec<SiteSummary>,
    pub functions: Vec<FunctionSummary>,
    pub ranges: Vec<RangeSummary>,
    pub training: Vec<TrainingSummary>,
    /// In a dump, those that are in Python code.
    pub threads: Vec<ThreadSummary>,
}

#[derive(Debug, Serialize)]
pub struct ThreadSummary {
    pub thread_id: Option<u32>,
    pub name: Option<String>,
    pub stack: Vec<Frame>,
    pub is_cut: bool,
}

#[derive(Debug, Serialize)]
pub struct LibrarySummary {
    pub kind: Library,
    pub path: String,
    pub attached_late: bool,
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
    pub fn of(path: Option<&Path>, ledger: &Ledger, detail: Detail) -> Self {
        let mut summary = Self::default();
        summary.add(path, ledger, detail);
        summary.conclude();
        summary
    }

    /// Adds what only all the recordings together show.
    pub fn conclude(&mut self) {
        self.findings.extend(findings::imbalances(self));
        findings::sort(&mut self.findings);
        self.jobs = jobs::summarize(self);
    }

    /// Each process on each GPU or, if none was on one, on the host.
    pub fn main_devices(&self) -> impl Iterator<Item = (&ProcessSummary, &DeviceSummary)> {
        let all = || {
            self.processes
                .iter()
                .flat_map(|process| process.devices.iter().map(move |it| (process, it)))
        };
        let is_host = all().all(|(_, device)| device.device == DeviceName::Cpu);
        let has_tensors = all().any(|(_, device)| device.peak_allocated_bytes > Some(0));
        let counts = move |device: &DeviceSummary| {
            !is_host || !has_tensors || device.peak_allocated_bytes > Some(0)
        };
        all().filter(move |(_, device)| {
            (device.device == DeviceName::Cpu) == is_host && counts(device)
        })
    }

    pub fn add(&mut self, path: Option<&Path>, ledger: &Ledger, detail: Detail) {
        let recording = self.recordings.len();
        self.lost_events = self.lost_events.saturating_add(ledger.lost_events());
        self.recordings.push(summarize_recording(path, ledger));
        let findings = findings::find(ledger, detail.thresholds.unwrap_or(ledger.thresholds));
        self.findings.extend(findings.into_iter().map(|finding| Finding { recording, ..finding }));
        self.processes.extend(
            ledger
                .processes()
                .iter()
                .map(|process| summarize_process(ledger, process, recording, detail)),
        );
    }
}

fn summarize_recording(path: Option<&Path>, ledger: &Ledger) -> RecordingSummary {
    let session = ledger.session.as_ref();
    let rows: Vec<_> = ledger.processes().iter().flat_map(|it| rows::rows(ledger, it)).collect();
    let device = |device, uuid, name, total_bytes, used: Option<&TimeSeries>| NodeDevice {
        device,
        uuid,
        name,
        total_bytes,
        used_bytes: used.and_then(TimeSeries::current),
        // The node's samples can miss what one pool is known to have held.
        peak_used_bytes: used.and_then(TimeSeries::peak).map(|sampled| {
            let own = rows.iter().filter(|row| row.name == device && device != DeviceName::Cpu);
            own.filter_map(|row| row.account.pool.reserved.traced_peak()).fold(sampled, u64::max)
        }),
        ledger: match device {
            DeviceName::Gpu(gpu) => {
                ledger.cards.at_the_end(gpu).and_then(|(time, card)| add_up(ledger, time, card))
            }
            _ => None,
        },
    };
    let gpus = (0..=u16::MAX).zip(ledger.gpus()).map(|(index, gpu)| {
        device(
            DeviceName::Gpu(index),
            gpu.uuid.clone(),
            gpu.name.clone(),
            gpu.total_bytes,
            ledger.node.gpus.get(&index),
        )
    });
    let host = device(
        DeviceName::Cpu,
        None,
        None,
        session.and_then(|session| session.host_total_bytes),
        Some(&ledger.node.resident),
    );
    RecordingSummary {
        path: path.map(|path| path.display().to_string()),
        hostname: session.and_then(|session| session.hostname.clone()),
        level: session.map(|session| session.level),
        imported_from: session.and_then(|it| it.imported_from.clone()),
        started: session.map_or(0, |it| it.started),
        clock_error_seconds: session.and_then(|it| it.clock_error).map(seconds),
        started_at: session.map(|session| {
            humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(session.started))
                .to_string()
        }),
        duration_seconds: seconds(ledger.duration),
        events: ledger.events,
        closed: ledger.closed,
        lost_events: ledger.losses.clone(),
        devices: gpus.chain([host]).collect(),
        alerts: ledger
            .alerts
            .iter()
            .map(|(time, alert)| AlertSummary::of(ledger, *time, alert))
            .collect(),
        notes: ledger.notes.clone(),
        caveats: caveats::list(ledger, &rows),
        has_history: caveats::has_history(&rows),
        peak_share_in_use: findings::peak_in_use(&rows),
    }
}

fn summarize_process(
    ledger: &Ledger,
    process: &Process,
    recording: usize,
    detail: Detail,
) -> ProcessSummary {
    let libraries = process.libraries.iter().map(|probed| LibrarySummary {
        kind: probed.library,
        path: probed.path.clone(),
        attached_late: probed.late,
    });
    let tables = rows::tables(ledger, process);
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
        cut_stacks: tables.iter().map(|table| table.attribution.cut_stacks).sum(),
        missing_stacks: tables.iter().map(|table| table.attribution.missing_stacks).sum(),
        sites: holders::sites(&ledger.stacks, &tables),
        functions: holders::functions(&ledger.stacks, &tables),
        ranges: holders::ranges(&ledger.stacks, &process.training, &tables)
            .into_iter()
            .chain(holders::regions(ledger, process))
            .collect(),
        threads: (process.threads.iter())
            .map(|thread| ThreadSummary {
                thread_id: thread.id,
                name: thread.name.clone(),
                stack: holders::frames(&ledger.stacks, thread.stack),
                is_cut: ledger.stacks.stack(thread.stack).stack.is_cut,
            })
            .collect(),
        training: tables
            .iter()
            .filter_map(|table| summarize_training(&process.training, table))
            .collect(),
    };
    if detail.is_brief {
        summary.abridge();
    }
    summary
}

impl ProcessSummary {
    pub(super) fn abridge(&mut self) {
        self.sites.sort_by_key(|site| std::cmp::Reverse(site.bytes_at_peak.max(site.live_bytes)));
        self.sites.truncate(BRIEF_SITES);
        self.sites.shrink_to_fit();
        self.sites.iter_mut().for_each(|site| site.stack = Vec::new());
        (self.functions, self.ranges, self.training, self.calls, self.libraries) =
            Default::default();
        self.devices
            .iter_mut()
            .for_each(|device| (device.timeline, device.last_refused_stack) = (None, None));
    }
}
