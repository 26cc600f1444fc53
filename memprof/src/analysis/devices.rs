//! One process's allocated, reserved and used bytes on each device, and why any is unknown.

use std::collections::BTreeMap;

use serde::Serialize;

use super::attribution::{frames, site};
use super::blocks::{self, BlockSummary, CacheSummary, SegmentSummary};
use super::breakdown::{Breakdown, process_breakdown};
use super::detail::Detail;
use super::device_name::DeviceName;
use super::device_view::{DeviceView, Reading, device_views};
use super::units::seconds;
use crate::ledger::{
    Account, AllocationCounter, Ledger, Log2Histogram, Process, TimeSeries, TotalsSource,
};
use crate::model::{Frame, ImportedFile, Library, Nanos, PoolReadError};

// The values of `allocated_from`.
const FROM_FRAMEWORK: &str = "framework";
const FROM_DRIVER: &str = "driver";

/// Something about a device that can be unknown. Its name is its key in [`DeviceSummary::unknown`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Measure {
    Allocated,
    Blocks,
    Reserved,
    Used,
}

impl Measure {
    pub(crate) fn name(self) -> &'static str {
        self.into()
    }
}

/// One process on one device.
#[derive(Debug, Serialize)]
pub struct DeviceSummary {
    pub device: DeviceName,
    pub uuid: Option<String>,
    /// The process's own number for the device, as in `cuda:0`.
    pub ordinal: Option<u8>,
    pub allocated_bytes: Option<u64>,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_allocated_seconds: Option<f64>,
    /// The averages are weighted by time.
    pub average_allocated_bytes: Option<u64>,
    pub average_used_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub peak_used_bytes: Option<u64>,
    pub allocations: Option<u64>,
    pub frees: Option<u64>,
    /// The sizes of the traced allocations.
    pub sizes_bytes: Option<Distribution>,
    /// The lifetimes of the traced allocations that were freed.
    pub lifetimes_ns: Option<Distribution>,
    /// The source of allocated: "framework" or "driver".
    pub allocated_from: Option<&'static str>,
    /// Allocated and reserved exclude memory from before the trace.
    pub partial: bool,
    /// All memory held through traced CUDA or HIP calls, including a pool's segments. On the host,
    /// it is pinned memory.
    pub driver_bytes: Option<u64>,
    pub peak_driver_bytes: Option<u64>,
    pub private_bytes: Option<u64>,
    pub peak_private_bytes: Option<u64>,
    pub out_of_memory: Option<u64>,
    /// How often the allocator emptied its cache to retry an allocation.
    pub retries: Option<u64>,
    pub cache: Option<CacheSummary>,
    pub breakdown: Option<Breakdown>,
    pub last_refused_bytes: Option<u64>,
    pub last_refused_site: Option<Frame>,
    pub last_refused_stack: Option<Vec<Frame>>,
    /// Why allocated, reserved, used or the block table is unknown.
    pub unknown: BTreeMap<&'static str, &'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<Vec<BlockSummary>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub segments: Option<Vec<SegmentSummary>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Vec<Point>>,
}

/// Each value is rounded up to a power of two.
#[derive(Debug, Serialize)]
pub struct Distribution {
    pub median: u64,
    pub p99: u64,
    pub max: u64,
    /// Each bucket's upper bound and count.
    pub histogram: Vec<(u64, u64)>,
}

impl Distribution {
    fn of(histogram: &Log2Histogram) -> Option<Self> {
        let histogram: Vec<_> = histogram.buckets().collect();
        let count: u64 = histogram.iter().map(|bucket| bucket.1).sum();
        let quantile = |share: f64| {
            let mut seen = 0;
            let bucket = histogram.iter().find(|bucket| {
                seen += bucket.1;
                seen as f64 >= share * count as f64
            });
            bucket.map(|bucket| bucket.0)
        };
        Some(Self { median: quantile(0.5)?, p99: quantile(0.99)?, max: quantile(1.0)?, histogram })
    }
}

impl DeviceSummary {
    /// The peak of allocated if that is known and above zero, or else the peak of used.
    pub fn peak(&self) -> Option<u64> {
        self.peak_allocated_bytes
            .filter(|&peak| peak > 0)
            .or(self.peak_used_bytes)
            .or(self.peak_allocated_bytes)
    }

    pub(crate) fn unknown_reason(&self, measure: Measure) -> Option<&'static str> {
        self.unknown.get(measure.name()).copied()
    }

    /// Whether allocated counts driver calls, as it does where no framework has a pool.
    pub(crate) fn is_allocated_from_driver(&self) -> bool {
        self.allocated_from == Some(FROM_DRIVER)
    }
}

/// The highest values from `seconds` to the next point.
#[derive(Debug, Serialize)]
pub struct Point {
    pub seconds: f64,
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
}

/// The devices of a process: its GPUs, and then always the host.
pub fn summarize_devices(ledger: &Ledger, process: &Process, detail: Detail) -> Vec<DeviceSummary> {
    device_views(ledger, process).map(|view| view.summarize(detail)).collect()
}

impl DeviceView<'_> {
    fn summarize(&self, detail: Detail) -> DeviceSummary {
        let Account { pool, driver, .. } = self.account;
        let is_host = self.name == DeviceName::Cpu;
        let allocated = self.allocated_bytes();
        let counts = match self.allocated() {
            Reading::Tracked(counter) => self.counts(counter),
            Reading::Zero => (Some(0), Some(0)),
            Reading::Unknown(_) => (None, None),
        };
        let (reserved, used) = (self.reserved(&allocated), self.used());
        let driver_bytes = |read: fn(&TimeSeries) -> Option<u64>| match driver.bytes.current() {
            Some(_) => read(&driver.bytes),
            None => self.traced_from_load(Library::is_gpu_api).then_some(0),
        };
        let polled = pool.counts.unwrap_or_default();
        let lacks_table =
            polled.frees.is_some() && pool.table.is_none() && self.process.end().is_none();
        let reasons = [
            (Measure::Allocated, allocated.unknown_reason("its total is not known")),
            (
                Measure::Reserved,
                reserved.unknown_reason(
                    "memory from before the trace was released after the pool's last report",
                ),
            ),
            (Measure::Used, used.unknown_reason("the driver does not report this process's usage")),
            (
                Measure::Blocks,
                lacks_table.then(|| {
                    self.process.unreadable_reason().unwrap_or(PoolReadError::Inconsistent.reason())
                }),
            ),
        ];
        let from_pool = pool.is_known();
        let is_late =
            self.attached_late(if from_pool { Library::is_framework } else { Library::is_gpu_api });
        // A spike can fall between two samples, but the device held the whole pool at its peak.
        let peak_used =
            used.value(TimeSeries::peak).map(|peak| {
                peak.max(self.mapped_peak(
                    reserved.value(TimeSeries::peak).filter(|_| !is_host).unwrap_or(0),
                ))
            });
        let [allocated_bytes, reserved_bytes, used_bytes] =
            [&allocated, &reserved, &used].map(|reading| reading.value(TimeSeries::current));
        let has_history = matches!(
            self.ledger.imported_file(),
            Some(ImportedFile::Snapshot | ImportedFile::ProfilerTrace)
        );
        let traced_ooms =
            (pool.out_of_memory > 0 || self.has(Library::is_framework) || has_history)
                .then_some(pool.out_of_memory);
        let table = pool.table.as_ref();
        let blocks = self
            .block_sets()
            .into_iter()
            .filter(|it| it.is_allocated)
            .map(|it| it.attribution)
            .max_by_key(|it| it.allocations);
        let end = self.ledger.end_of(self.process);
        let average = |reading: &Reading<TimeSeries>| {
            reading.series().map_or(reading.value(TimeSeries::current), |it| it.average(end))
        };
        DeviceSummary {
            device: self.name,
            uuid: self.gpu().and_then(|gpu| self.ledger.gpus().get(usize::from(gpu))?.uuid.clone()),
            ordinal: self.ordinal,
            allocated_bytes,
            peak_allocated_bytes: allocated.value(TimeSeries::peak).or(pool.allocated.bytes.peak()),
            peak_allocated_seconds: allocated.series().and_then(TimeSeries::peak_time).map(seconds),
            reserved_bytes,
            peak_reserved_bytes: reserved.value(TimeSeries::peak),
            used_bytes,
            peak_used_bytes: peak_used,
            average_allocated_bytes: average(&allocated),
            average_used_bytes: average(&used),
            sizes_bytes: blocks.and_then(|it| Distribution::of(&it.sizes)),
            lifetimes_ns: blocks.and_then(|it| Distribution::of(&it.lifetimes)),
            allocations: counts.0,
            frees: counts.1,
            allocated_from: allocated
                .series()
                .map(|_| if from_pool { FROM_FRAMEWORK } else { FROM_DRIVER }),
            partial: allocated.series().is_some()
                && is_late
                && pool.totals_source() == TotalsSource::Summed,
            driver_bytes: driver_bytes(TimeSeries::current),
            peak_driver_bytes: driver_bytes(TimeSeries::peak),
            private_bytes: self.process.usage.private.current().filter(|_| is_host),
            peak_private_bytes: self.process.usage.private.peak().filter(|_| is_host),
            out_of_memory: traced_ooms.max(polled.out_of_memory),
            retries: polled.retries,
            cache: table.map(|(time, table)| blocks::summarize_cache(*time, table)),
            breakdown: used_bytes
                .filter(|_| !is_host)
                .map(|used| process_breakdown(self, allocated_bytes, reserved_bytes, used)),
            last_refused_bytes: pool.refused.map(|(size, _)| size).filter(|&size| size > 0),
            last_refused_site: pool.refused.and_then(|(_, stack)| site(&self.ledger.stacks, stack)),
            last_refused_stack: pool.refused.map(|(_, stack)| frames(&self.ledger.stacks, stack)),
            unknown: reasons
                .into_iter()
                .filter_map(|(measure, reason)| Some((measure.name(), reason?)))
                .collect(),
            blocks: detail.blocks.then(|| blocks::list(pool, self.level)).flatten(),
            segments: table.filter(|_| detail.blocks).map(|(_, table)| blocks::segments(table)),
            timeline: detail
                .timeline_points
                .map(|count| self.timeline([&allocated, &reserved, &used], count)),
        }
    }

    /// The allocation and free counts: the probes', or the allocator's if probes were off or lost events.
    fn counts(&self, counter: &AllocationCounter) -> (Option<u64>, Option<u64>) {
        let traced = (Some(counter.allocations), Some(counter.frees));
        match self.account.pool.counts.filter(|_| self.account.pool.is_known()) {
            Some(polled) if !counter.is_used() => (Some(polled.allocations), polled.frees),
            None if !counter.is_used() => (None, None),
            Some(polled) if self.ledger.lost_events() > 0 => {
                (traced.0.max(Some(polled.allocations)), traced.1.max(polled.frees))
            }
            _ => traced,
        }
    }

    fn timeline(&self, readings: [&Reading<TimeSeries>; 3], count: usize) -> Vec<Point> {
        let start = self.process.first_seen;
        let end = self.ledger.end_of(self.process);
        let [allocated, reserved, used] = readings.map(|reading| match reading.series() {
            Some(series) => series.history(start, end, count),
            None => vec![reading.value(TimeSeries::current); count],
        });
        let time = |index: usize| {
            start + (u128::from(end - start) * index as u128 / count as u128) as Nanos
        };
        (0..count)
            .map(|index| Point {
                seconds: seconds(time(index)),
                allocated_bytes: allocated[index],
                reserved_bytes: reserved[index],
                used_bytes: used[index],
            })
            .collect()
    }
}
