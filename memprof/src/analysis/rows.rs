//! One process on one device: where each of its three numbers comes from, or why it is unknown.

use std::sync::LazyLock;

use super::DeviceName;
use super::holders::Table;
use crate::ledger::{Account, AllocationCounter, Ledger, Process, TimeSeries};
use crate::model::{Device, GpuIndex, Level, Library, total};

const NOT_IMPORTED: &str = "the imported file does not have it";

/// The sets of blocks whose holders are of interest. A pool's own segments are not.
pub(super) fn tables<'a>(ledger: &'a Ledger, process: &'a Process) -> Vec<Table<'a>> {
    rows(ledger, process)
        .flat_map(|row| row.tables())
        .filter(|table| table.attribution.holdings().next().is_some())
        .collect()
}

/// GPUs first, and the host always.
pub(super) fn rows<'a>(
    ledger: &'a Ledger,
    process: &'a Process,
) -> impl Iterator<Item = DeviceView<'a>> {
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
            Device::UnknownGpu
                if account.driver.is_used()
                    || account.pool.allocated.is_used()
                    || process.incidents.kept.iter().any(|it| it.request.device == device) =>
            {
                rows.push((DeviceName::UnknownGpu, None, account));
            }
            _ => {}
        }
    }
    let only_sampled =
        process.usage.gpus.keys().filter(|gpu| !gpus.values().any(|known| known == *gpu));
    rows.extend(only_sampled.map(|&gpu| (DeviceName::Gpu(gpu), None, nothing)));
    rows.sort_by_key(|&(name, ..)| name);

    let level = ledger.level();
    rows.into_iter().map(move |(name, ordinal, account)| DeviceView {
        ledger,
        process,
        level,
        name,
        ordinal,
        account,
    })
}

/// A number that may have been followed, be known to have stayed zero, or be unknown for a reason.
pub(super) enum Reading<'a, T> {
    Followed(&'a T),
    Zero,
    Unknown(&'static str),
}

impl<'a> Reading<'a, TimeSeries> {
    pub fn gauge(&self) -> Option<&'a TimeSeries> {
        if let Self::Followed(gauge) = self { Some(gauge) } else { None }
    }

    pub fn value(&self, read: fn(&TimeSeries) -> Option<u64>) -> Option<u64> {
        if matches!(self, Self::Zero) { Some(0) } else { self.gauge().and_then(read) }
    }

    /// `lapse` is the reason if it was followed, but is unknown at the end.
    pub fn reason(&self, lapse: &'static str) -> Option<&'static str> {
        match self {
            Self::Unknown(reason) => Some(reason),
            _ => self.value(TimeSeries::current).is_none().then_some(lapse),
        }
    }
}

pub(super) struct DeviceView<'a> {
    pub ledger: &'a Ledger,
    pub process: &'a Process,
    pub level: Level,
    pub name: DeviceName,
    pub ordinal: Option<u8>,
    pub account: &'a Account,
}

impl<'a> DeviceView<'a> {
    pub fn tables(&self) -> Vec<Table<'a>> {
        let Account { pool, framework_calls, library_calls, driver, .. } = self.account;
        let table =
            |attribution, is_allocated| Table { device: self.name, is_allocated, attribution };
        match self.allocated() {
            Reading::Followed(_) if pool.is_known() => {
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
    pub fn allocated(&self) -> Reading<'a, AllocationCounter> {
        let Account { pool, driver, stream_ordered, .. } = self.account;
        let has_framework = self.has(Library::is_framework);
        if pool.is_known() {
            return Reading::Followed(&pool.allocated);
        }
        let Process { framework, obstacle, .. } = *self.process;
        let is_host = self.name == DeviceName::Cpu;
        if !is_host && (framework, obstacle) == (Some(Library::Torch), None) {
            return Reading::Zero;
        }
        if self.ledger.is_imported() {
            return Reading::Unknown(NOT_IMPORTED);
        }
        let unread = |otherwise| {
            let obstacle = obstacle.filter(|_| !is_host || framework != Some(Library::Torch));
            Reading::Unknown(obstacle.map_or(otherwise, |obstacle| obstacle.reason()))
        };
        let needs_tensor_level = unread("only level tensor sees these tensors");
        if self.level == Level::Counters {
            return if is_host {
                needs_tensor_level
            } else {
                unread("no framework keeps a pool here, and level counters sees no calls")
            };
        }
        if is_host {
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

    pub fn reserved(&self, allocated: &Reading<TimeSeries>) -> Reading<'a, TimeSeries> {
        let pool = &self.account.pool;
        match allocated {
            _ if pool.is_polled && pool.reserved.current().is_some() => {
                Reading::Followed(&pool.reserved)
            }
            _ if self.name == DeviceName::Cpu => {
                Reading::Unknown("host memory has no pool that memprof sees")
            }
            Reading::Unknown(reason) => Reading::Unknown(reason),
            Reading::Zero
                if self.has(Library::is_framework) || self.process.framework.is_some() =>
            {
                Reading::Zero
            }
            _ if !pool.is_known() => Reading::Unknown("no framework keeps a pool here"),
            _ if pool.is_polled && pool.reserved.peak().is_none() => {
                Reading::Unknown("the pool does not tell its size")
            }
            _ if pool.reserved.peak().is_none() => {
                Reading::Unknown("the pool took its memory before the trace")
            }
            _ => Reading::Followed(&pool.reserved),
        }
    }

    pub fn used(&self) -> Reading<'a, TimeSeries> {
        let usage = &self.process.usage;
        match self.name {
            DeviceName::Cpu if usage.resident.current().is_some() => {
                Reading::Followed(&usage.resident)
            }
            _ if usage.gpus.is_empty() && self.ledger.is_imported() => {
                Reading::Unknown(NOT_IMPORTED)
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

    pub fn gpu(&self) -> Option<GpuIndex> {
        if let DeviceName::Gpu(gpu) = self.name { Some(gpu) } else { None }
    }

    /// In the process's own numbering.
    pub fn device(&self) -> Device {
        match (self.name, self.ordinal) {
            (DeviceName::Cpu, _) => Device::Cpu,
            (_, Some(ordinal)) => Device::Gpu(ordinal),
            (_, None) => Device::UnknownGpu,
        }
    }

    /// All the memory that the device has.
    pub fn capacity(&self) -> Option<u64> {
        let gpus = self.ledger.gpus();
        match self.name {
            DeviceName::Gpu(gpu) => gpus.get(usize::from(gpu))?.total_bytes,
            DeviceName::UnknownGpu => gpus.iter().filter_map(|gpu| gpu.total_bytes).max(),
            DeviceName::Cpu => self.ledger.session.as_ref()?.host_total_bytes,
        }
        .filter(|&bytes| bytes > 0)
    }

    /// Of the device or, where its size is not known, of the most that the process held.
    pub fn share(&self, bytes: u64) -> f64 {
        let pool = &self.account.pool;
        let held = pool
            .reserved
            .peak()
            .max(pool.allocated.bytes.peak())
            .max(self.account.driver.bytes.peak());
        bytes as f64 / self.capacity().or(held).unwrap_or(0).max(1) as f64
    }

    pub fn allocated_bytes(&self) -> Reading<'a, TimeSeries> {
        match self.allocated() {
            Reading::Followed(tally) => Reading::Followed(&tally.bytes),
            Reading::Zero => Reading::Zero,
            Reading::Unknown(reason) => Reading::Unknown(reason),
        }
    }

    /// What the pool holds and no tensor does.
    pub fn idle(&self) -> Option<u64> {
        let pool = &self.account.pool;
        Some(pool.reserved.current()?.saturating_sub(pool.allocated.bytes.current()?))
    }

    /// How much more the process could get at its end, its own idle cache included.
    pub fn room(&self) -> Option<u64> {
        let node = &self.ledger.node;
        let taken = match self.gpu().map(|gpu| (gpu, self.ledger.cards.at_the_end(gpu))) {
            Some((_, Some((_, card)))) => total([card.used?, card.reserved.unwrap_or(0)]),
            Some(_) => self
                .used()
                .value(TimeSeries::current)
                .or(self.account.pool.reserved.current())
                .or(self.allocated_bytes().value(TimeSeries::current))?,
            None => node.resident.peak()?,
        };
        Some(self.capacity()?.saturating_sub(taken).saturating_add(self.idle().unwrap_or(0)))
    }

    pub fn has(&self, kind: fn(Library) -> bool) -> bool {
        self.process.libraries.iter().any(|probed| kind(probed.library))
    }

    pub fn is_late(&self, kind: fn(Library) -> bool) -> bool {
        self.process.libraries.iter().any(|probed| kind(probed.library) && probed.late)
    }

    /// Probes were on such a library from the moment it was loaded.
    pub fn saw_all(&self, kind: fn(Library) -> bool) -> bool {
        self.has(kind) && !self.is_late(kind)
    }
}

/// The node's name for each device of a process.
pub fn device_names(ledger: &Ledger, process: &Process) -> Vec<(Device, DeviceName)> {
    rows(ledger, process).map(|row| (row.device(), row.name)).collect()
}

/// Each of a process's sets of blocks, with its device and whether allocated counts it.
pub fn block_sets<'a>(
    ledger: &'a Ledger,
    process: &'a Process,
) -> Vec<(DeviceName, bool, &'a crate::ledger::Attribution)> {
    tables(ledger, process)
        .into_iter()
        .map(|it| (it.device, it.is_allocated, it.attribution))
        .collect()
}
