//! The three numbers of one process on each device, and why any of them is unknown.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Serialize, Serializer};

use super::blocks::{self, BlockSummary, CacheSummary, SegmentSummary};
use super::breakdown::{Breakdown, break_down};
use super::holders::{frames, site};
use super::rows::{DeviceView, Reading, rows};
use super::{Detail, seconds};
use crate::ledger::{Account, AllocationCounter, Ledger, Process, TimeSeries};
use crate::model::{Frame, GpuIndex, Library, Nanos, PoolReadError};

/// A device in the node's numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceName {
    Gpu(GpuIndex),
    UnknownGpu,
    Cpu,
}

impl fmt::Display for DeviceName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gpu(index) => formatter.pad(&format!("gpu:{index}")),
            Self::UnknownGpu => formatter.pad("gpu:?"),
            Self::Cpu => formatter.pad("cpu"),
        }
    }
}

impl Serialize for DeviceName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Debug, Serialize)]
pub struct DeviceSummary {
    pub device: DeviceName,
    pub uuid: Option<String>,
    /// The process's own number for it, as in `cuda:0`.
    pub ordinal: Option<u8>,
    pub allocated_bytes: Option<u64>,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_allocated_seconds: Option<f64>,
    /// Weighted by time.
    pub average_allocated_bytes: Option<u64>,
    pub average_used_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub peak_used_bytes: Option<u64>,
    pub allocations: Option<u64>,
    pub frees: Option<u64>,
    /// Of the allocations that were seen, and of those the ones that were freed.
    pub sizes_bytes: Option<Distribution>,
    pub lifetimes_ns: Option<Distribution>,
    /// "framework" or "driver".
    pub allocated_from: Option<&'static str>,
    /// Allocated and reserved leave out what is older than the trace.
    pub partial: bool,
    /// All that the traced CUDA or HIP calls hold, a pool's segments included. On the host, that
    /// is pinned memory.
    pub driver_bytes: Option<u64>,
    pub peak_driver_bytes: Option<u64>,
    pub private_bytes: Option<u64>,
    pub peak_private_bytes: Option<u64>,
    pub out_of_memory: Option<u64>,
    /// How often the allocator emptied its cache to get memory.
    pub retries: Option<u64>,
    pub cache: Option<CacheSummary>,
    pub breakdown: Option<Breakdown>,
    pub last_refused_bytes: Option<u64>,
    pub last_refused_site: Option<Frame>,
    pub last_refused_stack: Option<Vec<Frame>>,
    /// For each of the three numbers that is null, the reason.
    pub unknown: BTreeMap<&'static str, &'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<Vec<BlockSummary>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub segments: Option<Vec<SegmentSummary>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Vec<Point>>,
}

/// Each figure is the power of two at or above it.
#[derive(Debug, Serialize)]
pub struct Distribution {
    pub median: u64,
    pub p99: u64,
    pub max: u64,
    /// Each is an upper bound and a count.
    pub histogram: Vec<(u64, u64)>,
}

impl Distribution {
    fn of(spread: &crate::ledger::Log2Histogram) -> Option<Self> {
        let histogram: Vec<_> = spread.classes().collect();
        let count: u64 = histogram.iter().map(|class| class.1).sum();
        let at = |share: f64| {
            let mut seen = 0;
            histogram
                .iter()
                .find(|class| {
                    seen += class.1;
                    seen as f64 >= share * count as f64
                })
                .map(|class| class.0)
        };
        Some(Self { median: at(0.5)?, p99: at(0.99)?, max: at(1.0)?, histogram })
    }
}

impl DeviceSummary {
    /// Of allocated where that is known and not nothing, else of used.
    pub fn peak(&self) -> Option<u64> {
        self.peak_allocated_bytes
            .filter(|&peak| peak > 0)
            .or(self.peak_used_bytes)
            .or(self.peak_allocated_bytes)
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

/// GPUs first, and the host always.
pub fn summarize_devices(ledger: &Ledger, process: &Process, detail: Detail) -> Vec<DeviceSummary> {
    rows(ledger, process).map(|row| row.summarize(detail)).collect()
}

impl DeviceView<'_> {
    fn summarize(&self, detail: Detail) -> DeviceSummary {
        let Account { pool, driver, .. } = self.account;
        let is_host = self.name == DeviceName::Cpu;
        let allocated = self.allocated_bytes();
        let counts = match self.allocated() {
            Reading::Followed(tally) => self.counts(tally),
            Reading::Zero => (Some(0), Some(0)),
            Reading::Unknown(_) => (None, None),
        };
        let (reserved, used) = (self.reserved(&allocated), self.used());
        let driver = match driver.bytes.current() {
            Some(_) => Reading::Followed(&driver.bytes),
            None if self.saw_all(Library::is_gpu_api) => Reading::Zero,
            None => Reading::Unknown(""),
        };
        let own = pool.counts.unwrap_or_default();
        let lacks_table =
            own.frees.is_some() && pool.table.is_none() && self.process.end().is_none();
        let reasons = [
            ("allocated", allocated.reason("its total is not known")),
            (
                "reserved",
                reserved.reason(
                    "memory from before the trace was released after the pool's last report",
                ),
            ),
            ("used", used.reason("the driver does not tell this process's share")),
            ("blocks", lacks_table.then_some(PoolReadError::Inconsistent.reason())),
        ];
        let from_pool = pool.is_known();
        let is_late =
            self.is_late(if from_pool { Library::is_framework } else { Library::is_gpu_api });
        // A spike can fall between two samples, but the device held the whole pool at its peak.
        let peak_used = used.value(TimeSeries::peak).map(|peak| {
            peak.max(reserved.value(TimeSeries::peak).filter(|_| !is_host).unwrap_or(0))
        });
        let [allocated_bytes, reserved_bytes, used_bytes] =
            [&allocated, &reserved, &used].map(|reading| reading.value(TimeSeries::current));
        let hooked_failures = (pool.out_of_memory > 0 || self.has(Library::is_framework))
            .then_some(pool.out_of_memory);
        let table = pool.table.as_ref();
        let blocks = self
            .tables()
            .into_iter()
            .filter(|it| it.is_allocated)
            .map(|it| it.attribution)
            .max_by_key(|it| it.allocations);
        let end = self.ledger.end_of(self.process);
        let average = |reading: &Reading<TimeSeries>| {
            reading.gauge().map_or(reading.value(TimeSeries::current), |it| it.average(end))
        };
        DeviceSummary {
            device: self.name,
            uuid: self.gpu().and_then(|gpu| self.ledger.gpus().get(usize::from(gpu))?.uuid.clone()),
            ordinal: self.ordinal,
            allocated_bytes,
            peak_allocated_bytes: allocated.value(TimeSeries::peak).or(pool.allocated.bytes.peak()),
            peak_allocated_seconds: allocated.gauge().and_then(TimeSeries::peak_time).map(seconds),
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
                .gauge()
                .map(|_| if from_pool { "framework" } else { "driver" }),
            partial: allocated.gauge().is_some()
                && is_late
                && !pool.states_totals
                && !pool.is_polled,
            driver_bytes: driver.value(TimeSeries::current),
            peak_driver_bytes: driver.value(TimeSeries::peak),
            private_bytes: self.process.usage.private.current().filter(|_| is_host),
            peak_private_bytes: self.process.usage.private.peak().filter(|_| is_host),
            out_of_memory: hooked_failures.max(own.out_of_memory),
            retries: own.retries,
            cache: table.map(|(time, table)| blocks::summarize_cache(*time, table)),
            breakdown: used_bytes
                .filter(|_| !is_host)
                .map(|used| break_down(self, allocated_bytes, reserved_bytes, used)),
            last_refused_bytes: pool.refused.map(|(size, _)| size).filter(|&size| size > 0),
            last_refused_site: pool.refused.and_then(|(_, stack)| site(&self.ledger.stacks, stack)),
            last_refused_stack: pool.refused.map(|(_, stack)| frames(&self.ledger.stacks, stack)),
            unknown: reasons
                .into_iter()
                .filter_map(|(number, reason)| Some((number, reason?)))
                .collect(),
            blocks: detail.blocks.then(|| blocks::list(pool, self.level)).flatten(),
            segments: table.filter(|_| detail.blocks).map(|(_, table)| blocks::segments(table)),
            timeline: detail
                .timeline_points
                .map(|count| self.timeline([&allocated, &reserved, &used], count)),
        }
    }

    /// Of allocations and of frees. The hooks count them, unless they were off or some were lost.
    fn counts(&self, tally: &AllocationCounter) -> (Option<u64>, Option<u64>) {
        let hooked = (Some(tally.allocations), Some(tally.frees));
        match self.account.pool.counts.filter(|_| self.account.pool.is_known()) {
            Some(own) if !tally.is_used() => (Some(own.allocations), own.frees),
            None if !tally.is_used() => (None, None),
            Some(own) if self.ledger.lost_events() > 0 => {
                (hooked.0.max(Some(own.allocations)), hooked.1.max(own.frees))
            }
            _ => hooked,
        }
    }

    fn timeline(&self, readings: [&Reading<TimeSeries>; 3], count: usize) -> Vec<Point> {
        let start = self.process.first_seen;
        let end = self.ledger.end_of(self.process);
        let [allocated, reserved, used] = readings.map(|reading| match reading.gauge() {
            Some(gauge) => gauge.history(start, end, count),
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
