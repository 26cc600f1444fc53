//! The ranks of one job, on however many nodes.

use std::collections::BTreeMap;

use super::{DeviceName, DeviceSummary, ProcessSummary, SiteSummary, Summary};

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
