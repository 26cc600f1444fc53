//! Replays a trace into samples at any interval, without storing them.

use std::collections::BTreeMap;

use super::device_name::DeviceName;
use super::device_view::{DeviceView, device_views};
use crate::ledger::{Ledger, Process, TimeSeries};
use crate::model::{Device, Event, EventKind, Nanos, Polled, ProcessId, Sample};

/// The peaks of allocated and used on each device since the last [`Self::take`]. A time series is
/// downsampled, so it cannot give the peak of a short interval.
#[derive(Default)]
pub struct HighWaterMarks {
    allocated: BTreeMap<(ProcessId, Device), u64>,
    used: BTreeMap<(ProcessId, DeviceName), u64>,
}

impl HighWaterMarks {
    /// Call this after `ledger` has applied `event`.
    pub fn observe(&mut self, event: &Event, ledger: &Ledger) {
        let spike = match event.kind {
            EventKind::Polled(Polled::Bytes { device, allocated, .. }) => {
                Some((device, allocated.peak))
            }
            EventKind::Sample(Sample::Host { resident, .. }) => {
                return self.record_used(event, DeviceName::Cpu, resident);
            }
            EventKind::Sample(Sample::Gpu { gpu, used: Some(used) }) => {
                return self.record_used(event, DeviceName::Gpu(gpu), used);
            }
            _ if event.kind.takes_memory() => None,
            _ => return,
        };
        let Some(process) = ledger.process(event.process) else { return };
        let now = process.accounts().iter().filter_map(|(&device, account)| {
            let has_no_pool =
                !account.pool.is_known() && device != Device::Cpu && process.framework.is_none();
            let counter = if has_no_pool { &account.driver } else { &account.pool.allocated };
            Some((device, counter.bytes.current()?))
        });
        for (device, bytes) in now.chain(spike) {
            let peak = self.allocated.entry((process.id, device)).or_default();
            *peak = bytes.max(*peak);
        }
    }

    fn record_used(&mut self, event: &Event, device: DeviceName, bytes: u64) {
        let peak = self.used.entry((event.process, device)).or_default();
        *peak = bytes.max(*peak);
    }

    /// Returns a sample for each device of `process`, and resets its peaks.
    pub fn take(&mut self, ledger: &Ledger, process: &Process, time: Nanos) -> Vec<SampleRow> {
        let sample = |view: DeviceView| {
            let allocated = view.allocated_bytes();
            let peak = self
                .allocated
                .remove(&(process.id, view.device()))
                .min(allocated.value(TimeSeries::peak));
            SampleRow {
                time,
                process: process.id,
                device: view.name,
                ordinal: view.ordinal,
                allocated: allocated.value(TimeSeries::current),
                highest_allocated: peak.max(allocated.value(TimeSeries::current)),
                reserved: view.reserved(&allocated).value(TimeSeries::current),
                used: view.used().value(TimeSeries::current),
                highest_used: self.used.remove(&(process.id, view.name)),
            }
        };
        device_views(ledger, process).map(sample).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleRow {
    pub time: Nanos,
    pub process: ProcessId,
    pub device: DeviceName,
    pub ordinal: Option<u8>,
    pub allocated: Option<u64>,
    /// The peak since the previous row.
    pub highest_allocated: Option<u64>,
    pub reserved: Option<u64>,
    pub used: Option<u64>,
    /// The highest sample since the previous row.
    pub highest_used: Option<u64>,
}

pub struct Replay {
    ledger: Ledger,
    peaks: HighWaterMarks,
    interval: Nanos,
    /// The index of the current interval.
    current: u64,
    /// The time of each process's last event in the current interval.
    changed: BTreeMap<ProcessId, Nanos>,
}

impl Replay {
    pub fn new(interval: Nanos) -> Self {
        let (ledger, peaks, current, changed) = Default::default();
        Self { ledger, peaks, interval: interval.max(1), current, changed }
    }

    /// Returns the rows of the interval that `event` ends, if it ends one.
    pub fn apply(&mut self, event: &Event) -> Vec<SampleRow> {
        let index = event.time / self.interval;
        let rows = if index > self.current { self.flush() } else { Vec::new() };
        self.current = self.current.max(index);
        self.ledger.apply(event);
        self.peaks.observe(event, &self.ledger);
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
            .flat_map(|(process, time)| self.peaks.take(&self.ledger, process, time))
            .collect();
        rows.retain(|row| row.allocated.or(row.used).is_some());
        rows
    }
}
