//! The live blocks that are kept one by one.

use rustc_hash::FxHashMap;

use crate::ledger::training::Sequence;
use crate::model::Nanos;

/// A block of this size is folded only if there are too few smaller ones.
const MIN_LARGE_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct LiveBlock {
    pub size: u64,
    pub sequence: Sequence,
    pub group: u32,
    pub step: u32,
    pub passes: u32,
    pub allocated_at: Nanos,
    /// The role that a heap walk has found, as an index from 1. 0 is none.
    pub label: u32,
}

/// The blocks lie outside the hash table, whose empty buckets and copy at each doubling would
/// otherwise take up to twice as much as the blocks do.
#[derive(Debug, Default)]
pub(super) struct LiveBlocks {
    slot_by_key: FxHashMap<u64, u32>,
    slots: Vec<LiveBlock>,
    free_slots: Vec<u32>,
}

impl LiveBlocks {
    pub fn len(&self) -> usize {
        self.slot_by_key.len()
    }

    pub fn get(&self, key: u64) -> Option<&LiveBlock> {
        Some(&self.slots[*self.slot_by_key.get(&key)? as usize])
    }

    pub fn get_mut(&mut self, key: u64) -> Option<&mut LiveBlock> {
        Some(&mut self.slots[*self.slot_by_key.get(&key)? as usize])
    }

    /// The live blocks, among some that have been freed.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut LiveBlock> {
        self.slots.iter_mut()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (u64, &LiveBlock)> {
        self.slot_by_key.iter().map(|(&key, &slot)| (key, &self.slots[slot as usize]))
    }

    #[inline]
    pub fn insert(&mut self, key: u64, block: LiveBlock) {
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(block);
            self.slots.len() as u32 - 1
        });
        self.slots[slot as usize] = block;
        self.free_slots.extend(self.slot_by_key.insert(key, slot));
    }

    #[inline]
    pub fn remove(&mut self, key: u64) -> Option<LiveBlock> {
        let slot = self.slot_by_key.remove(&key)?;
        self.free_slots.push(slot);
        Some(self.slots[slot as usize])
    }

    /// Removes half of the blocks, of which there must be some. Small and old ones go first: they
    /// are the least likely to be freed, and matter least if they are.
    pub fn evict_half(&mut self, mut take: impl FnMut(LiveBlock)) {
        let mut entries: Vec<_> = self.slot_by_key.drain().collect();
        let half = entries.len() / 2;
        entries.select_nth_unstable_by_key(half, |&(key, slot)| {
            let block = &self.slots[slot as usize];
            (block.size >= MIN_LARGE_BYTES, block.sequence, key)
        });
        let (evicted, kept) = entries.split_at(half);
        for &(_, slot) in evicted {
            take(self.slots[slot as usize]);
            self.free_slots.push(slot);
        }
        self.slot_by_key.extend(kept.iter().copied());
    }
}
