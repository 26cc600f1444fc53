//! Follows a process's sleeping pools, and gives its totals without what they have unmapped.

use rustc_hash::FxHashMap;

use super::change_context::ChangeContext;
use super::memory::ProcessMemory;
use super::sleep::Residue;
use super::{AllocationSite, Pool, TotalsSource};
use crate::model::{BlockState, Device, Nanos, total};

impl ProcessMemory {
    pub fn unmapped(&self, device: Device) -> u64 {
        self.sleeps.get(&device).map_or(0, |sleep| sleep.unmapped)
    }

    /// Must precede each change to what is unmapped, and follow each growth of the pool.
    #[inline]
    pub fn update_mapped_peaks(&mut self, device: Device) {
        if let Some(sleep) = self.sleeps.get_mut(&device)
            && let Some(account) = self.accounts.get(&device)
        {
            sleep.update_peaks(&account.pool);
        }
    }

    /// Below level `tensor`, only a block table shows which ranges are a pool's segments.
    pub fn claim_polled_segments(&mut self, at: &ChangeContext, device: Device) {
        let segments: Vec<_> = polled_private_segments(self.pool(device)).collect();
        for (address, size) in segments {
            let Some(unmapped) = self.virtual_memory.unmapped_if_unclaimed(address, size) else {
                continue;
            };
            self.virtual_memory.claim_segment(device, address, size, Some(unmapped));
            self.virtual_memory.give_to_pool(&mut self.accounts, at, address, size);
            if unmapped > 0 {
                let sleep = self.sleeps.entry(device).or_default();
                sleep.unmapped = sleep.unmapped.saturating_add(unmapped);
            }
        }
    }

    /// The device, address and size of a segment from before the trace that holds `address`.
    fn earlier_segment_at(&self, address: u64) -> Option<(Device, u64, u64)> {
        self.allocations.inherited_segment_at(address).or_else(|| {
            let accounts = self.accounts.iter().filter(|_| !self.virtual_memory.has_range(address));
            let mut segments = accounts.flat_map(|(&device, account)| {
                polled_private_segments(&account.pool).map(move |it| (device, it.0, it.1))
            });
            segments.find(|&(_, start, _)| start == address)
        })
    }

    /// Runs `change`, which maps `mapped` bytes at `address`, or else unmaps or frees what is there.
    pub fn change_segment(
        &mut self,
        at: &ChangeContext,
        address: u64,
        mapped: Option<u64>,
        change: impl FnOnce(&mut Self),
    ) {
        if let Some((device, start, size)) = self.earlier_segment_at(address) {
            self.virtual_memory.claim_segment(device, start, size, None);
        }
        let Some((device, before)) = self.virtual_memory.unmapped_at(address) else {
            return change(self);
        };
        let sleep = self.sleeps.entry(device).or_default();
        let was_waking = std::mem::replace(&mut sleep.is_waking, mapped.is_some());
        let wakes = mapped.is_some() && !was_waking && before > 0;
        let mut residue = wakes.then(|| self.residue(device, at.time)).flatten();
        self.update_mapped_peaks(device);
        change(self);
        if let Some(size) = mapped {
            self.virtual_memory.give_to_pool(&mut self.accounts, at, address, size);
        }
        // Until it was mapped, the new memory passed for a library's.
        if let Some(residue) = &mut residue {
            residue.libraries = self.accounts[&device].library_calls.live_sites();
        }
        let after = self.virtual_memory.unmapped_at(address).map_or(0, |(_, bytes)| bytes);
        let sleep = self.sleeps.entry(device).or_default();
        sleep.unmapped = sleep.unmapped.saturating_sub(before).saturating_add(after);
        sleep.last = residue.or(sleep.last.take());
    }

    /// The address and size of each live block whose segment is unmapped.
    pub fn sleeping_blocks(&self, device: Device) -> Vec<(u64, u64)> {
        let Some(account) = self.accounts.get(&device).filter(|_| self.unmapped(device) > 0) else {
            return Vec::new();
        };
        let is_asleep = |&(address, _): &(u64, u64)| {
            self.virtual_memory.unmapped_at(address).is_some_and(|(_, bytes)| bytes > 0)
        };
        match &account.pool.table {
            Some((_, table)) if !account.pool.allocated.is_used() => {
                let live = table.blocks().filter(|it| it.2.state == BlockState::ActiveAllocated);
                live.map(|(_, address, block)| (address, block.size)).filter(is_asleep).collect()
            }
            _ => account.pool.tensors.blocks().filter(is_asleep).collect(),
        }
    }

    /// The pool's allocated and reserved bytes, as far as they are on the device.
    pub fn mapped_totals(&self, device: Device) -> (Option<u64>, Option<u64>) {
        let Some(pool) = self.accounts.get(&device).map(|it| &it.pool) else { return (None, None) };
        let sleeping = total(self.sleeping_blocks(device).into_iter().map(|(_, size)| size));
        (
            pool.allocated.bytes.current().map(|bytes| bytes.saturating_sub(sleeping)),
            pool.reserved.current().map(|bytes| bytes.saturating_sub(self.unmapped(device))),
        )
    }

    /// The live bytes of each site, largest first, without its sleeping blocks.
    pub fn mapped_sites(&self, device: Device, pool: &Pool) -> Vec<(AllocationSite, u64)> {
        let mut sleeping = FxHashMap::<_, u64>::default();
        for (address, size) in self.sleeping_blocks(device) {
            let bytes = sleeping.entry(pool.tensors.site_of(address)).or_default();
            *bytes = bytes.saturating_add(size);
        }
        let mut sites = pool.tensors.live_sites();
        for (site, bytes) in &mut sites {
            *bytes = bytes.saturating_sub(sleeping.get(&Some(site)).copied().unwrap_or(0));
        }
        sites.retain(|&(_, bytes)| bytes > 0);
        sites.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        sites
    }

    fn residue(&self, device: Device, woke: Nanos) -> Option<Residue> {
        let (account, (allocated, reserved)) =
            (self.accounts.get(&device)?, self.mapped_totals(device));
        Some(Residue {
            woke,
            unmapped: self.unmapped(device),
            allocated,
            reserved,
            libraries: Vec::new(),
            unattributed: account.unattributed,
        })
    }
}

/// The address and size of each segment of `pool` that a pluggable allocator may have mapped.
fn polled_private_segments(pool: &Pool) -> impl Iterator<Item = (u64, u64)> {
    let tables = pool.table.iter().filter(|_| pool.totals_source() == TotalsSource::Polled);
    (tables.flat_map(|(_, table)| &table.segments))
        .filter(|segment| segment.private_pool.is_some() && segment.reservation.is_none())
        .map(|segment| (segment.address, segment.size()))
}
