//! The processes on each GPU: as last seen, and as the traced processes ended.

use std::collections::BTreeMap;

use crate::model::{GpuIndex, GpuSnapshot, Nanos};

#[derive(Debug, Default)]
pub struct GpuSnapshots {
    pub(super) latest: BTreeMap<GpuIndex, GpuSnapshot>,
    /// Each snapshot with its time, after the number of traced processes that it shows as they
    /// ended.
    at_the_end: BTreeMap<GpuIndex, (usize, Nanos, GpuSnapshot)>,
}

impl GpuSnapshots {
    pub fn latest(&self, gpu: GpuIndex) -> Option<&GpuSnapshot> {
        self.latest.get(&gpu)
    }

    /// The last snapshot that shows the most traced processes, which the very last one usually
    /// lacks.
    pub fn at_the_end(&self, gpu: GpuIndex) -> Option<(Nanos, &GpuSnapshot)> {
        self.at_the_end.get(&gpu).map(|(_, time, snapshot)| (*time, snapshot))
    }

    pub(super) fn reset_end_snapshots(&mut self) {
        for (gpu, (traced, _, snapshot)) in &mut self.at_the_end {
            (*traced, *snapshot) = (0, self.latest[gpu].clone());
        }
    }

    pub(super) fn record(&mut self, time: Nanos, snapshot: &GpuSnapshot, traced: usize) {
        self.latest.insert(snapshot.gpu, snapshot.clone());
        if self.at_the_end.get(&snapshot.gpu).is_none_or(|&(best, ..)| traced >= best) {
            self.at_the_end.insert(snapshot.gpu, (traced, time, snapshot.clone()));
        }
    }
}
