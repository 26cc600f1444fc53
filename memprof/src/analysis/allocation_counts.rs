//! The counts of allocations that `tfmemprof analyze` prints.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use super::summary::Summary;
use crate::model::{Device, Event, EventKind, Polled, ProcessId};

/// Where a file has only samples, gpu-memory-profiler counts their rises and falls.
#[derive(Default)]
pub(crate) struct AllocationCounts {
    last: BTreeMap<(ProcessId, Device), u64>,
    rises: u64,
    falls: u64,
}

impl AllocationCounts {
    pub fn observe(&mut self, event: &Event) {
        if let EventKind::Polled(Polled::Bytes { device, allocated, .. }) = event.kind
            && let Some(last) = self.last.insert((event.process, device), allocated.current)
        {
            self.rises += u64::from(allocated.current > last);
            self.falls += u64::from(allocated.current < last);
        }
    }

    /// The allocator's own counts if `summary` has them, and otherwise those of the samples.
    pub fn lines(&self, summary: &Summary) -> impl Display {
        let devices = || summary.main_devices().map(|it| it.1);
        let counted = [
            devices().filter_map(|it| it.allocations).reduce(u64::saturating_add),
            devices().filter_map(|it| it.frees).reduce(u64::saturating_add),
        ];
        let sampled = [self.rises, self.falls].map(|it| (!self.last.is_empty()).then_some(it));
        let counts = if counted[0].is_some() { counted } else { sampled };
        let [allocations, frees] =
            counts.map(|it| it.map_or("unknown".into(), |it| it.to_string()));
        fmt::from_fn(move |out| {
            writeln!(out, "Memory Allocations: {allocations}\nMemory Deallocations: {frees}")?;
            match counted[0].is_none() && sampled[0].is_some() {
                true => writeln!(out, "Those are the rises and falls between samples."),
                false => Ok(()),
            }
        })
    }
}
