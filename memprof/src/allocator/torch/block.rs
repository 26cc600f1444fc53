//! Finds the fields of PyTorch's `struct Block` (`c10/cuda/CUDACachingAllocator.cpp`).
//!
//! A block opens with `device` and `stream`, and has the hash set `stream_uses`. Then come, a word
//! each: `size`, `requested_size`, `pool`, `ptr`, the flags `allocated` and `mapped`, `prev`, `next`
//! and `event_count`. A version may insert other fields, so the positions are inferred from samples.

use super::containers::{HASH_TABLE_WORDS, HashTable};
use super::stats::MIN_BLOCK_BYTES;
use crate::allocator::is_pointer;
use crate::model::BlockState;

/// How many words of a block hold its fields, in any layout.
pub const WORDS: usize = MAX_SIZE_INDEX + FIELDS + MAX_GAP_WORDS;

/// The word of `Block.device`.
const BLOCK_DEVICE: usize = 0;
/// The word of `Block.stream`.
const BLOCK_STREAM: usize = 1;
/// The words from `Block.size` to `Block.event_count`.
const FIELDS: usize = 8;
/// The last word at which `Block.size` is looked for.
const MAX_SIZE_INDEX: usize = 16;
/// How much a version may insert between two of the fields.
const MAX_GAP_WORDS: usize = 4;
/// The alignment that `cudaMalloc` guarantees.
const ADDRESS_ALIGNMENT: u64 = 256;
/// User addresses on x86-64 are below this, even with five-level paging.
const MAX_ADDRESS: u64 = 1 << 56;

/// The word index of each field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    stream_uses: usize,
    fields: [usize; FIELDS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawBlock {
    pub device: u8,
    pub stream: u64,
    pub size: u64,
    pub requested: u64,
    pub pool: u64,
    pub address: u64,
    /// `None` if `Block.mapped` is false: an expandable segment's address space with no memory behind it.
    pub state: Option<BlockState>,
    pub previous: u64,
    pub next: u64,
}

impl RawBlock {
    pub fn end(&self) -> u64 {
        self.address + self.size
    }

    pub fn is_active(&self) -> bool {
        self.state.is_some_and(|state| state != BlockState::Inactive)
    }
}

impl Layout {
    /// The layout under which the most `samples` are valid blocks. A tie goes to the simplest.
    pub fn infer(samples: &[&[u64]], is_pool: impl Fn(u64) -> bool) -> Option<Self> {
        let tables_at = |index| samples.iter().filter_map(|w| HashTable::at(&w[index..])).count();
        let stream_uses =
            (BLOCK_STREAM + 1..MAX_SIZE_INDEX).rev().max_by_key(|&index| tables_at(index))?;
        let gaps = (1..FIELDS).flat_map(|before| (1..=MAX_GAP_WORDS).map(move |gap| (before, gap)));
        let layouts = [(0, 0)].into_iter().chain(gaps).flat_map(|(before, gap)| {
            (stream_uses + HASH_TABLE_WORDS..=MAX_SIZE_INDEX).map(move |size| Self {
                stream_uses,
                fields: std::array::from_fn(|i| size + i + if i >= before { gap } else { 0 }),
            })
        });
        let score = |layout: &Self| {
            let blocks = samples.iter().filter_map(|words| layout.parse(words));
            blocks.filter(|block| is_pool(block.pool)).count()
        };
        let (score, layout) = layouts.map(|l| (score(&l), l)).rev().max_by_key(|&(s, _)| s)?;
        (score > 0).then_some(layout)
    }

    pub fn words(&self) -> usize {
        self.fields[FIELDS - 1] + 1
    }

    /// `None` if these words cannot be a block.
    pub fn parse(&self, words: &[u64]) -> Option<RawBlock> {
        let [size, requested, pool, address, flags, previous, next, event_count] =
            self.fields.map(|index| words[index]);
        let is_used_by_other_stream =
            HashTable::at(&words[self.stream_uses..])?.len > 0 || event_count as u32 > 0;
        // The first two bytes are `allocated` and `mapped`.
        let state = match flags.to_le_bytes() {
            [0, 0, ..] => None,
            [1, 1, ..] => Some(BlockState::ActiveAllocated),
            [0, 1, ..] if is_used_by_other_stream => Some(BlockState::ActivePendingFree),
            [0, 1, ..] => Some(BlockState::Inactive),
            _ => return None,
        };
        let is_block = (1..MAX_ADDRESS).contains(&size)
            && size.is_multiple_of(MIN_BLOCK_BYTES)
            && words[BLOCK_STREAM] < MAX_ADDRESS
            && is_pointer(address)
            && address.is_multiple_of(ADDRESS_ALIGNMENT)
            && (requested <= size || state != Some(BlockState::ActiveAllocated))
            && [previous, next].into_iter().all(|link| link == 0 || is_pointer(link));
        is_block.then(|| RawBlock {
            device: words[BLOCK_DEVICE] as u8,
            stream: words[BLOCK_STREAM],
            size,
            requested,
            pool,
            address,
            state,
            previous,
            next,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POOL: u64 = 0x5000;

    /// A block of 1,024 bytes as `struct Block` declares it, with no inserted field.
    fn block_words(flags: [u8; 2], other_streams: u64, event_count: u64) -> [u64; WORDS] {
        let stream_uses = [0x9000, 3, 0x3f00_0000_0000_033f, other_streams];
        let flags = u16::from_le_bytes(flags).into();
        let fields = [1024, 1000, POOL, 0x7f00_0000_0200, flags, 0, 0x6000, event_count];
        let mut words = [0; WORDS];
        words[..14].copy_from_slice(&[&[2, 0x77][..], &stream_uses, &fields].concat());
        words
    }

    fn layout() -> Layout {
        Layout::infer(&[&block_words([1, 1], 0, 0)], |pool| pool == POOL).unwrap()
    }

    #[test]
    fn each_field_is_found_in_a_sample() {
        let expected = RawBlock {
            device: 2,
            stream: 0x77,
            size: 1024,
            requested: 1000,
            pool: POOL,
            address: 0x7f00_0000_0200,
            state: Some(BlockState::ActiveAllocated),
            previous: 0,
            next: 0x6000,
        };
        assert_eq!(layout().parse(&block_words([1, 1], 0, 0)), Some(expected));
    }

    #[test]
    fn a_freed_block_is_pending_while_a_stream_or_an_event_has_it() {
        let state = |words: [u64; WORDS]| layout().parse(&words).map(|block| block.state);
        assert_eq!(state(block_words([0, 1], 0, 0)), Some(Some(BlockState::Inactive)));
        assert_eq!(state(block_words([0, 1], 1, 0)), Some(Some(BlockState::ActivePendingFree)));
        assert_eq!(state(block_words([0, 1], 0, 1)), Some(Some(BlockState::ActivePendingFree)));
        assert_eq!(state(block_words([0, 0], 0, 0)), Some(None), "unmapped");
        assert_eq!(state(block_words([1, 0], 0, 0)), None, "allocated but unmapped");
    }
}
