//! Folds the ranks, and the findings, that are alike.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::{DeviceName, DeviceSummary, Finding, ProcessSummary, Report, Summary};
use crate::model::title;
use crate::view::format::{counted, location};

/// Peaks are alike if the lower is at least this share of the higher.
const MIN_ALIKE_SHARE: f64 = 0.9;
const MAX_RANGES: usize = 4;

/// One process on one device.
#[derive(Clone, Copy)]
pub(super) struct Usage<'a> {
    pub process: &'a ProcessSummary,
    pub device: &'a DeviceSummary,
}

/// A finding, and its process if that was traced.
#[derive(Clone, Copy)]
pub(super) struct ProcessFinding<'a> {
    pub finding: &'a Finding,
    pub process: Option<&'a ProcessSummary>,
}

impl Usage<'_> {
    pub fn capacity(&self, summary: &Summary) -> Option<u64> {
        let devices = &summary.recordings[self.process.recording].devices;
        devices.iter().find(|it| it.device == self.device.device)?.total_bytes
    }

    pub fn has(&self, finding: &Finding) -> bool {
        self.key() == (finding.recording, finding.pid, finding.device)
    }

    fn key(&self) -> (usize, u32, DeviceName) {
        (self.process.recording, self.process.pid, self.device.device)
    }
}

/// The groups of like usage. The first member of the first group is the one to describe: that of
/// the most severe risk, or else the largest.
pub(super) fn fold_usage(summary: &Summary) -> Vec<Vec<Usage<'_>>> {
    let mut risks: BTreeMap<_, (usize, BTreeSet<_>)> = BTreeMap::new();
    for (order, it) in summary.findings.iter().filter(|it| it.is_risk()).enumerate() {
        for &pid in [it.pid].iter().chain(&it.pids) {
            let risk = risks.entry((it.recording, pid, it.device));
            risk.or_insert((order, BTreeSet::new())).1.insert(it.name());
        }
    }
    let main = summary.main_devices().map(|(process, device)| Usage { process, device });
    let main: BTreeSet<_> = main.map(|it| it.key()).collect();
    let mut all: Vec<_> = (summary.processes.iter())
        .flat_map(|process| process.devices.iter().map(move |device| Usage { process, device }))
        .filter(|it| main.contains(&it.key()) || risks.contains_key(&it.key()))
        .collect();
    all.sort_by_key(|it| Reverse(it.device.peak()));

    let mut by_likeness: BTreeMap<_, Vec<Vec<Usage>>> = BTreeMap::new();
    for usage in all {
        let kinds = risks.get(&usage.key()).map(|it| &it.1);
        let key = (program(usage.process), usage.device.device == DeviceName::Cpu, kinds);
        let groups = by_likeness.entry(key).or_default();
        match groups.last_mut().filter(|group| is_alike(group[0].device, usage.device)) {
            Some(group) => group.push(usage),
            None => groups.push(vec![usage]),
        }
    }
    let order = |it: &Usage| {
        (risks.get(&it.key()).map_or(usize::MAX, |risk| risk.0), Reverse(it.device.peak()))
    };
    let mut groups: Vec<_> = by_likeness.into_values().flatten().collect();
    groups.iter_mut().for_each(|group| group.sort_by_key(order));
    groups.sort_by_key(|group| order(&group[0]));
    groups
}

fn is_alike(a: &DeviceSummary, b: &DeviceSummary) -> bool {
    let is_close = |a: Option<u64>, b: Option<u64>| match a.zip(b) {
        Some((a, b)) => a.min(b) as f64 >= MIN_ALIKE_SHARE * a.max(b) as f64,
        None => a == b,
    };
    is_close(a.peak_allocated_bytes, b.peak_allocated_bytes)
        && is_close(a.peak_used_bytes, b.peak_used_bytes)
}

/// What the ranks of one job have in common.
fn program(process: &ProcessSummary) -> (String, Option<&str>) {
    (title(std::slice::from_ref(&process.command)), process.identity.job.as_deref())
}

/// The groups of like findings, in the order of the summary.
pub(super) fn fold_findings(report: &Report) -> Vec<Vec<ProcessFinding<'_>>> {
    let processes: BTreeMap<_, _> =
        report.processes.iter().map(|it| ((it.recording, it.pid), it)).collect();
    let mut groups: Vec<Vec<ProcessFinding>> = Vec::new();
    let (mut indices, mut repeats) = (BTreeMap::new(), BTreeMap::new());
    for finding in &report.findings {
        let process = processes.get(&(finding.recording, finding.pid)).copied();
        let likeness = (
            (finding.name(), finding.cause_name(), finding.severity),
            [&finding.site, &finding.user_frame].map(|it| it.as_ref().map(location)),
            (process.map(program), finding.device == DeviceName::Cpu),
        );
        // Two findings of one process on one device are two faults, however alike they look.
        let subject = (finding.recording, finding.pid, finding.device);
        // Without a PID or a site, they are those of one job's runs.
        let step = i32::from(finding.pid != 0 || finding.site.is_some());
        let repeat = repeats.entry((likeness.clone(), subject)).and_modify(|it| *it += step);
        let index = *indices.entry((likeness, *repeat.or_insert(0))).or_insert(groups.len());
        if index == groups.len() {
            groups.push(Vec::new());
        }
        groups[index].push(ProcessFinding { finding, process });
    }
    groups
}

/// As in `ranks 0-2, 5`, `process 4242` or `12 processes`.
pub(super) fn processes_label<'a>(
    summary: &Summary,
    processes: impl IntoIterator<Item = &'a ProcessSummary>,
) -> String {
    // A process can span several of an agent's recordings.
    let ranks: BTreeMap<_, _> = (processes.into_iter())
        .map(|it| {
            (
                (&summary.recordings[it.recording].hostname, it.pid, it.identity.rank),
                it.identity.rank,
            )
        })
        .collect();
    match (ranks.values().copied().collect::<Option<BTreeSet<_>>>(), ranks.keys().next()) {
        (Some(numbers), _) if numbers.len() == ranks.len() => {
            format!("{} {}", if numbers.len() == 1 { "rank" } else { "ranks" }, ranges(numbers))
        }
        // An imported file may have no PID.
        (_, Some((_, 0, _))) if ranks.len() == 1 => "the job".into(),
        (_, Some((_, pid, _))) if ranks.len() == 1 => format!("process {pid}"),
        _ => counted(ranks.len() as u64, "process", "processes"),
    }
}

/// As in `gpu:0-3`.
pub(super) fn devices_label(devices: impl IntoIterator<Item = DeviceName>) -> String {
    let (mut gpus, mut others) = (BTreeSet::new(), BTreeSet::new());
    for device in devices {
        match device {
            DeviceName::Gpu(index) => gpus.insert(u32::from(index)),
            other => others.insert(other.to_string()),
        };
    }
    let gpus = (!gpus.is_empty()).then(|| format!("gpu:{}", ranges(gpus)));
    gpus.into_iter().chain(others).collect::<Vec<_>>().join(", ")
}

fn ranges(numbers: BTreeSet<u32>) -> String {
    let numbers = Vec::from_iter(numbers);
    let runs: Vec<_> = numbers.chunk_by(|a, b| b - a == 1).collect();
    let shown = runs.iter().take(MAX_RANGES).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let text = shown.collect::<Vec<_>>().join(", ");
    match runs.iter().skip(MAX_RANGES).map(|run| run.len()).sum() {
        0usize => text,
        more => format!("{text} and {more} more"),
    }
}
