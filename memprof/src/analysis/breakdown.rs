//! The two sums that say where a GPU's memory is: a card's, and within it a process's.

use std::collections::BTreeMap;

use serde::Serialize;

use super::rows::DeviceView;
use super::seconds;
use crate::ledger::{AttributionKey, Ledger};
use crate::model::{GpuProcess, GpuSnapshot, Nanos, total};

/// used = tensors + idle cache + libraries - managed + rest. What is unknown is in the rest.
#[derive(Clone, Debug, Serialize)]
pub struct Breakdown {
    pub tensors_bytes: Option<u64>,
    pub idle_cache_bytes: Option<u64>,
    /// Largest first. Only probes show them.
    pub libraries: Vec<LibraryShare>,
    /// Among the above, but not charged by the GPU.
    pub managed_bytes: u64,
    /// The context, and whatever else was not seen. A counter that lags can make it negative.
    pub rest_bytes: i64,
}

#[derive(Clone, Debug, Serialize)]
pub struct LibraryShare {
    pub name: String,
    pub bytes: u64,
}

/// total = free + reserved by the driver + processes + rest.
#[derive(Clone, Debug, Serialize)]
pub struct GpuBreakdown {
    pub seconds: f64,
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// Null where the driver counts it as used, and so in the rest.
    pub driver_reserved_bytes: Option<u64>,
    /// Largest first, traced or not.
    pub processes: Vec<CardShare>,
    /// Processes that the driver does not list, or whose share it does not tell.
    pub rest_bytes: i64,
}

#[derive(Clone, Debug, Serialize)]
pub struct CardShare {
    pub pid: u32,
    pub title: String,
    pub used_bytes: Option<u64>,
}

impl From<&GpuProcess> for CardShare {
    fn from(tenant: &GpuProcess) -> Self {
        Self { pid: tenant.pid, title: tenant.title.clone(), used_bytes: tenant.used }
    }
}

pub(super) fn break_down(
    row: &DeviceView,
    allocated: Option<u64>,
    reserved: Option<u64>,
    used: u64,
) -> Breakdown {
    let mut by_name: BTreeMap<&str, u64> = BTreeMap::new();
    for table in row.tables().iter().filter(|table| !table.is_allocated) {
        for (holder, holding) in table.attribution.holdings() {
            if let AttributionKey::Site(site) = holder
                && holding.live > 0
            {
                let bytes = by_name
                    .entry(site.owner.as_ref().map_or("unknown", |it| it.name()))
                    .or_default();
                *bytes = bytes.saturating_add(holding.live);
            }
        }
    }
    let mut libraries: Vec<_> = by_name
        .into_iter()
        .map(|(name, bytes)| LibraryShare { name: name.into(), bytes })
        .collect();
    libraries.sort_by_key(|library| std::cmp::Reverse(library.bytes));
    let idle_cache_bytes = reserved.zip(allocated).map(|(pool, live)| pool.saturating_sub(live));
    let parts =
        allocated.into_iter().chain(idle_cache_bytes).chain(libraries.iter().map(|it| it.bytes));
    let managed_bytes = row.account.managed;
    let rest_bytes = difference(used.saturating_add(managed_bytes), total(parts));
    Breakdown { tensors_bytes: allocated, idle_cache_bytes, libraries, managed_bytes, rest_bytes }
}

pub(super) fn add_up(ledger: &Ledger, time: Nanos, card: &GpuSnapshot) -> Option<GpuBreakdown> {
    let (total_bytes, used) = (ledger.gpus().get(usize::from(card.gpu))?.total_bytes?, card.used?);
    let mut processes: Vec<_> = card.tenants.iter().map(CardShare::from).collect();
    processes.sort_by_key(|process| std::cmp::Reverse(process.used_bytes));
    let unavailable = total([used, card.reserved.unwrap_or(0)]);
    let free_bytes = total_bytes.saturating_sub(unavailable);
    let parts =
        processes.iter().filter_map(|it| it.used_bytes).chain(card.reserved).chain([free_bytes]);
    Some(GpuBreakdown {
        seconds: seconds(time),
        total_bytes,
        free_bytes,
        driver_reserved_bytes: card.reserved,
        rest_bytes: difference(total_bytes, total(parts)),
        processes,
    })
}

fn difference(whole: u64, parts: u64) -> i64 {
    (i128::from(whole) - i128::from(parts)).clamp(i64::MIN.into(), i64::MAX.into()) as i64
}
