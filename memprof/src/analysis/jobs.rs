//! Compares the ranks of each job: which ran out of memory first, which grow, which stands out.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::device_name::DeviceName;
use super::findings::{Finding, Kind};
use super::process_summary::ProcessSummary;
use super::ranks::{JobKey, Rank, ranks_by_job};
use super::recording_summary::RecordingSummary;
use super::units::seconds;

#[derive(Debug, Serialize)]
pub struct JobSummary {
    pub job: Option<String>,
    pub ranks: Vec<RankSummary>,
    pub first_out_of_memory: Option<u32>,
    /// The time from the first rank's OOM to the next rank's.
    pub lead_seconds: Option<f64>,
    pub first_to_peak: Option<u32>,
    pub growing: Vec<u32>,
    /// The rank whose peak is well above the others'.
    pub outlier: Option<u32>,
    /// The maximum clock skew between two nodes. Null if a node's clock was not synchronized.
    pub clock_error_seconds: Option<f64>,
}

/// Times count from the start of the job's earliest recording.
#[derive(Debug, Serialize)]
pub struct RankSummary {
    pub rank: u32,
    pub hostname: Option<String>,
    pub pid: u32,
    pub device: DeviceName,
    pub peak_bytes: u64,
    pub peak_seconds: Option<f64>,
    pub out_of_memory_seconds: Option<f64>,
    pub findings: Vec<Kind>,
}

/// Warnings and worse by hostname and PID, because a process can span several of an agent's recordings.
type RisksByProcess<'a> = BTreeMap<(&'a Option<String>, u32), Vec<&'a Finding>>;

pub(super) fn summarize_jobs(
    recordings: &[RecordingSummary],
    processes: &[ProcessSummary],
    findings: &[Finding],
) -> Vec<JobSummary> {
    let mut risks = RisksByProcess::new();
    for finding in findings.iter().filter(|finding| finding.is_risk()) {
        let hostname = &recordings[finding.recording].hostname;
        risks.entry((hostname, finding.pid)).or_default().push(finding);
    }
    ranks_by_job(recordings, processes)
        .into_iter()
        .filter(|(_, ranks)| ranks.len() > 1)
        .map(|(key, ranks)| summarize_job(key, &ranks, recordings, &risks))
        .collect()
}

fn summarize_job<'a>(
    key: JobKey,
    ranks: &[Rank],
    recordings: &'a [RecordingSummary],
    risks: &RisksByProcess<'a>,
) -> JobSummary {
    let job_recordings = ranks.iter().map(|rank| &recordings[rank.process.recording]);
    let earliest = job_recordings.clone().map(|recording| recording.started).min().unwrap_or(0);
    let offset = |recording: usize| seconds(recordings[recording].started) - seconds(earliest);
    let summarize_rank = |&Rank { number, process, device, peak }: &Rank| {
        let hostname = &recordings[process.recording].hostname;
        let findings = risks.get(&(hostname, process.pid)).into_iter().flatten();
        // Imported ranks may all lack a PID.
        let findings = findings.filter(|it| it.pid != 0 || it.recording == process.recording);
        let oom_times =
            findings.clone().filter_map(|it| Some(offset(it.recording) + first_oom_seconds(it)?));
        RankSummary {
            rank: number,
            hostname: hostname.clone(),
            pid: process.pid,
            device: device.device,
            peak_bytes: peak,
            peak_seconds: device.peak_allocated_seconds.map(|it| it + offset(process.recording)),
            out_of_memory_seconds: oom_times.reduce(f64::min),
            findings: BTreeSet::from_iter(findings.map(|it| it.kind)).into_iter().collect(),
        }
    };
    let ranks: Vec<_> = ranks.iter().map(summarize_rank).collect();

    let ranks_with = |matches: fn(Kind) -> bool| {
        let ranks = ranks.iter().filter(move |it| it.findings.iter().copied().any(matches));
        ranks.map(|it| it.rank)
    };
    // Files with no timestamps cannot say which of several ranks was first.
    let has_times = job_recordings.clone().all(|it| it.started_at.is_some());
    let mut ooms = in_time_order(&ranks, |it| it.out_of_memory_seconds);
    ooms.truncate(if has_times || ooms.len() == 1 { usize::MAX } else { 0 });
    let clock_error_seconds = if ranks.iter().all(|it| it.hostname == ranks[0].hostname) {
        Some(0.0)
    } else {
        // Two clocks can be off in opposite directions.
        let errors: Option<Vec<_>> = job_recordings.map(|it| it.clock_error_seconds).collect();
        errors.map(|errors| 2.0 * errors.into_iter().fold(0.0, f64::max))
    };
    JobSummary {
        job: if let JobKey::Named(name) = key { Some(name) } else { None },
        first_out_of_memory: ooms.first().map(|it| it.1),
        lead_seconds: ooms.get(1).map(|second| second.0 - ooms[0].0),
        first_to_peak: in_time_order(&ranks, |it| it.peak_seconds)
            .first()
            .filter(|_| has_times)
            .map(|it| it.1),
        growing: ranks_with(Kind::is_growth).collect(),
        outlier: ranks_with(|kind| kind == Kind::RankImbalance).next(),
        clock_error_seconds,
        ranks,
    }
}

/// A finding that merges several OOMs has the post-mortem of one, and the time of the first.
fn first_oom_seconds(finding: &Finding) -> Option<f64> {
    match finding.evidence.get("first_seconds") {
        Some(first) => first.as_f64(),
        None => finding.post_mortem.as_ref().map(|it| it.seconds),
    }
}

/// The time and number of each rank that has a `time`, earliest first.
fn in_time_order(ranks: &[RankSummary], time: fn(&RankSummary) -> Option<f64>) -> Vec<(f64, u32)> {
    let mut times: Vec<_> = ranks.iter().filter_map(|it| Some((time(it)?, it.rank))).collect();
    times.sort_by(|a, b| a.0.total_cmp(&b.0));
    times
}
