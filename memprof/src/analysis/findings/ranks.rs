//! A rank that needs more than its fellows, and so limits them all.

use super::{Finding, Kind, REAL_SHARE, Severity};
use crate::analysis::ranks::{Rank, ranks_by_job};
use crate::analysis::{ProcessSummary, RecordingSummary, SiteSummary};
use crate::model::words::{percent, size};

const NOTABLE_EXCESS: f64 = 0.25;

pub fn imbalances(recordings: &[RecordingSummary], processes: &[ProcessSummary]) -> Vec<Finding> {
    ranks_by_job(recordings, processes)
        .into_values()
        .filter_map(|ranks| imbalance(recordings, &ranks))
        .collect()
}

fn imbalance(recordings: &[RecordingSummary], ranks: &[Rank]) -> Option<Finding> {
    let largest = ranks.iter().max_by_key(|rank| rank.peak)?;
    let mut others: Vec<_> = ranks.iter().filter(|rank| rank.number != largest.number).collect();
    others.sort_by_key(|rank| rank.peak);
    let typical = others.get(others.len() / 2).filter(|typical| typical.peak > 0)?;
    let excess = largest.peak - typical.peak;
    let ratio =
        Some(excess as f64 / typical.peak as f64).filter(|&ratio| ratio >= NOTABLE_EXCESS)?;

    let surplus = |site: &SiteSummary| {
        let same = typical.sites().filter(|other| other.frame == site.frame);
        site.bytes_at_peak.saturating_sub(same.map(|other| other.bytes_at_peak).sum())
    };
    let site = largest
        .sites()
        .filter(|site| site.frame.file.is_some() && surplus(site) > 0)
        .max_by_key(|site| surplus(site));
    let from = site
        .map(|site| format!(" {} of the difference is from this line.", size(surplus(site))))
        .unwrap_or_default();
    let recording = &recordings[largest.process.recording];
    let host = recording
        .hostname
        .as_ref()
        .filter(|_| recordings.len() > 1)
        .map(|host| format!(" on {host}"))
        .unwrap_or_default();
    let text = format!(
        "Rank {}{host} peaks {} above the median of the others: {} against {}.{from}",
        largest.number,
        percent(ratio),
        size(largest.peak),
        size(typical.peak)
    );
    let advice = "The fullest rank limits the whole job. Move its extra work off the GPU, such as gathered outputs or a second copy of the model, or split the model more evenly.";
    let device = largest.device.device;
    let capacity =
        recording.devices.iter().find(|it| it.device == device).and_then(|it| it.total_bytes);
    let is_real =
        capacity.is_none_or(|capacity| excess as f64 >= REAL_SHARE / 2.0 * capacity as f64);
    let finding = Finding::about(
        Kind::RankImbalance,
        Severity::warning_if(is_real),
        largest.process.pid,
        device,
        excess,
    );
    Some(Finding {
        recording: largest.process.recording,
        site: site.map(|site| site.frame.clone()),
        user_frame: site.and_then(|site| site.user_frame.clone()),
        ..finding
            .saying(text, advice)
            .with("rank", largest.number)
            .with("peak_bytes", largest.peak)
            .with("median_bytes", typical.peak)
    })
}
