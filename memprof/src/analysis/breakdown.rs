//! Breaks a GPU's memory down by process, and a process's by owner.

use std::collections::BTreeMap;

use serde::Serialize;

use super::device_view::DeviceView;
use super::units::seconds;
use crate::ledger::{AllocationSite, Ledger};
use crate::model::{GpuProcess, GpuSnapshot, Nanos, total};

/// One process's memory: used = tensors + idle cache + libraries - managed + rest. What a
/// sleeping pool has unmapped is left out.
#[derive(Clone, Debug, Serialize)]
pub struct Breakdown {
    pub tensors_bytes: Option<u64>,
    pub idle_cache_bytes: Option<u64>,
    /// The libraries' own allocations, largest first. Only probes see them.
    pub libraries: Vec<LibraryShare>,
    /// Managed memory counts in the fields above, but not in used.
    pub managed_bytes: u64,
    /// The context, and all that is unknown or untraced. A lagging counter can make it negative.
    pub rest_bytes: i64,
}

#[derive(Clone, Debug, Serialize)]
pub struct LibraryShare {
    pub name: String,
    pub bytes: u64,
}

/// One GPU's memory: total = free + reserved by the driver + processes + rest.
#[derive(Clone, Debug, Serialize)]
pub struct GpuBreakdown {
    pub seconds: f64,
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// Null if the driver counts its own memory as used, which puts it in the rest.
    pub driver_reserved_bytes: Option<u64>,
    /// All processes on the GPU, traced or not, largest first.
    pub processes: Vec<ProcessShare>,
    /// The memory of processes that the driver does not list, or lists without their usage.
    pub rest_bytes: i64,
}

#[derive(Clone, Debug, Serialize)]
pub struct ProcessShare {
    pub pid: u32,
    pub title: String,
    pub used_bytes: Option<u64>,
}

impl From<&GpuProcess> for ProcessShare {
    fn from(process: &GpuProcess) -> Self {
        Self { pid: process.pid, title: process.title.clone(), used_bytes: process.used }
    }
}

pub(super) fn process_breakdown(
    view: &DeviceView,
    allocated: Option<u64>,
    reserved: Option<u64>,
    used: u64,
) -> Breakdown {
    let sets = view.block_sets().into_iter().filter(|set| !set.is_allocated);
    let sites = sets.flat_map(|set| set.attribution.sites());
    let libraries = library_shares(sites.map(|(site, stats)| (site, stats.live)));
    let unmapped = view.unmapped();
    let allocated = allocated.map(|bytes| bytes.saturating_sub(unmapped.allocated));
    let reserved = reserved.map(|bytes| bytes.saturating_sub(unmapped.reserved));
    let idle_cache_bytes = reserved.zip(allocated).map(|(pool, live)| pool.saturating_sub(live));
    let parts =
        allocated.into_iter().chain(idle_cache_bytes).chain(libraries.iter().map(|it| it.bytes));
    let managed_bytes = view.account.managed;
    let rest_bytes = difference(used.saturating_add(managed_bytes), total(parts));
    Breakdown { tensors_bytes: allocated, idle_cache_bytes, libraries, managed_bytes, rest_bytes }
}

/// Adds up the live bytes of `sites` by owner, largest first.
pub(super) fn library_shares<'a>(
    sites: impl Iterator<Item = (&'a AllocationSite, u64)>,
) -> Vec<LibraryShare> {
    let mut by_name: BTreeMap<&str, u64> = BTreeMap::new();
    for (site, live) in sites.filter(|&(_, live)| live > 0) {
        let bytes =
            by_name.entry(site.owner.as_ref().map_or("unknown", |it| it.name())).or_default();
        *bytes = bytes.saturating_add(live);
    }
    let mut libraries: Vec<_> = by_name
        .into_iter()
        .map(|(name, bytes)| LibraryShare { name: name.into(), bytes })
        .collect();
    libraries.sort_by_key(|library| std::cmp::Reverse(library.bytes));
    libraries
}

pub(super) fn gpu_breakdown(
    ledger: &Ledger,
    time: Nanos,
    snapshot: &GpuSnapshot,
) -> Option<GpuBreakdown> {
    let (total_bytes, used) =
        (ledger.gpus().get(usize::from(snapshot.gpu))?.total_bytes?, snapshot.used?);
    let mut processes: Vec<_> = snapshot.tenants.iter().map(ProcessShare::from).collect();
    processes.sort_by_key(|process| std::cmp::Reverse(process.used_bytes));
    let unavailable = total([used, snapshot.reserved.unwrap_or(0)]);
    let free_bytes = total_bytes.saturating_sub(unavailable);
    let parts = processes
        .iter()
        .filter_map(|it| it.used_bytes)
        .chain(snapshot.reserved)
        .chain([free_bytes]);
    Some(GpuBreakdown {
        seconds: seconds(time),
        total_bytes,
        free_bytes,
        driver_reserved_bytes: snapshot.reserved,
        rest_bytes: difference(total_bytes, total(parts)),
        processes,
    })
}

fn difference(whole: u64, parts: u64) -> i64 {
    (i128::from(whole) - i128::from(parts)).clamp(i64::MIN.into(), i64::MAX.into()) as i64
}
