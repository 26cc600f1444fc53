//! One device's pools, and the blocks that their containers name.

use super::containers::{self, HashTable, MOST_ITEMS, Object};
use crate::allocator::{MemoryReader, is_pointer};

const ALLOCATOR_WORDS: usize = 512;
const PRIVATE_POOL_WORDS: usize = 96;
const MOST_PRIVATE_POOLS: usize = 4096;
/// The allocator has about ten.
const MOST_HASH_TABLES: usize = 32;

pub struct Pools {
    allocator: Object,
    /// Each with its id, in order of address.
    private: Vec<([u64; 2], Object)>,
}

#[derive(Clone, Copy)]
pub struct Pool {
    pub is_small: bool,
    pub private_id: Option<[u64; 2]>,
}

impl Pools {
    /// Whether an object has the sets that a large and a small pool need.
    pub fn are_in(memory: &impl MemoryReader, allocator: u64) -> bool {
        Object::read(memory, allocator, ALLOCATOR_WORDS).sets().count() >= 2
    }

    pub fn read(memory: &impl MemoryReader, allocator: u64) -> Self {
        let allocator = Object::read(memory, allocator, ALLOCATOR_WORDS);
        let mut private: Vec<_> = (allocator.hash_tables().take(MOST_HASH_TABLES))
            .filter(|table| table.len <= MOST_PRIVATE_POOLS as u64)
            .flat_map(|table| table.items::<3>(memory))
            .filter(|&[.., pool]| is_pointer(pool))
            .take(MOST_PRIVATE_POOLS)
            .map(|[high, low, pool]| ([high, low], Object::read(memory, pool, PRIVATE_POOL_WORDS)))
            // Its pools point back to it.
            .filter(|(_, object)| {
                object
                    .sets()
                    .any(|set| object.after_sets(set).is_some_and(|it| it[1] == object.address))
            })
            .collect();
        private.sort_by_key(|(_, object)| object.address);
        Self { allocator, private }
    }

    /// Free blocks are in the pools' sets, and the rest in a hash set. Not all of these are blocks.
    pub fn candidates(&self, memory: &impl MemoryReader) -> Vec<u64> {
        let owners: Vec<_> =
            self.private.iter().map(|(_, object)| object).chain([&self.allocator]).collect();
        let mut found = containers::set_values(memory, &owners);
        let tables = self.allocator.hash_tables().take(MOST_HASH_TABLES);
        found.extend(tables.flat_map(|table| table.items::<1>(memory)).flatten().take(MOST_ITEMS));
        found.retain(|&address| is_pointer(address));
        found.sort_unstable();
        found.dedup();
        found
    }

    /// The span of the entries of the hash set that holds the blocks in use.
    pub fn active_set(
        &self,
        memory: &impl MemoryReader,
        is_block: impl Fn(u64) -> bool,
    ) -> Option<(u64, usize)> {
        let mut tables = self.allocator.hash_tables().take(MOST_HASH_TABLES);
        let holds_blocks =
            |table: &HashTable| table.items(memory).into_iter().take(8).any(|[at]| is_block(at));
        tables.find(holds_blocks).map(|table| table.span(1))
    }

    /// A pool is a few sets, whether it is the small one, and its owner if it is private.
    pub fn at(&self, address: u64) -> Option<Pool> {
        let below = self.private.partition_point(|(_, object)| object.address <= address);
        let private = self.private[..below].last().map(|(id, object)| (Some(*id), object));
        let owners = private.into_iter().chain([(None, &self.allocator)]);
        let (private_id, owner, index) = owners
            .filter_map(|(id, object)| Some((id, object, object.index_of(address)?)))
            .min_by_key(|&(.., index)| index)?;
        Some(Pool { is_small: owner.after_sets(index)?[0] as u8 == 1, private_id })
    }
}
