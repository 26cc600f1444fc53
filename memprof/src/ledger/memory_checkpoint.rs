//! Writes a process's memory into a checkpoint, and restores what its events cannot express.

use super::change_context::ChangeContext;
use super::checkpoint_writer::CheckpointWriter;
use super::memory::ProcessMemory;
use super::{Account, Pool, TotalsSource};
use crate::model::{
    Device, DriverChange, EventKind, Fact, PeakStat, Polled, PoolTotals, ResumedDevice,
    TableReason, total,
};

impl ProcessMemory {
    pub fn checkpoint(&self, out: &mut CheckpointWriter) {
        for (&device, account) in self.accounts.iter().filter(|it| it.1.opened_by.is_some()) {
            out.push_at(
                account.opened_by,
                EventKind::Driver(DriverChange::ContextOpened { device }),
            );
        }
        // A block claims the allocation under it, so the others come after the blocks.
        self.allocations.checkpoint(&self.accounts, true, out);
        self.virtual_memory.checkpoint(&self.accounts, out);
        self.virtual_memory.checkpoint_ranges(true, out);
        self.accounts.iter().for_each(|(&device, it)| checkpoint_pool(device, &it.pool, out));
        self.allocations.checkpoint(&self.accounts, false, out);
        self.virtual_memory.checkpoint_ranges(false, out);
    }

    pub fn resumed_devices(&self) -> Vec<ResumedDevice> {
        let describe = |(&device, Account { pool, unattributed, .. }): (&Device, &Account)| {
            let source = pool.totals_source();
            ResumedDevice {
                device,
                allocated: pool.allocated.bytes.current(),
                reserved: pool.reserved.current(),
                unattributed: *unattributed,
                is_traced: pool.allocated.is_used(),
                is_polled: source.is_polled(),
                is_reported: source.is_reported(),
                is_reconciled: source.is_reconciled(),
                segments: self.allocations.segments(device).map(Into::into).collect(),
                folded: pool.tensors.folded_blocks().collect(),
                ranges: self.virtual_memory.pool_ranges(device).collect(),
                pluggable_segments: self.virtual_memory.whole_segments(device).collect(),
            }
        };
        self.accounts.iter().map(describe).collect()
    }

    pub fn resume(&mut self, at: &ChangeContext, resumed: &ResumedDevice) {
        let ResumedDevice { device, is_polled: also_polled, .. } = *resumed;
        self.pool(device).update_totals_source(|_| match resumed {
            ResumedDevice { is_reconciled: true, .. } => TotalsSource::Reconciled { also_polled },
            ResumedDevice { is_reported: true, .. } => TotalsSource::Reported { also_polled },
            ResumedDevice { is_polled: true, .. } => TotalsSource::Polled,
            _ => TotalsSource::Summed,
        });
        let segments = resumed.segments.iter().map(|&segment| segment.into()).collect();
        self.allocations.reconcile(&mut self.accounts, at, device, segments);
        for &[address, size] in &resumed.ranges {
            self.virtual_memory.claim_range(device, address, size);
        }
        for &[address, size, unmapped] in &resumed.pluggable_segments {
            self.virtual_memory.claim_segment(device, address, size, Some(unmapped));
            self.virtual_memory.give_to_pool(&mut self.accounts, at, address, size);
        }
        if let unmapped @ 1.. = total(resumed.pluggable_segments.iter().map(|it| it[2])) {
            self.sleeps.entry(device).or_default().unmapped = unmapped;
        }

        let Account { pool, unattributed, .. } = self.accounts.entry(device).or_default();
        *unattributed = resumed.unattributed;
        for &(stack, count, bytes) in resumed.folded.iter().filter(|&&(_, count, _)| count > 0) {
            pool.tensors.add_folded(&ChangeContext { stack, ..*at }, count, bytes);
        }
        // A pool is known by its events, so one that is empty now keeps the last of its frees.
        pool.allocated.frees += u64::from(resumed.is_traced && !pool.allocated.is_used());
        let totals = [
            (&mut pool.allocated.bytes, resumed.allocated),
            (&mut pool.reserved, resumed.reserved),
        ];
        for (series, value) in totals.into_iter().filter(|(it, value)| it.current() != *value) {
            series.set(at.time, value);
        }
    }
}

fn checkpoint_pool(device: Device, pool: &Pool, out: &mut CheckpointWriter) {
    let (allocated, reserved) = (pool.allocated.bytes.current(), pool.reserved.current());
    if let Some(allocated) = pool.allocated.bytes.earlier_peak() {
        out.push(Fact::EarlierPeaks { device, allocated, reserved: pool.reserved.earlier_peak() });
    }
    let source = pool.totals_source();
    if source.is_polled() {
        let steady = |current| PeakStat { current, peak: current };
        let (allocated, reserved) = (steady(allocated.unwrap_or(0)), reserved.map(steady));
        out.push(EventKind::Polled(Polled::Bytes { device, allocated, reserved }));
    }

    let mut blocks: Vec<_> = pool.tensors.blocks().collect();
    blocks.sort_unstable();
    // The totals count up to the current one, so that no old peak returns.
    let mut to_come = total(blocks.iter().map(|&(_, size)| size));
    for (address, size) in blocks {
        to_come = to_come.saturating_sub(size);
        let totals = allocated.filter(|_| source.is_reported()).map(|allocated| PoolTotals {
            allocated: allocated.saturating_sub(to_come),
            reserved: reserved.unwrap_or(allocated),
        });
        let alloc = EventKind::Alloc { device, address, size, totals };
        out.push_at(pool.tensors.stack_of(address), alloc);
    }

    if let Some(counts) = pool.counts {
        out.push(EventKind::Polled(Polled::Counts { device, counts }));
    }
    if let Some((_, table)) = &pool.table {
        out.push(Fact::Blocks { device, purpose: TableReason::Look, table: table.clone() });
    }
}
