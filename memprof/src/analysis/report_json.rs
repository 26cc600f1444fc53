//! The JSON of a report: the summary's fields, with the newer ones among them.

use serde::{Serialize, Serializer};

use super::attribution::{FunctionSummary, RangeSummary, SiteSummary};
use super::calls::CallSummary;
use super::device_name::DeviceName;
use super::devices::DeviceSummary;
use super::heaps::FindingJson;
use super::holders::{HolderSummary, Holdings, ShapeSummary, TensorSummary, WalkSummary};
use super::jobs::JobSummary;
use super::module_tree::ModuleTree;
use super::optimization::Optimization;
use super::private_pools::{PrivatePool, SleepSummary};
use super::process_summary::{LibrarySummary, ProcessSummary, ThreadSummary};
use super::recording_summary::RecordingSummary;
use super::report::Report;
use super::summary::Summary;
use super::training::{PhaseRow, PhaseSummary, StepSummary, TrainingSummary};
use crate::ledger::Roles;
use crate::model::{ExitStatus, Identity};

#[derive(Serialize)]
struct ReportJson<'a> {
    schema_version: &'a u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    at_seconds: Option<f64>,
    lost_events: &'a u64,
    recordings: &'a [RecordingSummary],
    processes: Vec<ProcessJson<'a>>,
    jobs: &'a [JobSummary],
    findings: Vec<FindingJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    optimization: &'a Option<Optimization>,
}

#[derive(Serialize)]
struct ProcessJson<'a> {
    pid: &'a u32,
    command: &'a str,
    parent_pid: &'a Option<u32>,
    #[serde(flatten)]
    identity: &'a Identity,
    recording: &'a usize,
    first_seen_seconds: &'a f64,
    end_seconds: &'a Option<f64>,
    devices: Vec<DeviceJson<'a>>,
    calls: &'a [CallSummary],
    libraries: &'a [LibrarySummary],
    notes: &'a [String],
    cut_stacks: &'a u64,
    missing_stacks: &'a u64,
    sites: Vec<SiteJson<'a>>,
    functions: &'a [FunctionSummary],
    ranges: &'a [RangeSummary],
    training: Vec<TrainingJson<'a>>,
    threads: &'a [ThreadSummary],
    exit_code: Option<u8>,
    exit_signal: Option<u8>,
    heap_error: Option<&'static str>,
}

#[derive(Serialize)]
struct DeviceJson<'a> {
    #[serde(flatten)]
    summary: &'a DeviceSummary,
    held_by: Option<&'a [HolderSummary]>,
    heap: Option<&'a WalkSummary>,
    fullest_heap: Option<&'a Holdings>,
    by_module: Option<&'a ModuleTree>,
    private_pools: Option<&'a [PrivatePool]>,
    unmapped_bytes: Option<u64>,
    unmapped_is_estimate: bool,
    last_sleep: Option<&'a SleepSummary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tensors: Option<Option<&'a [TensorSummary]>>,
}

#[derive(Serialize)]
struct SiteJson<'a> {
    #[serde(flatten)]
    summary: &'a SiteSummary,
    held_by: Option<&'a str>,
    shapes: Option<&'a [ShapeSummary]>,
}

#[derive(Serialize)]
struct TrainingJson<'a> {
    device: &'a DeviceName,
    inferred_peak_bytes: &'a Roles,
    phases: PhasesJson<'a>,
    steps: &'a [StepSummary],
}

#[derive(Serialize)]
#[serde(untagged)]
enum PhasesJson<'a> {
    Plain(&'a [PhaseSummary]),
    WithEvaluation(&'a [PhaseRow]),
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
        } = &**self;
        let processes = processes.iter().map(|process| process_json(self, process)).collect();
        let findings = findings.iter().map(|finding| self.heaps.finding_json(finding)).collect();
        ReportJson {
            schema_version,
            at_seconds: self.at_seconds,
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

fn process_json<'a>(report: &'a Report, process: &'a ProcessSummary) -> ProcessJson<'a> {
    #[rustfmt::skip]
    let ProcessSummary {
        pid, command, parent_pid, identity, recording, first_seen_seconds, end_seconds, devices,
        calls, libraries, notes, cut_stacks, missing_stacks, sites, functions, ranges, training,
        threads,
    } = process;
    let (exit_code, exit_signal) = match report.exit_status(process) {
        Some(ExitStatus::Code(code)) => (Some(code), None),
        Some(ExitStatus::Signal(signal)) => (None, Some(signal)),
        None => (None, None),
    };
    let device = |summary: &'a DeviceSummary| {
        let holders = report.heaps.device(process, summary.device);
        let pools = report.private_pools(process, summary.device);
        DeviceJson {
            summary,
            private_pools: pools.and_then(|it| it.private_pools.as_deref()),
            unmapped_bytes: pools.map(|it| it.unmapped_bytes),
            unmapped_is_estimate: pools.is_some_and(|it| it.unmapped_is_estimate),
            last_sleep: pools.and_then(|it| it.last_sleep.as_ref()),
            held_by: holders.map(|it| &it.last.held_by[..]),
            heap: holders.map(|it| &it.last.walk),
            fullest_heap: holders.and_then(|it| it.fullest.as_ref()),
            by_module: holders.and_then(|it| it.modules.as_ref()),
            tensors: report.lists_tensors.then(|| holders.map(|it| &it.tensors[..])),
        }
    };
    let site = |summary| {
        let seen = report.heaps.site(process, summary);
        SiteJson {
            summary,
            held_by: seen.and_then(|it| it.held_by.as_deref()),
            shapes: seen.map(|it| &it.shapes[..]),
        }
    };
    let (devices, sites) = (devices.iter().map(device).collect(), sites.iter().map(site).collect());
    let training = training.iter().map(|summary| {
        let TrainingSummary { device, inferred_peak_bytes, phases, steps } = summary;
        let split = report.phases(process, *device);
        let phases = split.map_or(PhasesJson::Plain(phases), PhasesJson::WithEvaluation);
        TrainingJson { device, inferred_peak_bytes, phases, steps }
    });
    let training = training.collect();
    let heap_error = report.heaps.failure(process).map(|failure| failure.reason());
    #[rustfmt::skip]
    return ProcessJson {
        pid, command, parent_pid, identity, recording, first_seen_seconds, end_seconds, devices,
        calls, libraries, notes, cut_stacks, missing_stacks, sites, functions, ranges, training,
        threads, exit_code, exit_signal, heap_error,
    };
}
