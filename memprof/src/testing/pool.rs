//! A minimal caching allocator, so that a trace's totals, polls and block tables agree.

use std::collections::BTreeMap;

use crate::model::{Block, BlockState, BlockTable, Counts, PeakStat, PoolTotals, Segment};

/// First fit, with no rounding. A new segment is exactly as large as its request.
#[derive(Default)]
pub(super) struct CachingPool {
    /// Each segment's size and stream, by address.
    segments: BTreeMap<u64, (u64, u64)>,
    /// Each live block's size, by address.
    blocks: BTreeMap<u64, u64>,
    peak_allocated: u64,
    peak_reserved: u64,
    allocations: u64,
    frees: u64,
    pub ooms: u64,
}

impl CachingPool {
    pub fn totals(&self) -> PoolTotals {
        let reserved = self.segments.values().map(|&(size, _)| size).sum();
        PoolTotals { allocated: self.blocks.values().sum(), reserved }
    }

    pub fn find_free_block(&self, size: u64, stream: u64) -> Option<u64> {
        let table = self.table();
        let free = table.blocks().find(|(segment, _, block)| {
            segment.stream == stream && block.state == BlockState::Inactive && block.size >= size
        });
        free.map(|(_, address, _)| address)
    }

    pub fn add_segment(&mut self, address: u64, size: u64, stream: u64) {
        self.segments.insert(address, (size, stream));
        self.peak_reserved = self.peak_reserved.max(self.totals().reserved);
    }

    /// Returns the addresses of the segments that held no live block.
    pub fn release_empty_segments(&mut self) -> Vec<u64> {
        let is_empty = |&start: &u64, &mut (size, _): &mut (u64, u64)| {
            self.blocks.range(start..start + size).next().is_none()
        };
        self.segments.extract_if(.., is_empty).map(|(address, _)| address).collect()
    }

    pub fn allocate(&mut self, address: u64, size: u64) {
        self.blocks.insert(address, size);
        self.allocations += 1;
        self.peak_allocated = self.peak_allocated.max(self.totals().allocated);
    }

    /// Returns the block's size.
    pub fn free(&mut self, address: u64) -> u64 {
        self.frees += 1;
        self.blocks.remove(&address).expect("no live block has this address on this device")
    }

    /// Allocated and reserved bytes, each with its peak since the previous poll.
    pub fn poll(&mut self) -> (PeakStat, PeakStat, Counts) {
        let PoolTotals { allocated, reserved } = self.totals();
        let stat =
            |current, peak: &mut u64| PeakStat { current, peak: std::mem::replace(peak, current) };
        let counts = Counts {
            allocations: self.allocations,
            frees: Some(self.frees),
            out_of_memory: Some(self.ooms),
            retries: Some(0),
        };
        (stat(allocated, &mut self.peak_allocated), stat(reserved, &mut self.peak_reserved), counts)
    }

    pub fn table(&self) -> BlockTable {
        let segment = |(&address, &(size, stream)): (&u64, &(u64, u64))| {
            let free = |size| Block { size, requested: 0, state: BlockState::Inactive };
            let (mut blocks, mut next) = (Vec::new(), address);
            for (&start, &size) in self.blocks.range(address..address + size) {
                let live = Block { size, requested: size, state: BlockState::ActiveAllocated };
                blocks.extend([free(start - next), live]);
                next = start + size;
            }
            blocks.push(free(address + size - next));
            blocks.retain(|block| block.size > 0);
            let (private_pool, reservation) = (None, None);
            Segment { address, stream, is_small: false, private_pool, reservation, blocks }
        };
        BlockTable { segments: self.segments.iter().map(segment).collect() }
    }
}
