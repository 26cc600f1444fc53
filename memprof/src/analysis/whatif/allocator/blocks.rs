//! The blocks of a pool's segments: their neighbours, and the free ones in order of size.

use std::collections::BTreeSet;
use std::ops::Index;

use super::free_set::FreeSet;

pub type Slot = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Allocated,
    Free,
    /// Address space of an expandable segment, with no memory behind it.
    Unmapped,
}

#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The index of its [`Pool`].
    pub pool: u32,
    /// Identifies the segment, and orders it among the others when sizes tie.
    pub segment: u64,
    pub offset: u64,
    pub size: u64,
    pub state: State,
    pub is_expandable: bool,
    /// The allocator's count of searches when the block became free.
    pub freed_at: u64,
    pub previous: Option<Slot>,
    pub next: Option<Slot>,
}

/// The small or the large blocks of one stream.
#[derive(Clone, Debug, Default)]
struct Pool {
    free: FreeSet,
    /// Segment, offset and slot.
    unmapped: BTreeSet<(u64, u64, Slot)>,
}

#[derive(Clone, Debug, Default)]
pub struct Blocks {
    slots: Vec<Block>,
    unused: Vec<Slot>,
    pools: Vec<Pool>,
    /// What a block that becomes free takes as [`Block::freed_at`].
    pub clock: u64,
}

impl Index<Slot> for Blocks {
    type Output = Block;

    fn index(&self, slot: Slot) -> &Block {
        &self.slots[slot as usize]
    }
}

impl Block {
    pub fn is_whole_segment(&self) -> bool {
        self.previous.is_none() && self.next.is_none()
    }
}

impl Blocks {
    pub fn pool_count(&self) -> u32 {
        self.pools.len() as u32
    }

    /// A pool's free blocks of at least `size`, smallest first.
    pub fn free_from(&self, pool: u32, size: u64) -> impl Iterator<Item = Slot> {
        let (pool, mut start) = (self.pools.get(pool as usize), (size, 0, 0, 0));
        std::iter::from_fn(move || {
            let (size, segment, offset, slot) = pool?.free.first_from(start)?;
            start = (size, segment, offset + 1, 0);
            Some(slot)
        })
    }

    /// A pool's unmapped blocks, in order of address.
    pub fn unmapped(&self, pool: u32) -> impl Iterator<Item = Slot> {
        self.pools.get(pool as usize).into_iter().flat_map(|it| &it.unmapped).map(|entry| entry.2)
    }

    /// Adds a segment of one block, which is unmapped if it is expandable, and else free.
    pub fn add_segment(&mut self, pool: u32, segment: u64, size: u64, is_expandable: bool) -> Slot {
        if self.pools.len() <= pool as usize {
            self.pools.resize_with(pool as usize + 1, Pool::default);
        }
        let state = if is_expandable { State::Unmapped } else { State::Free };
        let (offset, freed_at, previous, next) = (0, 0, None, None);
        let block =
            Block { pool, segment, offset, size, state, is_expandable, freed_at, previous, next };
        let slot = self.insert(block);
        self.list(slot);
        slot
    }

    /// `slot` must be its segment's only block.
    pub fn remove_segment(&mut self, slot: Slot) {
        self.unlist(slot);
        self.unused.push(slot);
    }

    /// Gives `size` bytes of a block, from `skip` on, another state, and merges them with their
    /// neighbours of that state. Returns the block that has them.
    pub fn change(&mut self, mut slot: Slot, skip: u64, size: u64, state: State) -> Slot {
        self.unlist(slot);
        if skip > 0 {
            let rest = self.split(slot, skip);
            self.list(slot);
            slot = rest;
        }
        if size < self[slot].size {
            let rest = self.split(slot, size);
            self.list(rest);
        }
        self.slots[slot as usize].state = state;
        if state == State::Allocated {
            return slot;
        }
        if let Some(next) = self[slot].next.filter(|&it| self[it].state == state) {
            self.unlist(next);
            self.absorb(slot, next);
        }
        if let Some(previous) = self[slot].previous.filter(|&it| self[it].state == state) {
            self.unlist(previous);
            self.absorb(previous, slot);
            slot = previous;
        }
        self.list(slot);
        slot
    }

    /// Cuts a block after `size` bytes, and returns the rest.
    fn split(&mut self, slot: Slot, size: u64) -> Slot {
        let whole = self[slot];
        let (offset, previous) = (whole.offset + size, Some(slot));
        let rest = self.insert(Block { offset, size: whole.size - size, previous, ..whole });
        self.slots[slot as usize] = Block { size, next: Some(rest), ..whole };
        whole.next.into_iter().for_each(|next| self.slots[next as usize].previous = Some(rest));
        rest
    }

    fn absorb(&mut self, slot: Slot, following: Slot) {
        let Block { size, next, .. } = self[following];
        let block = &mut self.slots[slot as usize];
        (block.size, block.next) = (block.size + size, next);
        next.into_iter().for_each(|next| self.slots[next as usize].previous = Some(slot));
        self.unused.push(following);
    }

    fn insert(&mut self, block: Block) -> Slot {
        let Some(slot) = self.unused.pop() else {
            self.slots.push(block);
            return self.slots.len() as Slot - 1;
        };
        self.slots[slot as usize] = block;
        slot
    }

    fn list(&mut self, slot: Slot) {
        let block = &mut self.slots[slot as usize];
        let pool = &mut self.pools[block.pool as usize];
        block.freed_at = self.clock;
        match block.state {
            State::Free => pool.free.insert((block.size, block.segment, block.offset, slot)),
            State::Unmapped => _ = pool.unmapped.insert((block.segment, block.offset, slot)),
            State::Allocated => {}
        }
    }

    fn unlist(&mut self, slot: Slot) {
        let block = &self.slots[slot as usize];
        let pool = &mut self.pools[block.pool as usize];
        match block.state {
            State::Free => pool.free.remove(&(block.size, block.segment, block.offset, slot)),
            State::Unmapped => _ = pool.unmapped.remove(&(block.segment, block.offset, slot)),
            State::Allocated => {}
        }
    }
}
