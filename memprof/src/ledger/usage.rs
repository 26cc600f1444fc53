//! The sampled counters of one process, or of the node.

use std::collections::BTreeMap;

use super::Gauge;
use crate::model::{GpuIndex, Nanos, Sample};

#[derive(Debug, Default)]
pub struct Usage {
    pub gpus: BTreeMap<GpuIndex, Gauge>,
    pub resident: Gauge,
    pub private: Gauge,
}

impl Usage {
    pub(super) fn record(&mut self, time: Nanos, sample: Sample) {
        match sample {
            Sample::Gpu { gpu, used } => self.gpus.entry(gpu).or_default().set(time, used),
            Sample::Host { resident, private, peak } => {
                if peak > self.resident.peak() {
                    // A spike between two samples.
                    self.resident.set(time, peak);
                }
                self.resident.set(time, Some(resident));
                if private.is_some() {
                    self.private.set(time, private);
                }
            }
        }
    }
}
