//! Everyone on each GPU: as last seen, and when the traced processes were at their ends.

use std::collections::BTreeMap;

use crate::model::{GpuIndex, GpuSnapshot, Nanos};

#[derive(Debug, Default)]
pub struct GpuSnapshots {
    pub(super) latest: BTreeMap<GpuIndex, GpuSnapshot>,
    /// With how many traced processes each shows as they ended.
    at_the_end: BTreeMap<GpuIndex, (usize, Nanos, GpuSnapshot)>,
}

impl GpuSnapshots {
    pub fn latest(&self, gpu: GpuIndex) -> Option<&GpuSnapshot> {
        self.latest.get(&gpu)
    }

    /// The last that shows the most of them: by the end of a recording, they have usually left.
    pub fn at_the_end(&self, gpu: GpuIndex) -> Option<(Nanos, &GpuSnapshot)> {
        self.at_the_end.get(&gpu).map(|(_, time, card)| (*time, card))
    }

    pub(super) fn forget_ends(&mut self) {
        for (gpu, (traced, _, card)) in &mut self.at_the_end {
            (*traced, *card) = (0, self.latest[gpu].clone());
        }
    }

    pub(super) fn record(&mut self, time: Nanos, card: &GpuSnapshot, traced: usize) {
        self.latest.insert(card.gpu, card.clone());
        if self.at_the_end.get(&card.gpu).is_none_or(|&(most, ..)| traced >= most) {
            self.at_the_end.insert(card.gpu, (traced, time, card.clone()));
        }
    }
}
