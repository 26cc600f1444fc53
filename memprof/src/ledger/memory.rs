//! One process's memory: routes each change to the layer that it belongs to.

use std::collections::BTreeMap;

use super::allocations::{Allocation, DriverAllocations};
use super::change_context::ChangeContext;
use super::pool::SegmentChange;
use super::sleep::Sleep;
use super::virtual_memory::VirtualMemory;
use super::{Accounts, Pool, SegmentUse, TotalsSource};
use crate::model::{
    Block, BlockState, BlockTable, Device, DriverChange, EventKind, MemoryKind, PoolTotals,
    Segment, TableReason,
};

#[derive(Debug, Default)]
pub(super) struct ProcessMemory {
    pub accounts: Accounts,
    pub allocations: DriverAllocations,
    pub virtual_memory: VirtualMemory,
    pub sleeps: BTreeMap<Device, Sleep>,
}

impl ProcessMemory {
    #[inline]
    pub fn allocate(
        &mut self,
        at: &ChangeContext,
        device: Device,
        address: u64,
        size: u64,
        totals: Option<PoolTotals>,
    ) {
        let device = self.locate(device, address, totals);
        let pool = self.pool(device);
        pool.allocate(at, address, size, totals);
        let clock = pool.allocated.allocations;
        if device != Device::Cpu
            && !self.allocations.claim(&mut self.accounts, at, device, address, Some(clock))
        {
            self.virtual_memory.claim(&mut self.accounts, at, device, address, clock);
        }
        self.update_mapped_peaks(device);
    }

    #[inline]
    pub fn free(
        &mut self,
        at: &ChangeContext,
        device: Device,
        address: u64,
        size: u64,
        totals: Option<PoolTotals>,
    ) {
        let device = self.locate(device, address, totals);
        self.pool(device).free(at, address, size, totals);
    }

    #[inline]
    pub fn pool(&mut self, device: Device) -> &mut Pool {
        &mut self.accounts.entry(device).or_default().pool
    }

    pub fn apply_table(
        &mut self,
        at: &ChangeContext,
        device: Device,
        reason: TableReason,
        table: &BlockTable,
    ) {
        if reason != TableReason::Look {
            self.pool(device).update_totals_source(TotalsSource::after_report);
            let plain = table.segments.iter().filter(|segment| segment.reservation.is_none());
            let plain = plain.map(|segment| (segment.address, segment.size())).collect();
            self.allocations.reconcile(&mut self.accounts, at, device, plain);
            for [address, size] in table.segments.iter().filter_map(|segment| segment.reservation) {
                self.virtual_memory.claim_range(device, address, size);
            }
            self.pool(device).reconcile(at, reason, table);
        }
        self.pool(device).table = Some((at.time, table.clone()));
        self.claim_polled_segments(at, device);
    }

    pub fn apply_driver_change(&mut self, at: &ChangeContext, change: DriverChange) {
        let Self { accounts, allocations, virtual_memory, .. } = self;
        match change {
            DriverChange::Allocated { device, context, kind, address, size } => {
                let allocation = Allocation {
                    size,
                    kind,
                    owner: device,
                    context,
                    is_segment: false,
                    is_inherited: false,
                    usage: None,
                };
                allocations.allocate(accounts, at, address, allocation);
            }
            DriverChange::Freed { kind, address } => {
                if !allocations.free(accounts, at, address) && kind == MemoryKind::Plain {
                    self.invalidate_reserved(at);
                }
            }
            DriverChange::Created { device, handle, size } => {
                virtual_memory.create(accounts, at, device, handle, size)
            }
            DriverChange::Retained { handle, address } => {
                virtual_memory.retain(accounts, at, handle, address)
            }
            DriverChange::Released { handle } => virtual_memory.release(accounts, at, handle),
            DriverChange::Mapped { handle, address, size } => {
                self.change_segment(at, address, Some(size), |it| {
                    it.virtual_memory.map(&mut it.accounts, at, handle, address, size)
                })
            }
            DriverChange::Unmapped { address, size } => {
                self.change_segment(at, address, None, |it| {
                    if !it.virtual_memory.unmap(&mut it.accounts, at, address, size) {
                        it.invalidate_reserved(at);
                    }
                })
            }
            DriverChange::RangeReserved { address, size } => {
                virtual_memory.reserve_range(address, size)
            }
            DriverChange::RangeFreed { address } => {
                self.change_segment(at, address, None, |it| it.free_range(at, address))
            }
            DriverChange::ContextOpened { device } => {
                accounts.entry(device).or_default().opened_by.get_or_insert(at.stack);
            }
            DriverChange::ContextClosed { device, context } => {
                allocations.close_context(accounts, at, device, context);
                if context == 0
                    && let Some(account) = accounts.get_mut(&device)
                {
                    account.pool.clear(at);
                }
            }
        }
    }

    fn free_range(&mut self, at: &ChangeContext, address: u64) {
        // A block table may have listed the segment among the allocations too.
        if let Some((device, size)) = self.virtual_memory.free_range(address)
            && !self.allocations.free(&mut self.accounts, at, address)
        {
            self.pool(device).resize(at, SegmentChange::Released(size));
        }
    }

    pub fn usage(&self, segment: &Segment) -> Option<SegmentUse> {
        match segment.reservation {
            Some([start, _]) => self.virtual_memory.usage(start),
            None => (self.allocations.usage(segment.address))
                .or_else(|| self.virtual_memory.usage(segment.address)),
        }
    }

    /// A pool's block table, rebuilt from traced events and so without streams. `None` unless the
    /// events cover the whole pool and no segment is expandable.
    pub fn probed_table(&self, device: Device) -> Option<BlockTable> {
        let pool = &self.accounts.get(&device)?.pool;
        let mut live: Vec<_> = pool.tensors.blocks().collect();
        live.sort_unstable();
        let mut live = live.into_iter().peekable();
        let fill = |(address, size): (u64, u64)| {
            let (end, mut next, mut blocks) = (address.checked_add(size)?, address, Vec::new());
            let block = |size, state| Block { size, requested: 0, state };
            while let Some((start, size)) = live.next_if(|&(start, _)| start < end) {
                blocks.push(block(start.checked_sub(next)?, BlockState::Inactive));
                blocks.push(block(size, BlockState::ActiveAllocated));
                next = start.checked_add(size)?;
            }
            blocks.push(block(end.checked_sub(next)?, BlockState::Inactive));
            blocks.retain(|block| block.size > 0);
            Some(Segment {
                address,
                stream: 0,
                is_small: false,
                private_pool: None,
                reservation: None,
                blocks,
            })
        };
        let table = BlockTable {
            segments: self.allocations.segments(device).map(fill).collect::<Option<_>>()?,
        };
        let sums = [table.reserved(), table.bytes_in(BlockState::ActiveAllocated)].map(Some);
        (sums == [pool.reserved.current(), pool.allocated.bytes.current()]).then_some(table)
    }

    /// Frees everything, but keeps the peaks and the counts.
    pub fn clear(&mut self, at: &ChangeContext) {
        self.allocations = DriverAllocations::default();
        self.virtual_memory = VirtualMemory::default();
        self.sleeps.clear();
        self.accounts.values_mut().for_each(|account| account.clear(at));
    }

    /// The device of what `kind` frees or releases and, for all but an unmap, its size.
    pub fn target_of(&self, kind: &EventKind) -> Option<(Device, Option<u64>)> {
        let (device, size) = match *kind {
            EventKind::Free { device, address, totals, .. } => {
                let located = self.accounts.get_key_value(&self.locate(device, address, totals));
                let mut accounts = located.into_iter().chain(&self.accounts);
                accounts
                    .find_map(|(&device, it)| Some((device, it.pool.tensors.size_of(address)?)))?
            }
            EventKind::Driver(DriverChange::Freed { address, .. }) => {
                self.allocations.get(address)?
            }
            EventKind::Driver(DriverChange::Released { handle }) => {
                self.virtual_memory.by_handle(handle)?
            }
            EventKind::Driver(DriverChange::Unmapped { address, .. }) => {
                return Some((self.virtual_memory.device_at(address)?, None));
            }
            _ => return None,
        };
        Some((device, Some(size)))
    }

    pub fn live_count(&self) -> usize {
        self.allocations.len()
            + self
                .accounts
                .values()
                .map(|account| account.pool.tensors.block_count())
                .sum::<usize>()
    }

    /// TensorFlow numbers its GPUs in its own way, so the driver allocation under a block decides.
    /// A framework that reports totals names the device that they belong to.
    #[inline]
    fn locate(&self, named: Device, address: u64, totals: Option<PoolTotals>) -> Device {
        if named == Device::Cpu || totals.is_some() {
            named
        } else {
            self.allocations.gpu_at(address).unwrap_or(named)
        }
    }

    /// Memory from before the trace was released. It may have been any pool's segment, so reserved
    /// is unknown until the framework's next report.
    fn invalidate_reserved(&mut self, at: &ChangeContext) {
        for pool in self.accounts.values_mut().map(|account| &mut account.pool) {
            if pool.totals_source() == (TotalsSource::Reported { also_polled: false }) {
                pool.reserved.set(at.time, None);
            }
        }
    }
}
