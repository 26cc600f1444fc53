//! A rank that needs more memory than the others, and so limits them all.

use rustc_hash::FxHashMap;

use super::finding::{Finding, Kind, MIN_WARNING_SHARE, Severity};
use crate::analysis::attribution::SiteSummary;
use crate::analysis::process_summary::ProcessSummary;
use crate::analysis::ranks::{Rank, ranks_by_job};
use crate::analysis::recording_summary::RecordingSummary;
use crate::model::words::{percent, size};

/// How far above the median of the other ranks a rank must peak, as a share of that median.
const MIN_EXCESS_RATIO: f64 = 0.25;

pub fn imbalances(recordings: &[RecordingSummary], processes: &[ProcessSummary]) -> Vec<Finding> {
    let jobs = ranks_by_job(recordings, processes);
    jobs.values().filter_map(|ranks| imbalance(recordings, ranks)).collect()
}

fn imbalance(recordings: &[RecordingSummary], ranks: &[Rank]) -> Option<Finding> {
    let largest = ranks.iter().max_by_key(|rank| rank.peak)?;
    let mut others: Vec<_> = ranks.iter().filter(|rank| rank.number != largest.number).collect();
    others.sort_by_key(|rank| rank.peak);
    let median = others.get(others.len() / 2).filter(|median| median.peak > 0)?;
    let excess = largest.peak - median.peak;
    let ratio =
        Some(excess as f64 / median.peak as f64).filter(|&ratio| ratio >= MIN_EXCESS_RATIO)?;

    let mut median_bytes: FxHashMap<_, u64> = FxHashMap::default();
    for site in median.sites() {
        let bytes = median_bytes.entry(&site.frame).or_default();
        *bytes = bytes.saturating_add(site.bytes_at_peak);
    }
    let site_excess = |site: &SiteSummary| {
        site.bytes_at_peak.saturating_sub(median_bytes.get(&site.frame).copied().unwrap_or(0))
    };
    let site = largest
        .sites()
        .filter(|site| site.frame.file.is_some() && site_excess(site) > 0)
        .max_by_key(|site| site_excess(site));
    let from_site = site
        .map(|site| format!(" {} of the difference is from this line.", size(site_excess(site))))
        .unwrap_or_default();
    let recording = &recordings[largest.process.recording];
    let hostname = recording.hostname.as_ref().filter(|_| recordings.len() > 1);
    let on_host = hostname.map(|name| format!(" on {name}")).unwrap_or_default();
    let summary = format!(
        "Rank {}{on_host} peaks {} above the median of the others: {} against {}.{from_site}",
        largest.number,
        percent(ratio),
        size(largest.peak),
        size(median.peak)
    );
    let advice = "The rank with the highest peak limits the whole job. Move its extra work off the \
                  GPU, such as gathered outputs or a second copy of the model, or split the model \
                  more evenly.";
    let (pid, device) = (largest.process.pid, largest.device.device);
    let capacity =
        recording.devices.iter().find(|it| it.device == device).and_then(|it| it.total_bytes);
    let severity = Severity::warning_if(
        capacity.is_none_or(|capacity| excess as f64 >= MIN_WARNING_SHARE / 2.0 * capacity as f64),
    );
    let finding = Finding::for_process(Kind::RankImbalance, severity, pid, device, excess)
        .with_text(summary, advice)
        .with_evidence("rank", largest.number)
        .with_evidence("peak_bytes", largest.peak)
        .with_evidence("median_bytes", median.peak);
    Some(Finding {
        recording: largest.process.recording,
        site: site.map(|site| site.frame.clone()),
        user_frame: site.and_then(|site| site.user_frame.clone()),
        ..finding
    })
}
