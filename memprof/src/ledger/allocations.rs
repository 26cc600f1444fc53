//! Driver allocations that one call makes and one call frees, such as `cuMemAlloc`'s.

use std::collections::BTreeMap;

use super::Accounts;
use super::change_context::ChangeContext;
use super::checkpoint_writer::CheckpointWriter;
use super::pool::{SegmentChange, SegmentUse};
use crate::model::{Device, DriverChange, EventKind, MemoryKind};

#[derive(Debug, Default)]
pub(super) struct DriverAllocations {
    by_address: BTreeMap<u64, Allocation>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Allocation {
    pub size: u64,
    pub kind: MemoryKind,
    pub owner: Device,
    pub context: u64,
    /// The allocation is a segment of a framework's pool.
    pub is_segment: bool,
    /// The allocation is known only from a block table, so the driver's counters leave it out.
    pub is_inherited: bool,
    pub usage: Option<SegmentUse>,
}

impl Allocation {
    fn location(&self) -> Device {
        if self.kind == MemoryKind::Pinned { Device::Cpu } else { self.owner }
    }
}

impl DriverAllocations {
    pub fn allocate(
        &mut self,
        accounts: &mut Accounts,
        at: &ChangeContext,
        address: u64,
        allocation: Allocation,
    ) {
        // An allocation that is still at this address had its free event lost.
        self.free(accounts, at, address);
        let account = accounts.entry(allocation.location()).or_default();
        account.driver_allocate(at, address, allocation.size);
        match allocation.kind {
            MemoryKind::StreamOrdered => account.stream_ordered.allocate(at.time, allocation.size),
            MemoryKind::Managed => {
                account.managed = account.managed.saturating_add(allocation.size)
            }
            _ => {}
        }
        self.by_address.insert(address, allocation);
    }

    /// Returns false if the allocation is not known.
    pub fn free(&mut self, accounts: &mut Accounts, at: &ChangeContext, address: u64) -> bool {
        let Some(allocation) = self.by_address.remove(&address) else { return false };
        let account = accounts.entry(allocation.location()).or_default();
        if !allocation.is_inherited {
            account.driver_free(at, address, allocation.size);
        }
        match allocation.kind {
            MemoryKind::StreamOrdered => account.stream_ordered.free(at.time, allocation.size),
            MemoryKind::Managed => {
                account.managed = account.managed.saturating_sub(allocation.size)
            }
            _ => {}
        }
        if allocation.is_segment {
            account.pool.resize(at, SegmentChange::Released(allocation.size));
        }
        true
    }

    /// Memory from the driver's pools belongs to the device, and outlives every context.
    pub fn close_context(
        &mut self,
        accounts: &mut Accounts,
        at: &ChangeContext,
        device: Device,
        context: u64,
    ) {
        let owned: Vec<u64> = self
            .by_address
            .iter()
            .filter(|(_, allocation)| allocation.kind != MemoryKind::StreamOrdered)
            .filter(|(_, allocation)| (allocation.owner, allocation.context) == (device, context))
            .map(|(&address, _)| address)
            .collect();
        for address in owned {
            self.free(accounts, at, address);
        }
    }

    /// The GPU that holds `address`, if a known allocation does.
    pub fn gpu_at(&self, address: u64) -> Option<Device> {
        let (start, allocation) = self.by_address.range(..=address).next_back()?;
        let device = allocation.location();
        (address - start < allocation.size && matches!(device, Device::Gpu(_))).then_some(device)
    }

    /// Marks the allocation under the block at `address` as a segment of `device`'s pool, used at
    /// `clock`. Returns false if no known allocation holds the block.
    pub fn claim(
        &mut self,
        accounts: &mut Accounts,
        at: &ChangeContext,
        device: Device,
        address: u64,
        clock: Option<u64>,
    ) -> bool {
        let Some((&start, allocation)) = self.by_address.range_mut(..=address).next_back() else {
            return false;
        };
        if address - start >= allocation.size {
            return false;
        }
        if let Some(clock) = clock {
            SegmentUse::record(&mut allocation.usage, clock, at.stack);
        }
        if allocation.is_segment || allocation.kind == MemoryKind::Pinned {
            return true;
        }
        allocation.is_segment = true;
        // Without a native stack, the segment was attributed to a library.
        accounts.entry(allocation.owner).or_default().library_calls.undo_allocate(at, start);
        if allocation.owner != device {
            // The framework knows the device; the driver call only implied it.
            let guessed = accounts.entry(allocation.owner).or_default();
            guessed.driver.bytes.subtract(at.time, allocation.size);
            guessed.driver.allocations = guessed.driver.allocations.saturating_sub(1);
            if allocation.kind == MemoryKind::StreamOrdered {
                guessed.stream_ordered.bytes.subtract(at.time, allocation.size);
                allocation.kind = MemoryKind::Plain;
            }
            let managed = if allocation.kind == MemoryKind::Managed { allocation.size } else { 0 };
            guessed.managed = guessed.managed.saturating_sub(managed);
            let stack = guessed.framework_calls.stack_of(start);
            guessed.framework_calls.undo_allocate(at, start);

            let actual = accounts.entry(device).or_default();
            actual.driver.allocate(at.time, allocation.size);
            actual.managed = actual.managed.saturating_add(managed);
            if let Some(stack) = stack {
                let at = &ChangeContext { stack, ..*at };
                actual.framework_calls.allocate(at, start, allocation.size, None);
            }
            allocation.owner = device;
        }
        accounts.entry(device).or_default().pool.resize(at, SegmentChange::Found(allocation.size));
        true
    }

    /// Replaces the segments of `device`'s pool with `segments`, which maps addresses to sizes.
    pub fn reconcile(
        &mut self,
        accounts: &mut Accounts,
        at: &ChangeContext,
        device: Device,
        segments: BTreeMap<u64, u64>,
    ) {
        let is_gone = |(address, size): &(u64, u64)| segments.get(address) != Some(size);
        let gone: Vec<_> = self.segments(device).filter(is_gone).map(|(at, _)| at).collect();
        for address in gone {
            self.free(accounts, at, address);
        }
        for (address, size) in segments {
            if !self.claim(accounts, at, device, address, None) {
                let (kind, owner, context) = (MemoryKind::Plain, device, 0);
                let segment = Allocation {
                    size,
                    kind,
                    owner,
                    context,
                    is_segment: true,
                    is_inherited: true,
                    usage: None,
                };
                self.by_address.insert(address, segment);
            }
        }
    }

    /// The device, address and size of the segment at `address`, if only a block table showed it.
    pub fn inherited_segment_at(&self, address: u64) -> Option<(Device, u64, u64)> {
        let (&start, it) = self.by_address.range(..=address).next_back()?;
        (it.is_inherited && address - start < it.size).then_some((it.owner, start, it.size))
    }

    pub fn usage(&self, address: u64) -> Option<SegmentUse> {
        self.by_address.get(&address)?.usage
    }

    /// The address and size of each known segment of the pool on `device`.
    pub fn segments(&self, device: Device) -> impl Iterator<Item = (u64, u64)> {
        let segments =
            self.by_address.iter().filter(move |(_, it)| it.is_segment && it.owner == device);
        segments.map(|(&address, segment)| (address, segment.size))
    }

    /// The device and size of the traced allocation that starts at `address`.
    pub fn get(&self, address: u64) -> Option<(Device, u64)> {
        let allocation = self.by_address.get(&address)?;
        Some((allocation.location(), allocation.size))
    }

    /// Writes either the pools' segments or the other allocations.
    pub fn checkpoint(&self, accounts: &Accounts, segments: bool, out: &mut CheckpointWriter) {
        for (&address, allocation) in &self.by_address {
            let Allocation { owner: device, context, kind, size, .. } = *allocation;
            if allocation.is_segment == segments && !allocation.is_inherited {
                let stack =
                    accounts.get(&allocation.location()).and_then(|it| it.driver_stack(address));
                let change = DriverChange::Allocated { device, context, kind, address, size };
                out.push_at(stack, EventKind::Driver(change));
            }
        }
    }

    pub fn len(&self) -> usize {
        self.by_address.len()
    }
}
