//! A forked child has a copy of its parent's allocator, which holds none of the GPU's memory. So
//! what is read of it waits until the child shows that it is on a GPU itself.

use std::collections::BTreeMap;

use crate::model::{Device, Event, EventKind, Fact, Polled, Sample};

const MOST_WAITING: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Doubt {
    waiting: Vec<Event>,
    /// The first count that was read on each device.
    allocations: BTreeMap<Device, u64>,
}

impl Doubt {
    pub fn is_ended_by(&mut self, event: &Event) -> bool {
        match event.kind {
            EventKind::Sample(Sample::Gpu { .. }) => true,
            EventKind::Alloc { device, .. } => device != Device::Cpu,
            EventKind::Polled(Polled::Counts { device, counts }) => {
                counts.allocations > *self.allocations.entry(device).or_insert(counts.allocations)
            }
            _ => false,
        }
    }

    /// False if `event` is no reading of the allocator.
    pub fn holds_back(&mut self, event: &Event) -> bool {
        let is_reading = matches!(event.kind, EventKind::Polled(_))
            || matches!(event.as_fact(), Some(Fact::EarlierPeaks { .. } | Fact::Blocks { .. }));
        if is_reading && self.waiting.len() < MOST_WAITING {
            self.waiting.push(event.clone());
        }
        is_reading
    }

    pub fn end(self) -> Vec<Event> {
        self.waiting
    }
}
