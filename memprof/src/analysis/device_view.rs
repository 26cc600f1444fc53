//! One process on one device: where its allocated, reserved and used bytes come from, or why they
//! are unknown.

use std::sync::LazyLock;

use super::device_name::DeviceName;
use super::harness::Harness;
use crate::ledger::{
    Account, AllocationCounter, Attribution, Ledger, OomOutcome, Process, TimeSeries,
};
use crate::model::{Device, GpuIndex, Level, Library, total};

const NOT_IMPORTED: &str = "the imported file does not have it";
/// Stands in for a GPU whose size a file lacks, so that a small job's slack is no finding.
const SMALL_GPU_BYTES: u64 = 8 << 30;

/// One process on one device.
pub(super) struct DeviceView<'a> {
    pub ledger: &'a Ledger,
    pub process: &'a Process,
    pub level: Level,
    pub name: DeviceName,
    pub ordinal: Option<u8>,
    pub account: &'a Account,
}

/// A set of blocks that are attributed to their call sites.
#[derive(Clone, Copy)]
pub(super) struct BlockSet<'a> {
    pub device: DeviceName,
    /// True if the blocks count as allocated, and false for driver allocations outside the pool.
    pub is_allocated: bool,
    pub attribution: &'a Attribution,
}

/// A value that was tracked, is known to have stayed zero, or is unknown for the given reason.
pub(super) enum Reading<'a, T> {
    Tracked(&'a T),
    Zero,
    Unknown(&'static str),
}

impl<'a> Reading<'a, TimeSeries> {
    pub fn series(&self) -> Option<&'a TimeSeries> {
        if let Self::Tracked(series) = self { Some(series) } else { None }
    }

    pub fn value(&self, read: fn(&TimeSeries) -> Option<u64>) -> Option<u64> {
        if matches!(self, Self::Zero) { Some(0) } else { self.series().and_then(read) }
    }

    /// Why the final value is unknown, if it is. `if_tracked` is the reason for a tracked series.
    pub fn unknown_reason(&self, if_tracked: &'static str) -> Option<&'static str> {
        match self {
            Self::Unknown(reason) => Some(reason),
            _ => self.value(TimeSeries::current).is_none().then_some(if_tracked),
        }
    }
}

/// The devices of a process: its GPUs, and then always the host.
pub(super) fn device_views<'a>(
    ledger: &'a Ledger,
    process: &'a Process,
) -> impl Iterator<Item = DeviceView<'a>> {
    static EMPTY: LazyLock<Account> = LazyLock::new(Account::default);
    let (gpus, empty) = (process.gpus(ledger.gpus()), &*EMPTY);
    let mut devices =
        vec![(DeviceName::Cpu, None, process.accounts().get(&Device::Cpu).unwrap_or(empty))];
    for (&device, account) in process.accounts() {
        match device {
            Device::Gpu(ordinal) => {
                devices.push((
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
                devices.push((DeviceName::UnknownGpu, None, account));
            }
            _ => {}
        }
    }
    let only_sampled =
        process.usage.gpus.keys().filter(|gpu| !gpus.values().any(|known| known == *gpu));
    devices.extend(only_sampled.map(|&gpu| (DeviceName::Gpu(gpu), None, empty)));
    devices.sort_by_key(|&(name, ..)| name);

    let level = ledger.level_of(process);
    devices.into_iter().map(move |(name, ordinal, account)| DeviceView {
        ledger,
        process,
        level,
        name,
        ordinal,
        account,
    })
}

/// A process's block sets that have had an allocation, on all its devices.
pub(super) fn used_block_sets<'a>(ledger: &'a Ledger, process: &'a Process) -> Vec<BlockSet<'a>> {
    device_views(ledger, process)
        .flat_map(|view| view.block_sets())
        .filter(|set| set.attribution.entries().next().is_some())
        .collect()
}

/// The node's name for each device of a process.
pub fn device_names(ledger: &Ledger, process: &Process) -> Vec<(Device, DeviceName)> {
    device_views(ledger, process).map(|view| (view.device(), view.name)).collect()
}

/// Each of a process's block sets, with its device and whether it counts as allocated.
pub fn block_sets<'a>(
    ledger: &'a Ledger,
    process: &'a Process,
) -> Vec<(DeviceName, bool, &'a Attribution)> {
    let sets = used_block_sets(ledger, process).into_iter();
    sets.map(|set| (set.device, set.is_allocated, set.attribution)).collect()
}

impl<'a> DeviceView<'a> {
    /// A pool's segments are left out, because the tensors in them have call sites of their own.
    pub fn block_sets(&self) -> Vec<BlockSet<'a>> {
        let Account { pool, framework_calls, library_calls, driver, .. } = self.account;
        let set =
            |attribution, is_allocated| BlockSet { device: self.name, is_allocated, attribution };
        match self.allocated() {
            Reading::Tracked(_) if pool.is_known() => {
                vec![set(&pool.tensors, true), set(library_calls, false)]
            }
            Reading::Tracked(counter) => {
                let counts_libraries =
                    std::ptr::eq(counter, driver) || framework_calls.entries().next().is_none();
                vec![set(framework_calls, true), set(library_calls, counts_libraries)]
            }
            _ => vec![set(library_calls, false)],
        }
    }

    /// The framework's pool if it reported anything, or else the driver calls that stand for tensors.
    pub fn allocated(&self) -> Reading<'a, AllocationCounter> {
        let Account { pool, driver, stream_ordered, .. } = self.account;
        let has_framework = self.has(Library::is_framework);
        if pool.is_known() {
            return Reading::Tracked(&pool.allocated);
        }
        let Process { framework, obstacle: read_error, .. } = *self.process;
        let is_host = self.name == DeviceName::Cpu;
        if !is_host && (framework, read_error) == (Some(Library::Torch), None) {
            return Reading::Zero;
        }
        if self.ledger.is_imported() {
            return Reading::Unknown(NOT_IMPORTED);
        }
        let read_error_or = |otherwise| {
            let applies = !is_host || framework != Some(Library::Torch);
            Reading::Unknown(
                self.process.unreadable_reason().filter(|_| applies).unwrap_or(otherwise),
            )
        };
        let needs_tensor_level = read_error_or("these tensors are traced only at level tensor");
        if self.level == Level::Counters {
            return if is_host {
                needs_tensor_level
            } else {
                read_error_or(if self.ledger.lacks_ebpf() {
                    "no framework has a pool on this device, and its driver calls need eBPF; add --sudo"
                } else {
                    "no framework has a pool on this device, and level counters traces no driver calls"
                })
            };
        }
        let unseen = |reason| {
            let has_gap = self.ledger.has_gap_in(self.process);
            Reading::Unknown(if has_gap {
                "no allocation was seen, but the trace has a gap"
            } else {
                reason
            })
        };
        if is_host {
            return match self.level {
                Level::Driver if has_framework => needs_tensor_level,
                _ if self.traced_from_load(|library| library == Library::Torch) => Reading::Zero,
                _ => unseen("no framework reported a host tensor"),
            };
        }
        // If the framework had a pool, its hook would have fired.
        let has_no_pool = self.level == Level::Tensor
            && has_framework
            && !self.attached_late(Library::is_framework);
        if has_framework
            && stream_ordered.is_used()
            && (has_no_pool || stream_ordered.allocations == driver.allocations)
        {
            Reading::Tracked(stream_ordered)
        } else if driver.is_used() && (!has_framework || has_no_pool) {
            Reading::Tracked(driver)
        } else if !driver.is_used()
            && self.traced_from_load(Library::is_gpu_api)
            && self.ordinal.is_some()
        {
            Reading::Zero
        } else if has_framework && self.level == Level::Driver {
            needs_tensor_level
        } else {
            unseen("no allocation was seen during the trace")
        }
    }

    pub fn allocated_bytes(&self) -> Reading<'a, TimeSeries> {
        match self.allocated() {
            Reading::Tracked(counter) => Reading::Tracked(&counter.bytes),
            Reading::Zero => Reading::Zero,
            Reading::Unknown(reason) => Reading::Unknown(reason),
        }
    }

    pub fn reserved(&self, allocated: &Reading<TimeSeries>) -> Reading<'a, TimeSeries> {
        let pool = &self.account.pool;
        let is_polled = pool.totals_source().is_polled();
        match allocated {
            _ if is_polled && pool.reserved.current().is_some() => Reading::Tracked(&pool.reserved),
            _ if self.name == DeviceName::Cpu => {
                Reading::Unknown("memprof traces no pool in host memory")
            }
            Reading::Unknown(reason) => Reading::Unknown(reason),
            Reading::Zero
                if self.has(Library::is_framework) || self.process.framework.is_some() =>
            {
                Reading::Zero
            }
            _ if !pool.is_known() => Reading::Unknown("no framework has a pool on this device"),
            _ if is_polled && pool.reserved.peak().is_none() => {
                Reading::Unknown("the pool does not report its size")
            }
            _ if pool.reserved.peak().is_none() => {
                Reading::Unknown("the pool reserved its memory before the trace")
            }
            _ => Reading::Tracked(&pool.reserved),
        }
    }

    pub fn used(&self) -> Reading<'a, TimeSeries> {
        let usage = &self.process.usage;
        match self.name {
            DeviceName::Cpu if usage.resident.current().is_some() => {
                Reading::Tracked(&usage.resident)
            }
            name if (usage.gpus.is_empty() || name == DeviceName::Cpu)
                && self.ledger.is_imported() =>
            {
                Reading::Unknown(NOT_IMPORTED)
            }
            DeviceName::Cpu => Reading::Unknown("the process ended before it was sampled"),
            _ if self.ledger.gpus().is_empty() => {
                Reading::Unknown("this node has no GPU counters; `memprof info` says why")
            }
            _ => self.gpu().and_then(|gpu| usage.gpus.get(&gpu)).map_or(
                Reading::Unknown("the driver never listed the process on this GPU"),
                Reading::Tracked,
            ),
        }
    }

    pub fn gpu(&self) -> Option<GpuIndex> {
        if let DeviceName::Gpu(gpu) = self.name { Some(gpu) } else { None }
    }

    /// The device in the process's own numbering.
    pub fn device(&self) -> Device {
        match (self.name, self.ordinal) {
            (DeviceName::Cpu, _) => Device::Cpu,
            (_, Some(ordinal)) => Device::Gpu(ordinal),
            (_, None) => Device::UnknownGpu,
        }
    }

    /// The device's total memory.
    pub fn capacity(&self) -> Option<u64> {
        let gpus = self.ledger.gpus();
        match self.name {
            DeviceName::Gpu(gpu) => gpus.get(usize::from(gpu))?.total_bytes,
            DeviceName::UnknownGpu => gpus.iter().filter_map(|gpu| gpu.total_bytes).max(),
            DeviceName::Cpu => self.ledger.session.as_ref()?.host_total_bytes,
        }
        .filter(|&bytes| bytes > 0)
    }

    pub fn has_unified_memory(&self) -> bool {
        self.gpu().is_some_and(|gpu| self.ledger.has_unified_memory(gpu))
    }

    /// `bytes` as a fraction of the capacity or, if that is unknown, of the process's peak.
    pub fn share(&self, bytes: u64) -> f64 {
        let Account { pool, driver, .. } = self.account;
        let peak = pool.reserved.peak().max(pool.allocated.bytes.peak()).max(driver.bytes.peak());
        let is_roomy = self.ledger.imported_file().is_some() && pool.out_of_memory == 0;
        let peak = peak.max(is_roomy.then_some(SMALL_GPU_BYTES));
        bytes as f64 / self.capacity().or(peak).unwrap_or(0).max(1) as f64
    }

    /// The pool's idle cache: reserved minus allocated.
    pub fn idle(&self) -> Option<u64> {
        let (allocated, reserved) = self.mapped_totals();
        Some(reserved?.saturating_sub(allocated?))
    }

    /// How many more bytes the process could allocate at its end, including its own idle cache.
    pub fn headroom(&self) -> Option<u64> {
        let taken = match self.gpu().map(|gpu| self.ledger.cards.at_the_end(gpu)) {
            Some(Some((_, snapshot))) => total([snapshot.used?, snapshot.reserved.unwrap_or(0)]),
            Some(None) => self
                .used()
                .value(TimeSeries::current)
                .or(self.account.pool.reserved.current())
                .or(self.allocated_bytes().value(TimeSeries::current))?,
            None => self.ledger.node.resident.peak()?,
        };
        Some(self.capacity()?.saturating_sub(taken).saturating_add(self.idle().unwrap_or(0)))
    }

    /// Whether a request on this device failed, and the job did not recover.
    pub fn has_run_out(&self) -> bool {
        let process = self.process;
        let mut own = process.incidents.kept.iter().filter(|it| it.request.device == self.device());
        own.any(|it| process.oom_outcome(it) != OomOutcome::Recovered)
            || self.name == DeviceName::Cpu
                && process.oom_kill.is_some()
                && !process.has_torn_down()
    }

    /// Whether the job trains, even if it died before its first backward pass.
    pub fn trains(&self) -> bool {
        let mut heaps = self.process.heap.walks.iter().flat_map(|it| &it.devices);
        let failed = self.process.incidents.kept.last().map(|it| it.request.stack);
        let harness = || Harness::of(&self.ledger.stacks, failed?);
        self.process.training.has_backward()
            || heaps.any(|it| !it.trained.is_empty())
            || harness().is_some_and(Harness::is_training)
    }

    /// Whether a library of this kind is probed.
    pub fn has(&self, kind: fn(Library) -> bool) -> bool {
        self.process.libraries.iter().any(|probed| kind(probed.library))
    }

    /// Whether a library of this kind was already loaded when its probes were attached.
    pub fn attached_late(&self, kind: fn(Library) -> bool) -> bool {
        self.process.libraries.iter().any(|probed| kind(probed.library) && probed.late)
    }

    /// Whether the libraries of this kind were probed from the moment they were loaded, with no gap.
    pub fn traced_from_load(&self, kind: fn(Library) -> bool) -> bool {
        self.has(kind) && !self.attached_late(kind) && !self.ledger.has_gap_in(self.process)
    }
}
