//! A forked child has a copy of its parent's allocator, which holds no GPU memory. Readings of that
//! allocator are deferred until the child shows that it uses a GPU itself.

use std::collections::BTreeMap;

use crate::model::{Device, Event, EventKind, Fact, Polled, Sample};

const MAX_DEFERRED_EVENTS: usize = 256;

#[derive(Debug, Default)]
pub(super) struct ForkFilter {
    deferred: Vec<Event>,
    /// The first allocation count that was read on each device.
    allocations: BTreeMap<Device, u64>,
}

impl ForkFilter {
    pub fn shows_gpu_use(&mut self, event: &Event) -> bool {
        match event.kind {
            EventKind::Sample(Sample::Gpu { .. }) => true,
            EventKind::Alloc { device, .. } => device != Device::Cpu,
            EventKind::Polled(Polled::Counts { device, counts }) => {
                counts.allocations > *self.allocations.entry(device).or_insert(counts.allocations)
            }
            _ => false,
        }
    }

    /// Returns false if `event` is not a reading of the allocator.
    pub fn defer(&mut self, event: &Event) -> bool {
        let is_reading = matches!(event.kind, EventKind::Polled(_))
            || matches!(event.as_fact(), Some(Fact::EarlierPeaks { .. } | Fact::Blocks { .. }));
        if is_reading && self.deferred.len() < MAX_DEFERRED_EVENTS {
            self.deferred.push(event.clone());
        }
        is_reading
    }

    pub fn deferred(&self) -> &[Event] {
        &self.deferred
    }

    pub fn into_deferred(self) -> Vec<Event> {
        self.deferred
    }
}
