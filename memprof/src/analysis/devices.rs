//! The three numbers of one process on each device, and why any of them is unknown.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

use serde::{Serialize, Serializer};

use super::holders::{Table, frames, site};
use super::{Detail, seconds};
use crate::ledger::{Account, Gauge, Ledger, Process, Tally};
use crate::model::{Device, Frame, GpuIndex, Level, Library, Nanos};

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
    pub reserved_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub peak_used_bytes: Option<u64>,
    pub allocations: Option<u64>,
    pub frees: Option<u64>,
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
    pub last_refused_bytes: Option<u64>,
    pub last_refused_site: Option<Frame>,
    pub last_refused_stack: Option<Vec<Frame>>,
    /// For each of the three numbers that is null, the reason.
    pub unknown: BTreeMap<&'static str, &'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<Vec<Block>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Vec<Point>>,
}

#[derive(Debug, Serialize)]
pub struct Block {
    pub address: u64,
    pub size: u64,
    pub state: &'static str,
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

/// The sets of blocks whose holders are of interest. A pool's own segments are not.
pub(super) fn tables<'a>(ledger: &'a Ledger, process: &'a Process) -> Vec<Table<'a>> {
    rows(ledger, process)
        .flat_map(|row| row.tables())
        .filter(|table| table.attribution.holdings().next().is_some())
        .collect()
}

fn rows<'a>(ledger: &'a Ledger, process: &'a Process) -> impl Iterator<Item = Row<'a>> {
    let gpus = process.gpus(ledger.gpus());
    static NOTHING: LazyLock<Account> = LazyLock::new(Account::default);
    let nothing = &*NOTHING;
    let mut rows =
        vec![(DeviceName::Cpu, None, process.accounts().get(&Device::Cpu).unwrap_or(nothing))];
    for (&device, account) in process.accounts() {
        match device {
            Device::Gpu(ordinal) => {
                rows.push((
                    gpus.get(&ordinal).map_or(DeviceName::UnknownGpu, |&gpu| DeviceName::Gpu(gpu)),
                    Some(ordinal),
                    account,
                ));
            }
            Device::UnknownGpu if account.driver.is_used() || account.pool.allocated.is_used() => {
                rows.push((DeviceName::UnknownGpu, None, account));
            }
            _ => {}
        }
    }
    let only_sampled =
        process.usage.gpus.keys().filter(|gpu| !gpus.values().any(|known| known == *gpu));
    rows.extend(only_sampled.map(|&gpu| (DeviceName::Gpu(gpu), None, nothing)));
    rows.sort_by_key(|&(name, ..)| name);

    let level = ledger.session.as_ref().map_or(Level::Counters, |session| session.level);
    rows.into_iter().map(move |(name, ordinal, account)| Row {
        ledger,
        process,
        level,
        name,
        ordinal,
        account,
    })
}

/// A number that may have been followed, be known to have stayed zero, or be unknown for a reason.
enum Reading<'a, T> {
    Followed(&'a T),
    Zero,
    Unknown(&'static str),
}

impl<'a> Reading<'a, Gauge> {
    fn gauge(&self) -> Option<&'a Gauge> {
        if let Self::Followed(gauge) = self { Some(gauge) } else { None }
    }

    fn value(&self, read: fn(&Gauge) -> Option<u64>) -> Option<u64> {
        if matches!(self, Self::Zero) { Some(0) } else { self.gauge().and_then(read) }
    }

    /// `lapse` is the reason if it was followed, but is unknown at the end.
    fn reason(&self, lapse: &'static str) -> Option<&'static str> {
        match self {
            Self::Unknown(reason) => Some(reason),
            _ => self.value(Gauge::current).is_none().then_some(lapse),
        }
    }
}

struct Row<'a> {
    ledger: &'a Ledger,
    process: &'a Process,
    level: Level,
    name: DeviceName,
    ordinal: Option<u8>,
    account: &'a Account,
}

impl<'a> Row<'a> {
    fn summarize(&self, detail: Detail) -> DeviceSummary {
        let Account { pool, driver, .. } = self.account;
        let is_host = self.name == DeviceName::Cpu;
        let (allocated, counts) = match self.allocated() {
            Reading::Followed(tally) => {
                (Reading::Followed(&tally.bytes), Some((tally.allocations, tally.frees)))
            }
            Reading::Zero => (Reading::Zero, Some((0, 0))),
            Reading::Unknown(reason) => (Reading::Unknown(reason), None),
        };
        let (reserved, used) = (self.reserved(&allocated), self.used());
        let driver = match driver.bytes.current() {
            Some(_) => Reading::Followed(&driver.bytes),
            None if self.saw_all(Library::is_gpu_api) => Reading::Zero,
            None => Reading::Unknown(""),
        };
        let reasons = [
            ("allocated", allocated.reason("its total is not known")),
            (
                "reserved",
                reserved.reason(
                    "memory from before the trace was released after the pool's last report",
                ),
            ),
            ("used", used.reason("the driver does not tell this process's share")),
        ];
        let from_pool = pool.allocated.is_used();
        let is_late =
            self.is_late(if from_pool { Library::is_framework } else { Library::is_gpu_api });
        // A spike can fall between two samples, but the device held the whole pool at its peak.
        let peak_used =
            used.value(Gauge::peak).map(|peak| peak.max(reserved.value(Gauge::peak).unwrap_or(0)));
        DeviceSummary {
            device: self.name,
            uuid: self.gpu().and_then(|gpu| self.ledger.gpus().get(usize::from(gpu))?.uuid.clone()),
            ordinal: self.ordinal,
            allocated_bytes: allocated.value(Gauge::current),
            peak_allocated_bytes: allocated.value(Gauge::peak),
            peak_allocated_seconds: allocated.gauge().and_then(Gauge::peak_time).map(seconds),
            reserved_bytes: reserved.value(Gauge::current),
            peak_reserved_bytes: reserved.value(Gauge::peak),
            used_bytes: used.value(Gauge::current),
            peak_used_bytes: peak_used,
            allocations: counts.map(|(allocations, _)| allocations),
            frees: counts.map(|(_, frees)| frees),
            allocated_from: allocated
                .gauge()
                .map(|_| if from_pool { "framework" } else { "driver" }),
            partial: counts.is_some() && is_late && !pool.states_totals,
            driver_bytes: driver.value(Gauge::current),
            peak_driver_bytes: driver.value(Gauge::peak),
            private_bytes: self.process.usage.private.current().filter(|_| is_host),
            peak_private_bytes: self.process.usage.private.peak().filter(|_| is_host),
            out_of_memory: (pool.out_of_memory > 0 || self.has(Library::is_framework))
                .then_some(pool.out_of_memory),
            last_refused_bytes: pool.refused.map(|(size, _)| size),
            last_refused_site: pool.refused.and_then(|(_, stack)| site(&self.ledger.stacks, stack)),
            last_refused_stack: pool.refused.map(|(_, stack)| frames(&self.ledger.stacks, stack)),
            unknown: reasons
                .into_iter()
                .filter_map(|(number, reason)| Some((number, reason?)))
                .collect(),
            blocks: (detail.blocks && from_pool).then(|| self.blocks()),
            timeline: detail
                .timeline_points
                .map(|count| self.timeline([&allocated, &reserved, &used], count)),
        }
    }

    fn tables(&self) -> Vec<Table<'a>> {
        let Account { pool, framework_calls, library_calls, driver, .. } = self.account;
        let table =
            |attribution, is_allocated| Table { device: self.name, is_allocated, attribution };
        match self.allocated() {
            Reading::Followed(_) if pool.allocated.is_used() => {
                vec![table(&pool.tensors, true), table(library_calls, false)]
            }
            Reading::Followed(tally) => {
                let counts_libraries =
                    std::ptr::eq(tally, driver) || framework_calls.holdings().next().is_none();
                vec![table(framework_calls, true), table(library_calls, counts_libraries)]
            }
            _ => vec![table(library_calls, false)],
        }
    }

    /// A framework's pool if it spoke; otherwise the driver's calls, where they are the tensors.
    fn allocated(&self) -> Reading<'a, Tally> {
        let Account { pool, driver, stream_ordered, .. } = self.account;
        let has_framework = self.has(Library::is_framework);
        if pool.allocated.is_used() {
            return Reading::Followed(&pool.allocated);
        }
        if self.level == Level::Counters {
            return Reading::Unknown("level counters does not see allocations");
        }
        let needs_tensor_level =
            Reading::Unknown("level driver does not see inside a framework's pool");
        if self.name == DeviceName::Cpu {
            return match self.level {
                Level::Driver if has_framework => needs_tensor_level,
                _ if self.saw_all(|library| library == Library::Torch) => Reading::Zero,
                _ => Reading::Unknown("no framework reported a host tensor"),
            };
        }
        // Had the framework a pool, its hook would have fired.
        let has_no_pool = self.level == Level::Tensor && self.saw_all(Library::is_framework);
        if has_framework
            && stream_ordered.is_used()
            && (has_no_pool || stream_ordered.allocations == driver.allocations)
        {
            Reading::Followed(stream_ordered)
        } else if driver.is_used() && (!has_framework || has_no_pool) {
            Reading::Followed(driver)
        } else if !driver.is_used() && self.saw_all(Library::is_gpu_api) && self.ordinal.is_some() {
            Reading::Zero
        } else if has_framework && self.level == Level::Driver {
            needs_tensor_level
        } else {
            Reading::Unknown("no allocation was seen during the trace")
        }
    }

    fn reserved(&self, allocated: &Reading<Gauge>) -> Reading<'a, Gauge> {
        let pool = &self.account.pool;
        match allocated {
            _ if self.name == DeviceName::Cpu => {
                Reading::Unknown("host memory has no pool that memprof sees")
            }
            Reading::Unknown(reason) => Reading::Unknown(reason),
            Reading::Zero if self.has(Library::is_framework) => Reading::Zero,
            _ if !pool.allocated.is_used() => Reading::Unknown("no framework keeps a pool here"),
            _ if pool.reserved.peak().is_none() => {
                Reading::Unknown("the pool took its memory before the trace")
            }
            _ => Reading::Followed(&pool.reserved),
        }
    }

    fn used(&self) -> Reading<'a, Gauge> {
        let usage = &self.process.usage;
        match self.name {
            DeviceName::Cpu if usage.resident.current().is_some() => {
                Reading::Followed(&usage.resident)
            }
            DeviceName::Cpu => Reading::Unknown("the process ended before it was sampled"),
            _ if self.ledger.gpus().is_empty() => {
                Reading::Unknown("this node has no GPU counters; `memprof info` says why")
            }
            _ => self.gpu().and_then(|gpu| usage.gpus.get(&gpu)).map_or(
                Reading::Unknown("the driver never listed the process here"),
                Reading::Followed,
            ),
        }
    }

    fn blocks(&self) -> Vec<Block> {
        let mut blocks: Vec<_> = self
            .account
            .pool
            .tensors
            .blocks()
            .map(|(address, size)| Block { address, size, state: "active_allocated" })
            .collect();
        blocks.sort_by_key(|block| block.address);
        blocks
    }

    fn timeline(&self, readings: [&Reading<Gauge>; 3], count: usize) -> Vec<Point> {
        let start = self.process.first_seen;
        let end = self.process.end().unwrap_or(self.ledger.duration).max(start);
        let [allocated, reserved, used] = readings.map(|reading| match reading.gauge() {
            Some(gauge) => gauge.history(start, end, count),
            None => vec![reading.value(Gauge::current); count],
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

    fn gpu(&self) -> Option<GpuIndex> {
        if let DeviceName::Gpu(gpu) = self.name { Some(gpu) } else { None }
    }

    fn has(&self, kind: fn(Library) -> bool) -> bool {
        self.process.libraries.iter().any(|probed| kind(probed.library))
    }

    fn is_late(&self, kind: fn(Library) -> bool) -> bool {
        self.process.libraries.iter().any(|probed| kind(probed.library) && probed.late)
    }

    /// Probes were on such a library from the moment it was loaded.
    fn saw_all(&self, kind: fn(Library) -> bool) -> bool {
        self.has(kind) && !self.is_late(kind)
    }
}
