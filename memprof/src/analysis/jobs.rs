//! The ranks of one job, on however many nodes.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{
    DeviceName, DeviceSummary, Finding, Kind, ProcessSummary, SiteSummary, Summary, seconds,
};

#[derive(Debug, Serialize)]
pub struct JobSummary {
    pub job: Option<String>,
    pub ranks: Vec<RankSummary>,
    pub first_out_of_memory: Option<u32>,
    /// By how much that came before the next rank's.
    pub lead_seconds: Option<f64>,
    pub first_to_peak: Option<u32>,
    pub growing: Vec<u32>,
    /// The rank that is unlike the rest.
    pub outlier: Option<u32>,
    /// How far apart two of its nodes' clocks can be. Null if one was not kept in step.
    pub clock_error_seconds: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct RankSummary {
    pub rank: u32,
    pub hostname: Option<String>,
    pub pid: u32,
    pub device: DeviceName,
    pub peak_bytes: u64,
    /// These two count from the start of the job's earliest recording.
    pub peak_seconds: Option<f64>,
    pub out_of_memory_seconds: Option<f64>,
    pub findings: Vec<Kind>,
}

/// A job's name or, for ranks that have none, the node and the process that started them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum JobKey {
    Named(String),
    Siblings(Option<String>, Option<u32>),
}

pub(super) struct Rank<'a> {
    pub number: u32,
    pub process: &'a ProcessSummary,
    /// The GPU on which it holds the most.
    pub device: &'a DeviceSummary,
    pub peak: u64,
}

impl<'a> Rank<'a> {
    pub fn sites(&self) -> impl Iterator<Item = &'a SiteSummary> {
        self.process.sites.iter().filter(|site| site.device == self.device.device)
    }
}

/// In order of rank. Of the processes that have one rank, such as its workers, the largest stands for it.
pub(super) fn ranks_by_job(summary: &Summary) -> BTreeMap<JobKey, Vec<Rank<'_>>> {
    let mut jobs: BTreeMap<JobKey, BTreeMap<u32, Rank>> = BTreeMap::new();
    for process in &summary.processes {
        let gpus = process.devices.iter().filter(|device| device.device != DeviceName::Cpu);
        let device = gpus.filter_map(|device| Some((device.peak()?, device))).max_by_key(|it| it.0);
        let Some((number, (peak, device))) = process.identity.rank.zip(device) else { continue };
        let key = match &process.identity.job {
            Some(name) => JobKey::Named(name.clone()),
            None => JobKey::Siblings(
                summary.recordings[process.recording].hostname.clone(),
                process.parent_pid,
            ),
        };
        let ranks = jobs.entry(key).or_default();
        if ranks.get(&number).is_none_or(|known| known.peak < peak) {
            ranks.insert(number, Rank { number, process, device, peak });
        }
    }
    jobs.into_iter().map(|(key, ranks)| (key, ranks.into_values().collect())).collect()
}

pub(super) fn summarize(summary: &Summary) -> Vec<JobSummary> {
    // A process can be in several of an agent's recordings.
    let mut findings: BTreeMap<_, Vec<&Finding>> = BTreeMap::new();
    for finding in summary.findings.iter().filter(|finding| finding.is_risk()) {
        findings
            .entry((&summary.recordings[finding.recording].hostname, finding.pid))
            .or_default()
            .push(finding);
    }
    let job = |(key, ranks): (JobKey, Vec<Rank>)| {
        let recordings = || ranks.iter().map(|rank| &summary.recordings[rank.process.recording]);
        let earliest = recordings().map(|recording| recording.started).min().unwrap_or(0);
        let offset =
            |recording: usize| seconds(summary.recordings[recording].started) - seconds(earliest);
        let describe = |rank: &Rank| {
            let (process, hostname) =
                (rank.process, &summary.recordings[rank.process.recording].hostname);
            let own = || findings.get(&(hostname, process.pid)).into_iter().flatten();
            let failed_at = |it: &&Finding| {
                Some(
                    offset(it.recording)
                        + it.evidence
                            .get("first_seconds")
                            .map_or(it.post_mortem.as_ref().map(|it| it.seconds), |it| {
                                it.as_f64()
                            })?,
                )
            };
            RankSummary {
                rank: rank.number,
                hostname: hostname.clone(),
                pid: process.pid,
                device: rank.device.device,
                peak_bytes: rank.peak,
                peak_seconds: rank
                    .device
                    .peak_allocated_seconds
                    .map(|time| time + offset(process.recording)),
                out_of_memory_seconds: own().filter_map(failed_at).reduce(f64::min),
                findings: Vec::from_iter(
                    own().map(|it| it.kind).collect::<std::collections::BTreeSet<_>>(),
                ),
            }
        };
        let rows: Vec<_> = ranks.iter().map(describe).collect();
        let in_order = |time: fn(&RankSummary) -> Option<f64>| {
            let mut times: Vec<_> =
                rows.iter().filter_map(|row| Some((time(row)?, row.rank))).collect();
            times.sort_by(|a, b| a.0.total_cmp(&b.0));
            times
        };
        let (failures, with) =
            (in_order(|row| row.out_of_memory_seconds), |kind: fn(Kind) -> bool| {
                rows.iter()
                    .filter(move |row| row.findings.iter().any(|&it| kind(it)))
                    .map(|row| row.rank)
            });
        let is_one_node = rows.iter().all(|row| row.hostname == rows[0].hostname);
        let errors =
            recordings().map(|recording| recording.clock_error_seconds).collect::<Option<Vec<_>>>();
        JobSummary {
            job: if let JobKey::Named(name) = key { Some(name) } else { None },
            first_out_of_memory: failures.first().map(|it| it.1),
            lead_seconds: failures.get(1).map(|second| second.0 - failures[0].0),
            first_to_peak: in_order(|row| row.peak_seconds).first().map(|it| it.1),
            growing: with(Kind::is_growth).collect(),
            outlier: with(|kind| kind == Kind::RankImbalance).next(),
            clock_error_seconds: if is_one_node {
                Some(0.0)
            } else {
                errors.map(|all| 2.0 * all.into_iter().fold(0.0, f64::max))
            },
            ranks: rows,
        }
    };
    ranks_by_job(summary).into_iter().filter(|(_, ranks)| ranks.len() > 1).map(job).collect()
}
