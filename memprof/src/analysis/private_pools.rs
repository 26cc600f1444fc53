//! The private pools of CUDA graphs and `MemPool`s, and how much of them is unmapped.

use std::collections::BTreeMap;

use serde::Serialize;

use super::attribution::site;
use super::breakdown::{Breakdown, library_shares};
use super::device_view::DeviceView;
use super::units::seconds;
use crate::ledger::{Sleep, TotalsSource};
use crate::model::words::{duration, size};
use crate::model::{BlockState, Device, Frame, Segment, total};

/// A device's fields on the parts of its pool that other tensors cannot use.
#[derive(Debug)]
pub struct PrivatePools {
    /// Allocated or reserved, but not on the device.
    pub unmapped_bytes: u64,
    /// No unmap was traced, but the pools exceed what the device charges.
    pub unmapped_is_estimate: bool,
    /// Largest first. Null if the allocator's block table was not read.
    pub private_pools: Option<Vec<PrivatePool>>,
    pub last_sleep: Option<SleepSummary>,
}

#[derive(Debug, Serialize)]
pub struct PrivatePool {
    /// PyTorch's `segment_pool_id`.
    pub id: [u64; 2],
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
    pub unmapped_bytes: u64,
    /// The line that first used the pool's largest segment.
    pub site: Option<Frame>,
    /// The part of `allocated_bytes` that is unmapped.
    #[serde(skip)]
    pub unmapped_tensor_bytes: u64,
}

/// What the process kept on the device until its pools last woke.
#[derive(Debug, Serialize)]
pub struct SleepSummary {
    pub woke_seconds: f64,
    pub unmapped_bytes: u64,
    pub breakdown: Breakdown,
}

/// How much of the pool's reserved and allocated bytes is not on the device.
#[derive(Clone, Copy, Default)]
pub(super) struct Unmapped {
    pub reserved: u64,
    pub allocated: u64,
    is_estimate: bool,
}

impl PrivatePool {
    /// A graph that is given no pool makes its own. `graph_pool_handle()` and `MemPool` both take
    /// ids of the other form.
    pub fn name(&self) -> String {
        match self.id {
            [0, id] => format!("MemPool or shared CUDA graph pool (0, {id})"),
            [id, other] => format!("CUDA graph pool ({id}, {other})"),
        }
    }

    fn sleep(&mut self) {
        (self.unmapped_bytes, self.unmapped_tensor_bytes) =
            (self.reserved_bytes, self.allocated_bytes);
    }
}

impl DeviceView<'_> {
    pub fn sleep(&self) -> Option<&Sleep> {
        self.process.sleep(Device::Gpu(self.ordinal?))
    }

    pub fn has_slept(&self) -> bool {
        self.sleep().is_some_and(|sleep| sleep.last.is_some()) || self.unmapped().reserved > 0
    }

    /// The pool's allocated and reserved bytes, less those that were traced being unmapped.
    pub fn mapped_totals(&self) -> (Option<u64>, Option<u64>) {
        let pool = &self.account.pool;
        match self.sleep() {
            Some(_) => self.process.mapped_totals(self.device()),
            None => (pool.allocated.bytes.current(), pool.reserved.current()),
        }
    }

    /// The most of the pool that was on the device at once, which is less than its peak if it slept.
    pub fn mapped_peak(&self, reserved_peak: u64) -> u64 {
        let sleep = self.sleep();
        let mapped = sleep.map(|sleep| sleep.peak_reserved(&self.account.pool));
        // Unmaps may have gone untraced.
        let has_private_pools = (self.account.pool.table.iter().flat_map(|it| &it.1.segments))
            .any(|segment| segment.private_pool.is_some());
        let fits = self.capacity().is_none_or(|capacity| reserved_peak <= capacity);
        mapped
            .unwrap_or(if fits || !has_private_pools { reserved_peak } else { 0 })
            .min(reserved_peak)
    }

    pub fn private_pools(&self) -> PrivatePools {
        let unmapped = self.unmapped();
        let residue = self.sleep().and_then(|sleep| sleep.last.as_ref());
        PrivatePools {
            unmapped_bytes: unmapped.reserved,
            unmapped_is_estimate: unmapped.is_estimate,
            private_pools: self.account.pool.table.is_some().then(|| self.pools_with_estimate()),
            last_sleep: residue.map(|it| SleepSummary {
                woke_seconds: seconds(it.woke),
                unmapped_bytes: it.unmapped,
                breakdown: Breakdown {
                    tensors_bytes: it.allocated,
                    idle_cache_bytes: (it.reserved.zip(it.allocated))
                        .map(|(pool, live)| pool.saturating_sub(live)),
                    libraries: library_shares(it.libraries.iter().map(|(site, it)| (site, *it))),
                    managed_bytes: 0,
                    rest_bytes: it.unattributed.try_into().unwrap_or(i64::MAX),
                },
            }),
        }
    }

    pub fn unmapped(&self) -> Unmapped {
        let (pool, (allocated, reserved)) = (&self.account.pool, self.mapped_totals());
        let less = |all: Option<u64>, mapped: Option<u64>| all.unwrap_or(0) - mapped.unwrap_or(0);
        let traced = Unmapped {
            reserved: less(pool.reserved.current(), reserved),
            allocated: less(pool.allocated.bytes.current(), allocated),
            is_estimate: false,
        };
        let Some(excess) = self.excess() else { return traced };
        let pools = self.pools_with_estimate();
        let known = total(pools.iter().map(|it| it.unmapped_bytes));
        let unplaced = total([traced.reserved, excess]).saturating_sub(known);
        if unplaced > total(pools.iter().map(mappable_bytes)) {
            return traced;
        }
        Unmapped {
            reserved: total([known, unplaced]),
            allocated: total(pools.iter().map(|it| it.unmapped_tensor_bytes).chain([unplaced])),
            is_estimate: true,
        }
    }

    /// A line on what stays during sleep, if the pools sleep or have slept.
    pub fn sleep_note(&self, now: Option<&Breakdown>) -> Option<String> {
        let (name, unmapped) = (self.name, self.unmapped());
        if unmapped.reserved > 0 {
            let evidence = match unmapped.is_estimate {
                true => " (an estimate, since the pools exceed what the device charges)",
                false => "",
            };
            return Some(format!(
                "{} of the pools on {name} is unmapped, as in a server's sleep mode{evidence}. It counts as allocated \
                 and reserved, but not as used.{}",
                size(unmapped.reserved),
                now.map(|it| format!(" What stays: {}.", owners(it))).unwrap_or_default()
            ));
        }
        self.sleep()?.last.as_ref()?;
        let sleep = self.private_pools().last_sleep?;
        Some(format!(
            "{} of the pools on {name} slept until {}. What stayed: {}.",
            size(sleep.unmapped_bytes),
            duration(sleep.woke_seconds),
            owners(&sleep.breakdown)
        ))
    }

    /// By how much the memory that seems mapped exceeds what the device charges.
    fn excess(&self) -> Option<u64> {
        let (used, reserved) = (self.used().series()?, &self.account.pool.reserved);
        // A sample from before the last growth only lags.
        let grown = reserved.last_rise().max(self.account.driver.bytes.last_rise());
        self.gpu().filter(|_| used.last_set() >= grown)?;
        // Until the next block table, a polled pool's new segment may pass for a library's too.
        let is_polled = self.account.pool.totals_source() == TotalsSource::Polled;
        let libraries = if is_polled { 0 } else { self.account.library_calls.live() };
        let unmapped = self.sleep().map_or(0, |sleep| sleep.unmapped);
        let charged = total([used.current()?, unmapped, self.account.managed]);
        let held = total([reserved.current()?, libraries]);
        held.checked_sub(charged).filter(|&excess| excess > 0)
    }

    /// Servers put whole pools to sleep. So a pool counts as asleep if the excess is more than all
    /// the others could explain.
    fn pools_with_estimate(&self) -> Vec<PrivatePool> {
        let mut pools = self.traced_pools();
        let all = total(pools.iter().map(mappable_bytes));
        if let Some(excess) = self.excess().filter(|&excess| excess <= all) {
            let is_needed = |pool: &&mut PrivatePool| all - mappable_bytes(pool) < excess;
            pools.iter_mut().filter(is_needed).for_each(PrivatePool::sleep);
        }
        pools
    }

    fn traced_pools(&self) -> Vec<PrivatePool> {
        let mut by_id = BTreeMap::<_, Vec<&Segment>>::new();
        for segment in self.account.pool.table.iter().flat_map(|(_, table)| &table.segments) {
            if let Some(id) = segment.private_pool {
                by_id.entry(id).or_default().push(segment);
            }
        }
        let describe = |(id, segments): (_, Vec<&Segment>)| {
            let live = |it: &&Segment| it.bytes_in(BlockState::ActiveAllocated);
            let unmapped = |it: &&Segment| self.process.unmapped_in(it);
            let largest = segments.iter().max_by_key(|segment| segment.size());
            let first_use = largest.and_then(|segment| self.process.segment_use(segment));
            PrivatePool {
                id,
                allocated_bytes: total(segments.iter().map(live)),
                reserved_bytes: total(segments.iter().map(|segment| segment.size())),
                unmapped_bytes: total(segments.iter().map(unmapped)),
                unmapped_tensor_bytes: total(
                    segments.iter().filter(|it| unmapped(it) > 0).map(live),
                ),
                site: first_use.and_then(|it| site(&self.ledger.stacks, it.stack)),
            }
        };
        let mut pools: Vec<_> = by_id.into_iter().map(describe).collect();
        pools.sort_by_key(|pool| std::cmp::Reverse(pool.reserved_bytes));
        pools
    }
}

/// The bytes of `pool` that may have been unmapped unseen. A graph's own pool has no plugin.
fn mappable_bytes(pool: &PrivatePool) -> u64 {
    if pool.id[0] == 0 { pool.reserved_bytes.saturating_sub(pool.unmapped_bytes) } else { 0 }
}

fn owners(breakdown: &Breakdown) -> String {
    let pool =
        [(breakdown.tensors_bytes, "live tensors"), (breakdown.idle_cache_bytes, "idle cache")];
    let libraries = breakdown.libraries.iter().map(|it| (Some(it.bytes), &*it.name));
    let rest = (breakdown.rest_bytes.try_into().ok(), "context and unattributed");
    let parts = pool.into_iter().chain(libraries).chain([rest]);
    let parts = parts.filter_map(|(bytes, name)| Some((bytes.filter(|&it| it > 0)?, name)));
    Vec::from_iter(parts.map(|(bytes, name)| format!("{name} {}", size(bytes)))).join(", ")
}
