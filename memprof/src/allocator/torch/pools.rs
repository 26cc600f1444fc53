//! One device's pools: the blocks in their containers, and the segments that those form.
//!
//! `DeviceCachingAllocator`, `BlockPool` and `PrivatePool` are in `c10/cuda/CUDACachingAllocator.cpp`.

use super::block::{Layout, RawBlock};
use super::containers::{self, HashTable, MAX_ITEMS, Object};
use super::stats::Stats;
use crate::allocator::{MemoryReader, is_pointer};
use crate::model::{Block, BlockState, BlockTable, Segment};

/// How much of a `DeviceCachingAllocator` is searched.
const ALLOCATOR_WORDS: usize = 512;
/// How much of a `PrivatePool` is searched.
const PRIVATE_POOL_WORDS: usize = 96;
/// An item of `graph_pools`: the two words of a `MempoolId_t`, and a pointer to the `PrivatePool`.
const GRAPH_POOL_ITEM_WORDS: usize = 3;
/// `BlockPool.is_small` and `.owner_PrivatePool`, in words after the pool's last `std::set`.
const POOL_IS_SMALL: usize = 0;
const POOL_OWNER: usize = 1;
const MAX_PRIVATE_POOLS: usize = 4096;
/// The allocator has about ten.
const MAX_HASH_TABLES: usize = 32;
/// How many items of a hash set are tried to see whether it holds blocks.
const MAX_SAMPLED_ITEMS: usize = 8;

pub struct Pools {
    allocator: Object,
    /// The private pools with their ids, in order of address.
    private: Vec<([u64; 2], Object)>,
}

#[derive(Clone, Copy)]
struct BlockPool {
    is_small: bool,
    private_id: Option<[u64; 2]>,
}

impl Pools {
    /// Whether an object has the sets of `large_blocks` and `small_blocks`.
    pub fn are_in(memory: &impl MemoryReader, allocator: u64) -> bool {
        Object::read(memory, allocator, ALLOCATOR_WORDS).sets().count() >= 2
    }

    pub fn read(memory: &impl MemoryReader, allocator: u64) -> Self {
        let allocator = Object::read(memory, allocator, ALLOCATOR_WORDS);
        let mut private: Vec<_> = (allocator.hash_tables().take(MAX_HASH_TABLES))
            .filter(|table| table.len <= MAX_PRIVATE_POOLS as u64)
            .flat_map(|table| table.items::<GRAPH_POOL_ITEM_WORDS>(memory))
            .filter(|&[.., pool]| is_pointer(pool))
            .take(MAX_PRIVATE_POOLS)
            .map(|[high, low, pool]| ([high, low], Object::read(memory, pool, PRIVATE_POOL_WORDS)))
            // A `PrivatePool`'s two `BlockPool`s point back to it.
            .filter(|(_, object)| {
                object.sets().any(|set| {
                    object.after_sets(set).is_some_and(|it| it[POOL_OWNER] == object.address)
                })
            })
            .collect();
        private.sort_by_key(|(_, object)| object.address);
        Self { allocator, private }
    }

    /// Addresses that may be blocks. Free blocks are in the pools' sets, and the rest in `active_blocks`.
    pub fn candidates(&self, memory: &impl MemoryReader) -> Vec<u64> {
        let owners: Vec<_> =
            self.private.iter().map(|(_, object)| object).chain([&self.allocator]).collect();
        let mut found = containers::set_values(memory, &owners);
        let tables = self.allocator.hash_tables().take(MAX_HASH_TABLES);
        found.extend(tables.flat_map(|table| table.items::<1>(memory)).flatten().take(MAX_ITEMS));
        found.retain(|&address| is_pointer(address));
        found.sort_unstable();
        found.dedup();
        found
    }

    /// The address and size in words of the entries of `active_blocks`.
    pub fn active_blocks_span(
        &self,
        memory: &impl MemoryReader,
        is_block: impl Fn(u64) -> bool,
    ) -> Option<(u64, usize)> {
        let mut tables = self.allocator.hash_tables().take(MAX_HASH_TABLES);
        let holds_blocks = |table: &HashTable| {
            table.items(memory).into_iter().take(MAX_SAMPLED_ITEMS).any(|[at]| is_block(at))
        };
        tables.find(holds_blocks).map(|table| table.span(1))
    }

    pub fn has_pool_at(&self, address: u64) -> bool {
        self.at(address).is_some()
    }

    fn at(&self, address: u64) -> Option<BlockPool> {
        let below = self.private.partition_point(|(_, object)| object.address <= address);
        let private = self.private[..below].last().map(|(id, object)| (Some(*id), object));
        let owners = private.into_iter().chain([(None, &self.allocator)]);
        let (private_id, owner, index) = owners
            .filter_map(|(id, object)| Some((id, object, object.index_of(address)?)))
            .min_by_key(|&(.., index)| index)?;
        Some(BlockPool { is_small: owner.after_sets(index)?[POOL_IS_SMALL] as u8 == 1, private_id })
    }
}

/// Parses one device's blocks, and groups them into segments.
pub struct BlockParser {
    pub allocator: u64,
    pub pools: Pools,
    pub layout: Layout,
    pub device: u8,
}

impl BlockParser {
    pub fn parse(&self, words: &[u64]) -> Option<RawBlock> {
        self.layout.parse(words).filter(|block| block.device == self.device)
    }

    /// `None` unless the lists are disjoint and add up to `stats`.
    pub fn table(&self, mut lists: Vec<Vec<RawBlock>>, stats: &Stats) -> Option<BlockTable> {
        lists.sort_by_key(|list| list[0].address);
        let are_disjoint = lists.array_windows().all(|[a, b]| a[a.len() - 1].end() <= b[0].address);
        let segments = lists.iter().filter_map(|list| self.segments(list)).flatten().collect();
        Some(BlockTable { segments }).filter(|table| are_disjoint && matches_stats(table, stats))
    }

    /// One segment for each mapped range of the list.
    fn segments(&self, list: &[RawBlock]) -> Option<Vec<Segment>> {
        let (first, last) = (list.first()?, list.last()?);
        let pool = self.pools.at(first.pool)?;
        let is_expandable = list.iter().any(|block| block.state.is_none());
        let ranges = list.split(|block| block.state.is_none()).filter(|part| !part.is_empty());
        let block = |raw: &RawBlock| {
            Some(Block { size: raw.size, requested: raw.requested, state: raw.state? })
        };
        let segment = |range: &[RawBlock]| Segment {
            address: range[0].address,
            stream: first.stream,
            is_small: pool.is_small,
            private_pool: pool.private_id,
            reservation: is_expandable.then_some([first.address, last.end() - first.address]),
            blocks: range.iter().filter_map(block).collect(),
        };
        Some(ranges.map(segment).collect())
    }
}

fn matches_stats(table: &BlockTable, stats: &Stats) -> bool {
    let allocated = table.bytes_in(BlockState::ActiveAllocated);
    let live = table.blocks().filter(|(.., block)| block.state == BlockState::ActiveAllocated);
    let small = table.segments.iter().filter(|segment| segment.is_small).map(Segment::size);
    // PyTorch need not count expandable segments.
    let plain = table.segments.iter().filter(|segment| segment.reservation.is_none()).count();
    table.reserved() == stats.reserved.current
        && allocated == stats.allocated.current
        && allocated + table.bytes_in(BlockState::ActivePendingFree) == stats.active_bytes
        && live.count() as u64 == stats.blocks
        && small.sum::<u64>() == stats.small_reserved_bytes
        && (plain as u64..=table.segments.len() as u64).contains(&stats.segments)
}
