//! A second reading of a trace, which gives samples at any interval without keeping them.

use std::collections::BTreeMap;

use super::DeviceName;
use super::rows::rows;
use crate::ledger::{Ledger, Process, TimeSeries};
use crate::model::{Device, Event, EventKind, Nanos, Polled, ProcessId, Sample};

/// The highest that allocated and used have been on each device since it was last asked. A gauge's
/// history is too coarse to tell one short stretch from the next.
#[derive(Default)]
pub struct HighWaterMarks {
    allocated: BTreeMap<(ProcessId, Device), u64>,
    used: BTreeMap<(ProcessId, DeviceName), u64>,
}

impl HighWaterMarks {
    /// `ledger` has just taken `event`.
    pub fn observe(&mut self, event: &Event, ledger: &Ledger) {
        let spike = match event.kind {
            EventKind::Polled(Polled::Bytes { device, allocated, .. }) => {
                Some((device, allocated.peak))
            }
            EventKind::Sample(Sample::Host { resident, .. }) => {
                return self.note_used(event, DeviceName::Cpu, resident);
            }
            EventKind::Sample(Sample::Gpu { gpu, used: Some(used) }) => {
                return self.note_used(event, DeviceName::Gpu(gpu), used);
            }
            _ if event.kind.takes_memory() => None,
            _ => return,
        };
        let Some(process) = ledger.process(event.process) else { return };
        let now = process.accounts().iter().filter_map(|(&device, account)| {
            let is_poolless =
                !account.pool.is_known() && device != Device::Cpu && process.framework.is_none();
            let tally = if is_poolless { &account.driver } else { &account.pool.allocated };
            Some((device, tally.bytes.current()?))
        });
        for (device, bytes) in now.chain(spike) {
            let high = self.allocated.entry((process.id, device)).or_default();
            *high = bytes.max(*high);
        }
    }

    fn note_used(&mut self, event: &Event, device: DeviceName, bytes: u64) {
        let high = self.used.entry((event.process, device)).or_default();
        *high = bytes.max(*high);
    }

    /// One for each device of `process`.
    pub fn take(&mut self, ledger: &Ledger, process: &Process, time: Nanos) -> Vec<SampleRow> {
        let sample = |row: super::rows::DeviceView| {
            let allocated = row.allocated_bytes();
            let high = self
                .allocated
                .remove(&(process.id, row.device()))
                .min(allocated.value(TimeSeries::peak));
            SampleRow {
                time,
                process: process.id,
                device: row.name,
                ordinal: row.ordinal,
                allocated: allocated.value(TimeSeries::current),
                highest_allocated: high.max(allocated.value(TimeSeries::current)),
                reserved: row.reserved(&allocated).value(TimeSeries::current),
                used: row.used().value(TimeSeries::current),
                highest_used: self.used.remove(&(process.id, row.name)),
            }
        };
        rows(ledger, process).map(sample).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleRow {
    pub time: Nanos,
    pub process: ProcessId,
    pub device: DeviceName,
    pub ordinal: Option<u8>,
    pub allocated: Option<u64>,
    /// Since the row before.
    pub highest_allocated: Option<u64>,
    pub reserved: Option<u64>,
    pub used: Option<u64>,
    /// Of the samples since the row before.
    pub highest_used: Option<u64>,
}

pub struct Replay {
    ledger: Ledger,
    highs: HighWaterMarks,
    interval: Nanos,
    stretch: u64,
    /// Those that have had an event in this stretch, and when they had their last.
    changed: BTreeMap<ProcessId, Nanos>,
}

impl Replay {
    pub fn new(interval: Nanos) -> Self {
        let (ledger, highs, stretch, changed) = Default::default();
        Self { ledger, highs, interval: interval.max(1), stretch, changed }
    }

    /// Returns the rows of the stretch that `event` ends, if it ends one.
    pub fn apply(&mut self, event: &Event) -> Vec<SampleRow> {
        let stretch = event.time / self.interval;
        let rows = if stretch > self.stretch { self.flush() } else { Vec::new() };
        self.stretch = self.stretch.max(stretch);
        self.ledger.apply(event);
        self.highs.observe(event, &self.ledger);
        if event.as_fact().is_none() && event.process != ProcessId::NODE {
            self.changed.insert(event.process, self.ledger.duration);
        }
        rows
    }

    pub fn flush(&mut self) -> Vec<SampleRow> {
        let changed = std::mem::take(&mut self.changed)
            .into_iter()
            .filter_map(|(id, time)| Some((self.ledger.process(id)?, time)));
        let mut rows: Vec<_> = changed
            .flat_map(|(process, time)| self.highs.take(&self.ledger, process, time))
            .collect();
        rows.retain(|row| row.allocated.or(row.used).is_some());
        rows
    }
}
