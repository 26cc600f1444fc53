//! Which block serves a request, when the pool grows, and what it gives back when it cannot.

use super::blocks::{Blocks, Slot, State};
use crate::model::{AllocatorSettings as Settings, MAX_SMALL_BLOCK_BYTES};

// The constants of `c10/core/AllocatorConfig.h`.
const SMALL_SEGMENT_BYTES: u64 = 2 << 20;
/// From this size on, a request gets a segment of its own size.
const MIN_OWN_SEGMENT_BYTES: u64 = 10 << 20;
const SEGMENT_ROUNDING_BYTES: u64 = 2 << 20;

/// A segment's rank has its address above this many bits, and its serial number below.
const SERIAL_BITS: u32 = 28;

/// Which segment wins when two free blocks have the same size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SegmentOrder {
    Oldest,
    /// Only the driver knows where a new segment would lie, so it goes where its first block was
    /// recorded.
    LowestAddress,
}

/// A request, with the address that it had in the recording.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub size: u64,
    /// Streams are numbered from 0.
    pub stream: u16,
    pub address: u64,
}

/// How many bytes more than it had the pool would have needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall(pub u64);

#[derive(Clone, Debug)]
pub struct CachingAllocator {
    pub settings: Settings,
    /// The most that the driver gives the pool.
    pub room: u64,
    /// What `set_per_process_memory_fraction` allows.
    pub limit: Option<u64>,
    /// The driver refuses this many more calls, whatever the room.
    pub refusals: u8,
    /// The size that the pool was last refused.
    pub refused_total: u64,
    pub allocated: u64,
    pub reserved: u64,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
    pub retries: u64,
    device_bytes: u64,
    order: SegmentOrder,
    segments: u64,
    blocks: Blocks,
}

/// A request after rounding.
#[derive(Clone, Copy)]
struct Search {
    size: u64,
    pool: u32,
    address: u64,
}

fn is_small(pool: u32) -> bool {
    pool.is_multiple_of(2)
}

impl CachingAllocator {
    pub fn new(settings: Settings, order: SegmentOrder, device_bytes: u64, room: u64) -> Self {
        Self {
            limit: settings.limit(device_bytes),
            settings,
            room,
            refusals: 0,
            refused_total: 0,
            allocated: 0,
            reserved: 0,
            peak_allocated: 0,
            peak_reserved: 0,
            retries: 0,
            device_bytes,
            order,
            segments: 0,
            blocks: Blocks::default(),
        }
    }

    pub fn allocate(&mut self, request: Placement) -> Result<Slot, Shortfall> {
        let size = self.settings.round(request.size);
        let pool = 2 * u32::from(request.stream) + u32::from(size > MAX_SMALL_BLOCK_BYTES);
        let search = Search { size, pool, address: request.address };
        if !is_small(pool) && self.collection_threshold().is_some() {
            self.blocks.clock += 1;
        }
        let found = match self.best_fit(search) {
            Some(slot) => slot,
            None => self.grow_with_retries(search)?,
        };
        let size = self.settings.taken_of(self.blocks[found].size, size);
        self.allocated += size;
        self.peak_allocated = self.peak_allocated.max(self.allocated);
        Ok(self.blocks.change(found, 0, size, State::Allocated))
    }

    pub fn free(&mut self, slot: Slot) {
        let size = self.size_of(slot);
        self.allocated -= size;
        self.blocks.change(slot, 0, size, State::Free);
    }

    pub fn size_of(&self, slot: Slot) -> u64 {
        self.blocks[slot].size
    }

    /// Gives back every free segment, and every whole page in an expandable segment's free blocks.
    pub fn empty_cache(&mut self) {
        for pool in 0..self.blocks.pool_count() {
            for slot in self.blocks.free_from(pool, 0).collect::<Vec<_>>() {
                if self.blocks[slot].is_expandable {
                    self.unmap(slot);
                } else if self.blocks[slot].is_whole_segment() {
                    self.release(slot);
                }
            }
        }
    }

    fn page_size(&self, pool: u32) -> u64 {
        if is_small(pool) { SMALL_SEGMENT_BYTES } else { self.settings.large_segment_size }
    }

    fn best_fit(&self, Search { size, pool, .. }: Search) -> Option<Slot> {
        let blocks = &self.blocks;
        let mut free = blocks.free_from(pool, size);
        let mut best =
            free.find(|&it| self.settings.expandable_segments || !blocks[it].is_expandable)?;
        // A block that can grow counts with the gap after it, and so is kept for larger requests.
        let reach = |slot: Slot| {
            let gap = blocks[slot].next.filter(|&it| blocks[it].state == State::Unmapped);
            blocks[slot].size + gap.map_or(0, |it| blocks[it].size)
        };
        while blocks[best].is_expandable
            && reach(best) > blocks[best].size
            && let Some(next) = free.next().filter(|&it| reach(it) < reach(best))
        {
            best = next;
        }
        let Settings { max_non_split_rounding, large_segment_size, .. } = self.settings;
        let is_too_large = if self.settings.is_oversize(size) {
            blocks[best].size >= size + max_non_split_rounding.unwrap_or(large_segment_size)
        } else {
            self.settings.is_oversize(blocks[best].size)
        };
        (!is_too_large).then_some(best)
    }

    fn grow_with_retries(&mut self, search: Search) -> Result<Slot, Shortfall> {
        self.collect_garbage();
        if let Ok(slot) = self.grow(search) {
            return Ok(slot);
        }
        if self.release_oversize_blocks(search)
            && let Ok(slot) = self.grow(search)
        {
            return Ok(slot);
        }
        self.empty_cache();
        self.retries += 1;
        self.grow(search)
    }

    /// Gets a free block that holds the request from the driver.
    fn grow(&mut self, search: Search) -> Result<Slot, Shortfall> {
        let bytes = match search.size {
            ..MIN_OWN_SEGMENT_BYTES => self.page_size(search.pool),
            size => size.next_multiple_of(SEGMENT_ROUNDING_BYTES),
        };
        if let Some(over @ 1..) = self.limit.and_then(|it| (self.reserved + bytes).checked_sub(it))
        {
            self.refused_total = self.reserved + bytes;
            return Err(Shortfall(over));
        }
        if self.settings.expandable_segments {
            return self.expand(search);
        }
        self.reserve(bytes)?;
        Ok(self.add_segment(search, bytes, false))
    }

    /// Maps the missing pages of the lowest stretch of free and unmapped space that is large enough.
    fn expand(&mut self, search: Search) -> Result<Slot, Shortfall> {
        let (blocks, page) = (&self.blocks, self.page_size(search.pool));
        let with_free_start = |gap: Slot| {
            blocks[gap].previous.filter(|&it| blocks[it].state == State::Free).unwrap_or(gap)
        };
        let is_large_enough = |&start: &Slot| {
            let stretch = std::iter::successors(Some(start), |&it| blocks[it].next);
            let mut bytes = 0;
            stretch.take_while(|&it| blocks[it].state != State::Allocated).any(|it| {
                bytes += blocks[it].size;
                bytes >= search.size
            })
        };
        let found = blocks.unmapped(search.pool).map(with_free_start).find(is_large_enough);
        let mut slot = found.unwrap_or_else(|| {
            let range = search.size.max(self.device_bytes + self.device_bytes / 8);
            self.add_segment(search, range.next_multiple_of(page), true)
        });
        loop {
            let block = self.blocks[slot];
            let (gap, missing) = match block.next {
                _ if block.state == State::Unmapped => (slot, search.size),
                Some(gap) if block.size < search.size => (gap, search.size - block.size),
                _ => return Ok(slot),
            };
            let bytes = missing.next_multiple_of(page).min(self.blocks[gap].size);
            self.reserve(bytes)?;
            slot = self.blocks.change(gap, 0, bytes, State::Free);
        }
    }

    fn add_segment(&mut self, search: Search, bytes: u64, is_expandable: bool) -> Slot {
        self.segments += 1;
        let rank = match self.order {
            SegmentOrder::Oldest => self.segments,
            SegmentOrder::LowestAddress => {
                ((search.address / SMALL_SEGMENT_BYTES) << SERIAL_BITS)
                    | (self.segments % (1 << SERIAL_BITS))
            }
        };
        self.blocks.add_segment(search.pool, rank, bytes, is_expandable)
    }

    fn reserve(&mut self, bytes: u64) -> Result<(), Shortfall> {
        let over = (self.reserved + bytes).saturating_sub(self.room);
        if over > 0 || self.refusals > 0 {
            self.refusals = self.refusals.saturating_sub(1);
            self.refused_total = self.reserved + bytes;
            return Err(Shortfall(over));
        }
        self.reserved += bytes;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        Ok(())
    }

    fn release(&mut self, slot: Slot) {
        self.reserved -= self.size_of(slot);
        self.blocks.remove_segment(slot);
    }

    fn unmap(&mut self, mut slot: Slot) {
        let block = self.blocks[slot];
        let page = self.page_size(block.pool);
        let start = block.offset.next_multiple_of(page);
        let end = (block.offset + block.size) / page * page;
        if start < end {
            self.reserved -= end - start;
            slot = self.blocks.change(slot, start - block.offset, end - start, State::Unmapped);
            if self.blocks[slot].is_whole_segment() {
                self.blocks.remove_segment(slot);
            }
        }
    }

    fn is_releasable(&self, slot: Slot) -> bool {
        !self.blocks[slot].is_expandable && self.blocks[slot].is_whole_segment()
    }

    /// Returns whether they covered the request.
    fn release_oversize_blocks(&mut self, search: Search) -> bool {
        let Some(max_split_size) = self.settings.max_split_size else { return false };
        let wanted = search.size.max(max_split_size);
        let smallest = self.blocks.free_from(search.pool, wanted).next();
        if let Some(slot) = smallest.filter(|&it| self.is_releasable(it)) {
            self.release(slot);
            return true;
        }
        let mut released = 0;
        let oversize: Vec<_> = self.blocks.free_from(search.pool, max_split_size).collect();
        for slot in oversize.into_iter().rev() {
            if released < wanted && self.size_of(slot) < wanted && self.is_releasable(slot) {
                released += self.size_of(slot);
                self.release(slot);
            }
        }
        released >= wanted
    }

    /// `garbage_collection_threshold` does nothing without a memory fraction.
    fn collection_threshold(&self) -> Option<u64> {
        Some((self.settings.garbage_collection_threshold? * self.limit? as f64) as u64)
    }

    /// Releases the free large segments of at least average age, in rounds.
    fn collect_garbage(&mut self) {
        let Some(threshold) = self.collection_threshold() else { return };
        if self.reserved <= threshold {
            return;
        }
        let large = (0..self.blocks.pool_count()).filter(|&pool| !is_small(pool));
        let mut idle: Vec<(Slot, u64)> = large
            .flat_map(|pool| self.blocks.free_from(pool, 0))
            .filter(|&slot| self.is_releasable(slot))
            .map(|slot| (slot, self.blocks.clock - self.blocks[slot].freed_at))
            .collect();
        while self.reserved > threshold && !idle.is_empty() {
            let average = idle.iter().map(|it| it.1).sum::<u64>().div_ceil(idle.len() as u64);
            idle.extract_if(.., |it| it.1 >= average).for_each(|(slot, _)| self.release(slot));
        }
    }
}
