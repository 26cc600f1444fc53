//! Groups processes into the ranks of their jobs, across nodes.

use std::collections::BTreeMap;

use super::attribution::SiteSummary;
use super::device_name::DeviceName;
use super::devices::DeviceSummary;
use super::process_summary::ProcessSummary;
use super::recording_summary::RecordingSummary;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum JobKey {
    Named(String),
    /// Ranks with no job name are one job if they share a parent.
    Siblings {
        hostname: Option<String>,
        parent_pid: Option<u32>,
    },
}

pub(super) struct Rank<'a> {
    pub number: u32,
    pub process: &'a ProcessSummary,
    /// The GPU on which the rank has its highest peak.
    pub device: &'a DeviceSummary,
    pub peak: u64,
}

impl<'a> Rank<'a> {
    pub fn sites(&self) -> impl Iterator<Item = &'a SiteSummary> {
        self.process.sites.iter().filter(|site| site.device == self.device.device)
    }
}

/// Each job's ranks, in order. Workers inherit their rank, so the largest process stands for it.
pub(super) fn ranks_by_job<'a>(
    recordings: &[RecordingSummary],
    processes: &'a [ProcessSummary],
) -> BTreeMap<JobKey, Vec<Rank<'a>>> {
    let mut jobs: BTreeMap<JobKey, BTreeMap<u32, Rank>> = BTreeMap::new();
    for process in processes {
        let gpus = process.devices.iter().filter(|device| device.device != DeviceName::Cpu);
        let device = gpus.filter_map(|device| Some((device.peak()?, device))).max_by_key(|it| it.0);
        let Some((number, (peak, device))) = process.identity.rank.zip(device) else { continue };
        let key = match &process.identity.job {
            Some(name) => JobKey::Named(name.clone()),
            None => JobKey::Siblings {
                hostname: recordings[process.recording].hostname.clone(),
                parent_pid: process.parent_pid,
            },
        };
        let ranks = jobs.entry(key).or_default();
        if ranks.get(&number).is_none_or(|known| known.peak < peak) {
            ranks.insert(number, Rank { number, process, device, peak });
        }
    }
    jobs.into_iter().map(|(key, ranks)| (key, ranks.into_values().collect())).collect()
}
