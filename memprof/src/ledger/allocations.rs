//! The driver's allocations that one call makes and one call frees.

use std::collections::BTreeMap;

use super::Accounts;
use super::moment::Moment;
use super::pool::{SegmentChange, SegmentUse};
use crate::model::{Device, MemoryKind};

#[derive(Debug, Default)]
pub(super) struct Allocations {
    by_address: BTreeMap<u64, Allocation>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Allocation {
    pub size: u64,
    pub kind: MemoryKind,
    pub owner: Device,
    pub context: u64,
    /// A framework hands out blocks from it.
    pub is_segment: bool,
    /// Only a block table told of it, so it is in none of the driver's tallies.
    pub is_inherited: bool,
    pub usage: Option<SegmentUse>,
}

impl Allocation {
    fn location(&self) -> Device {
        if self.kind == MemoryKind::Pinned { Device::Cpu } else { self.owner }
    }
}

impl Allocations {
    pub fn allocate(
        &mut self,
        accounts: &mut Accounts,
        at: &Moment,
        address: u64,
        allocation: Allocation,
    ) {
        // An allocation that is still here had its free lost.
        self.free(accounts, at, address);
        let account = accounts.entry(allocation.location()).or_default();
        account.take_from_driver(at, address, allocation.size);
        match allocation.kind {
            MemoryKind::StreamOrdered => account.stream_ordered.allocate(at.time, allocation.size),
            MemoryKind::Managed => {
                account.managed = account.managed.saturating_add(allocation.size)
            }
            _ => {}
        }
        self.by_address.insert(address, allocation);
    }

    /// False if the allocation is not known.
    pub fn free(&mut self, accounts: &mut Accounts, at: &Moment, address: u64) -> bool {
        let Some(allocation) = self.by_address.remove(&address) else { return false };
        let account = accounts.entry(allocation.location()).or_default();
        if !allocation.is_inherited {
            account.return_to_driver(at, address, allocation.size);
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
        at: &Moment,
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

    /// Notes that a pool on `device` has a block at `address`, new at `clock`. False if no allocation holds it.
    pub fn claim(
        &mut self,
        accounts: &mut Accounts,
        at: &Moment,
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
            SegmentUse::note(&mut allocation.usage, clock, at.stack);
        }
        if allocation.is_segment || allocation.kind == MemoryKind::Pinned {
            return true;
        }
        allocation.is_segment = true;
        // Without its native stack, it passed for a library's.
        accounts.entry(allocation.owner).or_default().library_calls.retract(at, start);
        if allocation.owner != device {
            // The framework knows the device; the driver call only implied it.
            let guessed = accounts.entry(allocation.owner).or_default();
            guessed.driver.bytes.subtract(at.time, allocation.size);
            guessed.driver.allocations = guessed.driver.allocations.saturating_sub(1);
            if allocation.kind == MemoryKind::StreamOrdered {
                guessed.stream_ordered.bytes.subtract(at.time, allocation.size);
                allocation.kind = MemoryKind::Plain;
            }
            accounts.entry(device).or_default().driver.allocate(at.time, allocation.size);
            allocation.owner = device;
        }
        accounts.entry(device).or_default().pool.resize(at, SegmentChange::Found(allocation.size));
        true
    }

    /// Makes the segments of the pool on `device` these, each an address and a size.
    pub fn reconcile(
        &mut self,
        accounts: &mut Accounts,
        at: &Moment,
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

    pub fn usage(&self, address: u64) -> Option<SegmentUse> {
        self.by_address.get(&address)?.usage
    }

    /// The address and size of each known segment of the pool on `device`.
    pub fn segments(&self, device: Device) -> impl Iterator<Item = (u64, u64)> {
        let segments =
            self.by_address.iter().filter(move |(_, it)| it.is_segment && it.owner == device);
        segments.map(|(&address, segment)| (address, segment.size))
    }

    pub fn len(&self) -> usize {
        self.by_address.len()
    }
}
