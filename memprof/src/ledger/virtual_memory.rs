//! Memory made with `cuMemCreate` and placed with `cuMemMap`, as expandable segments and NCCL do.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::Accounts;
use super::change_context::ChangeContext;
use super::checkpoint_writer::CheckpointWriter;
use super::pool::{SegmentChange, SegmentUse};
use crate::model::{Device, DriverChange, EventKind, total};

/// Identifies physical memory, since the driver may reuse a handle while its memory is mapped. Its
/// bitwise inverse is a key that no address can equal.
type PhysicalId = u64;

#[derive(Debug, Default)]
pub(super) struct VirtualMemory {
    physical: FxHashMap<PhysicalId, Physical>,
    next_id: PhysicalId,
    /// Each handle's memory, and how many releases the handle awaits.
    handles: FxHashMap<u64, (PhysicalId, u64)>,
    mappings: BTreeMap<u64, Mapping>,
    ranges: BTreeMap<u64, AddressRange>,
}

#[derive(Debug)]
struct Physical {
    device: Device,
    size: u64,
    /// The handle that it was created with.
    first_handle: u64,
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
    /// If the range is one whole segment from a pluggable allocator, its unmapped bytes. The pool
    /// counts such a segment until the range is freed, and an expandable one only as it is mapped.
    unmapped: Option<u64>,
}

impl AddressRange {
    fn new(size: u64) -> Self {
        Self { size, pool: None, usage: None, unmapped: None }
    }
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
        // A handle that is still in use had its release event lost.
        self.remove_handle(accounts, at, handle);
        self.next_id += 1;
        let physical = Physical { device, size, first_handle: handle, handles: 1, mappings: 0 };
        self.physical.insert(self.next_id, physical);
        self.handles.insert(handle, (self.next_id, 1));
        accounts.entry(device).or_default().driver_allocate(at, !self.next_id, size);
    }

    pub fn retain(
        &mut self,
        accounts: &mut Accounts,
        at: &ChangeContext,
        handle: u64,
        address: u64,
    ) {
        let Some(id) = self.mapped_at(address) else { return };
        if let Some((_, references)) = self.handles.get_mut(&handle).filter(|it| it.0 == id) {
            return *references += 1;
        }
        self.remove_handle(accounts, at, handle);
        self.handles.insert(handle, (id, 1));
        self.physical.entry(id).and_modify(|physical| physical.handles += 1);
    }

    pub fn release(&mut self, accounts: &mut Accounts, at: &ChangeContext, handle: u64) {
        match self.handles.get_mut(&handle) {
            Some((_, references @ 2..)) => *references -= 1,
            _ => self.remove_handle(accounts, at, handle),
        }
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
        let id = self.handles.get(&handle).map(|&(id, _)| id);
        if let Some(physical) = id.and_then(|id| self.physical.get_mut(&id)) {
            physical.mappings += 1;
        }
        self.mappings.insert(address, Mapping { size, physical: id });
        match self.range_at(address) {
            Some((_, AddressRange { unmapped: Some(unmapped), .. })) => {
                *unmapped = unmapped.saturating_sub(size)
            }
            Some((_, &mut AddressRange { pool: Some(device), .. })) => {
                accounts.entry(device).or_default().pool.resize(at, SegmentChange::Grown(size))
            }
            _ => {}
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
        if let Some(unmapped) = &mut range.unmapped {
            *unmapped = unmapped.saturating_add(size).min(range.size);
        } else if let Some(device) = range.pool {
            accounts.entry(device).or_default().pool.resize(at, SegmentChange::Released(size));
        }
        true
    }

    pub fn reserve_range(&mut self, address: u64, size: u64) {
        self.ranges.insert(address, AddressRange::new(size));
    }

    /// Returns the device and size of the segment that went with the range, if it was one.
    pub fn free_range(&mut self, address: u64) -> Option<(Device, u64)> {
        let range = self.ranges.remove(&address)?;
        range.unmapped.and(range.pool).map(|device| (device, range.size))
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
        let size = range.size;
        let mapped = self.mapped_in(start, size);
        accounts.entry(device).or_default().pool.resize(at, SegmentChange::Found(mapped));
        // An expandable segment's range is larger than the GPU.
        if mapped == size {
            self.claim_segment(device, start, size, None);
            self.give_to_pool(accounts, at, start, size);
        }
    }

    /// The unmapped bytes of exactly this range, if it is known and no pool has it.
    pub fn unmapped_if_unclaimed(&self, address: u64, size: u64) -> Option<u64> {
        self.ranges.get(&address).filter(|range| range.size == size && range.pool.is_none())?;
        Some(size.saturating_sub(self.mapped_in(address, size)))
    }

    pub fn has_range(&self, address: u64) -> bool {
        self.ranges.contains_key(&address)
    }

    /// Marks a range that a block table shows as that of `device`'s pool.
    pub fn claim_range(&mut self, device: Device, address: u64, size: u64) {
        self.ranges.entry(address).or_insert(AddressRange::new(size)).pool = Some(device);
    }

    /// Marks a range as one whole segment of `device`'s pool, and sets its unmapped bytes if given.
    pub fn claim_segment(
        &mut self,
        device: Device,
        address: u64,
        size: u64,
        unmapped: Option<u64>,
    ) {
        let range = self.ranges.entry(address).or_insert(AddressRange::new(size));
        (range.pool, range.unmapped) = (Some(device), unmapped.or(range.unmapped).or(Some(0)));
    }

    /// Moves the memory that is mapped in a segment from the library that created it to the pool.
    pub fn give_to_pool(
        &self,
        accounts: &mut Accounts,
        at: &ChangeContext,
        address: u64,
        size: u64,
    ) {
        let mappings = self.mappings.range(address..address.saturating_add(size));
        for id in mappings.filter_map(|(_, mapping)| mapping.physical) {
            let Some(physical) = self.physical.get(&id) else { continue };
            let account = accounts.entry(physical.device).or_default();
            if let Some(stack) = account.library_calls.stack_of(!id) {
                account.library_calls.undo_allocate(at, !id);
                let at = &ChangeContext { stack, ..*at };
                account.framework_calls.allocate(at, !id, physical.size, None);
            }
        }
    }

    /// The device and the unmapped bytes of the whole segment that holds `address`.
    pub fn unmapped_at(&self, address: u64) -> Option<(Device, u64)> {
        let (start, range) = self.ranges.range(..=address).next_back()?;
        range.pool.zip(range.unmapped).filter(|_| address - start < range.size)
    }

    /// The address, size and unmapped bytes of each whole segment of `device`'s pool.
    pub fn whole_segments(&self, device: Device) -> impl Iterator<Item = [u64; 3]> {
        let ranges = self.ranges.iter().filter(move |(_, range)| range.pool == Some(device));
        ranges.filter_map(|(&address, range)| Some([address, range.size, range.unmapped?]))
    }

    /// The whole segments of `device`'s pool, and each run of mapped pages of its expandable ones.
    pub fn segments(&self, device: Device) -> Vec<(u64, u64)> {
        let mut segments = Vec::new();
        for (&start, range) in self.ranges.iter().filter(|it| it.1.pool == Some(device)) {
            if range.unmapped.is_some() {
                segments.push((start, range.size));
                continue;
            }
            let mut runs = Vec::<(u64, u64)>::new();
            for (&address, mapping) in self.mappings.range(start..start.saturating_add(range.size))
            {
                match runs.last_mut() {
                    Some((first, size)) if address - *first == *size => {
                        *size = size.saturating_add(mapping.size)
                    }
                    _ => runs.push((address, mapping.size)),
                }
            }
            segments.extend(runs);
        }
        segments
    }

    pub fn usage(&self, range: u64) -> Option<SegmentUse> {
        self.ranges.get(&range)?.usage
    }

    /// The address and size of each range that `device`'s pool lives in.
    pub fn pool_ranges(&self, device: Device) -> impl Iterator<Item = [u64; 2]> {
        let ranges = self.ranges.iter().filter(move |(_, range)| range.pool == Some(device));
        ranges.map(|(&address, range)| [address, range.size])
    }

    /// The device and size of the memory that `handle` names.
    pub fn by_handle(&self, handle: u64) -> Option<(Device, u64)> {
        let physical = self.physical.get(&self.handles.get(&handle)?.0)?;
        Some((physical.device, physical.size))
    }

    /// The device of the memory that is mapped at `address`.
    pub fn device_at(&self, address: u64) -> Option<Device> {
        Some(self.physical.get(&self.mapped_at(address)?)?.device)
    }

    fn mapped_in(&self, address: u64, size: u64) -> u64 {
        total(self.mappings.range(address..address.saturating_add(size)).map(|(_, it)| it.size))
    }

    fn mapped_at(&self, address: u64) -> Option<PhysicalId> {
        let (start, mapping) = self.mappings.range(..=address).next_back()?;
        mapping.physical.filter(|_| address - start < mapping.size)
    }

    fn remove_handle(&mut self, accounts: &mut Accounts, at: &ChangeContext, handle: u64) {
        if let Some((id, _)) = self.handles.remove(&handle) {
            self.physical.entry(id).and_modify(|physical| physical.handles -= 1);
            self.free_if_unused(accounts, at, id);
        }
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
        if let Some(&Physical { device, size, handles: 0, mappings: 0, .. }) =
            self.physical.get(&id)
        {
            self.physical.remove(&id);
            accounts.entry(device).or_default().driver_free(at, !id, size);
        }
    }
}

/// No real mapping can start at this address.
const SCRATCH_ADDRESS: u64 = u64::MAX - 1;

impl VirtualMemory {
    /// Writes the physical memory, its handles and its mappings.
    pub fn checkpoint(&self, accounts: &Accounts, out: &mut CheckpointWriter) {
        use DriverChange::{Created, Mapped, Released, Retained, Unmapped};
        let (mut mappings, mut handles) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for (&address, mapping) in &self.mappings {
            mappings.entry(mapping.physical).or_default().push((address, mapping.size));
        }
        for (&handle, &(id, references)) in &self.handles {
            handles.entry(id).or_default().extend((0..references).map(|_| handle));
        }
        // What has no handle now goes first, because the driver may have reused its last one.
        for (address, size) in mappings.remove(&None).unwrap_or_default() {
            out.push_change(Mapped { handle: 0, address, size });
        }
        let mut all: Vec<_> = self.physical.iter().collect();
        all.sort_unstable_by_key(|&(id, physical)| (physical.handles > 0, id));

        for (id, &Physical { device, size, first_handle, .. }) in all {
            let mut references = handles.remove(id).unwrap_or_default();
            let held = references.pop();
            let handle = held.unwrap_or(first_handle);
            let stack = accounts.get(&device).and_then(|account| account.driver_stack(!id));
            out.push_at(stack, EventKind::Driver(Created { device, handle, size }));
            for (address, size) in mappings.remove(&Some(*id)).unwrap_or_default() {
                out.push_change(Mapped { handle, address, size });
            }
            if held.is_none() {
                out.push_change(Released { handle });
            }
            // Only mapped memory can be retained.
            for other in references {
                out.push_change(Mapped { handle, address: SCRATCH_ADDRESS, size: 1 });
                out.push_change(Retained { handle: other, address: SCRATCH_ADDRESS });
                out.push_change(Unmapped { address: SCRATCH_ADDRESS, size: 1 });
            }
        }
    }

    /// Writes either the pools' address ranges or the others.
    pub fn checkpoint_ranges(&self, of_pools: bool, out: &mut CheckpointWriter) {
        for (&address, range) in self.ranges.iter().filter(|it| it.1.pool.is_some() == of_pools) {
            out.push_change(DriverChange::RangeReserved { address, size: range.size });
        }
    }
}
