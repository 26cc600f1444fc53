//! Memory made with `cuMemCreate` and placed with `cuMemMap`, as expandable segments and NCCL do.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::Accounts;
use super::change_context::ChangeContext;
use super::pool::{SegmentChange, SegmentUse};
use crate::model::Device;

/// Identifies physical memory, since the driver may reuse a handle while its memory is mapped. Its
/// bitwise inverse is a key that no address can equal.
type PhysicalId = u64;

#[derive(Debug, Default)]
pub(super) struct VirtualMemory {
    physical: FxHashMap<PhysicalId, Physical>,
    next_id: PhysicalId,
    handles: FxHashMap<u64, PhysicalId>,
    mappings: BTreeMap<u64, Mapping>,
    ranges: BTreeMap<u64, AddressRange>,
}

#[derive(Debug)]
struct Physical {
    device: Device,
    size: u64,
    handles: u64,
    mappings: u64,
}

#[derive(Debug)]
struct Mapping {
    size: u64,
    /// `None` for memory that was imported, or created before the trace.
    physical: Option<PhysicalId>,
}

/// Reserved address space.
#[derive(Debug)]
struct AddressRange {
    size: u64,
    /// The device whose pool lives in it.
    pool: Option<Device>,
    usage: Option<SegmentUse>,
}

impl VirtualMemory {
    pub fn create(
        &mut self,
        accounts: &mut Accounts,
        at: &ChangeContext,
        device: Device,
        handle: u64,
        size: u64,
    ) {
        self.next_id += 1;
        self.physical.insert(self.next_id, Physical { device, size, handles: 1, mappings: 0 });
        self.handles.insert(handle, self.next_id);
        accounts.entry(device).or_default().driver_allocate(at, !self.next_id, size);
    }

    pub fn retain(&mut self, handle: u64, address: u64) {
        let mapping = self.mappings.range(..=address).next_back();
        if let Some((start, mapping)) = mapping
            && address - start < mapping.size
            && let Some(id) = mapping.physical
            && let Some(physical) = self.physical.get_mut(&id)
        {
            physical.handles += 1;
            self.handles.insert(handle, id);
        }
    }

    pub fn release(&mut self, accounts: &mut Accounts, at: &ChangeContext, handle: u64) {
        let Some(&id) = self.handles.get(&handle) else { return };
        if let Some(physical) = self.physical.get_mut(&id) {
            physical.handles = physical.handles.saturating_sub(1);
            if physical.handles > 0 {
                return;
            }
        }
        self.handles.remove(&handle);
        self.free_if_unused(accounts, at, id);
    }

    pub fn map(
        &mut self,
        accounts: &mut Accounts,
        at: &ChangeContext,
        handle: u64,
        address: u64,
        size: u64,
    ) {
        // A mapping that is still at this address had its unmap event lost.
        self.remove_mappings(accounts, at, address, size);
        let id = self.handles.get(&handle).copied();
        if let Some(physical) = id.and_then(|id| self.physical.get_mut(&id)) {
            physical.mappings += 1;
        }
        self.mappings.insert(address, Mapping { size, physical: id });
        if let Some(device) = self.range_at(address).and_then(|(_, range)| range.pool) {
            accounts.entry(device).or_default().pool.resize(at, SegmentChange::Grown(size));
        }
    }

    /// Returns false if the range is not known, and so may or may not have been a pool's.
    pub fn unmap(
        &mut self,
        accounts: &mut Accounts,
        at: &ChangeContext,
        address: u64,
        size: u64,
    ) -> bool {
        self.remove_mappings(accounts, at, address, size);
        let Some((_, range)) = self.range_at(address) else { return false };
        if let Some(device) = range.pool {
            accounts.entry(device).or_default().pool.resize(at, SegmentChange::Released(size));
        }
        true
    }

    pub fn reserve_range(&mut self, address: u64, size: u64) {
        self.ranges.insert(address, AddressRange { size, pool: None, usage: None });
    }

    pub fn free_range(&mut self, address: u64) {
        self.ranges.remove(&address);
    }

    /// Marks the range under the block at `address` as that of `device`'s pool.
    pub fn claim(
        &mut self,
        accounts: &mut Accounts,
        at: &ChangeContext,
        device: Device,
        address: u64,
        clock: u64,
    ) {
        let Some((start, range)) = self.range_at(address) else { return };
        SegmentUse::record(&mut range.usage, clock, at.stack);
        if range.pool.is_some() {
            return;
        }
        range.pool = Some(device);
        let end = start.saturating_add(range.size);
        let mapped = self
            .mappings
            .range(start..end)
            .fold(0, |sum, (_, mapping)| mapping.size.saturating_add(sum));
        accounts.entry(device).or_default().pool.resize(at, SegmentChange::Found(mapped));
    }

    /// Marks a range that a block table shows as that of `device`'s pool.
    pub fn claim_range(&mut self, device: Device, address: u64, size: u64) {
        self.ranges.entry(address).or_insert(AddressRange { size, pool: None, usage: None }).pool =
            Some(device);
    }

    pub fn usage(&self, range: u64) -> Option<SegmentUse> {
        self.ranges.get(&range)?.usage
    }

    fn range_at(&mut self, address: u64) -> Option<(u64, &mut AddressRange)> {
        let (&start, range) = self.ranges.range_mut(..=address).next_back()?;
        (address - start < range.size).then_some((start, range))
    }

    /// One call may span many mappings.
    fn remove_mappings(
        &mut self,
        accounts: &mut Accounts,
        at: &ChangeContext,
        address: u64,
        size: u64,
    ) {
        let removed: Vec<_> =
            self.mappings.extract_if(address..address.saturating_add(size), |_, _| true).collect();
        for id in removed.into_iter().filter_map(|(_, mapping)| mapping.physical) {
            if let Some(physical) = self.physical.get_mut(&id) {
                physical.mappings = physical.mappings.saturating_sub(1);
            }
            self.free_if_unused(accounts, at, id);
        }
    }

    fn free_if_unused(&mut self, accounts: &mut Accounts, at: &ChangeContext, id: PhysicalId) {
        if let Some(&Physical { device, size, handles: 0, mappings: 0 }) = self.physical.get(&id) {
            self.physical.remove(&id);
            accounts.entry(device).or_default().driver_free(at, !id, size);
        }
    }
}
