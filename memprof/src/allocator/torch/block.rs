//! Finds the fields of a `Block`.
//!
//! It opens with its device and its stream, and has a hash set of the other streams that use it.
//! Then come size, requested size, pool, address, two flags, previous, next and a count of events.

use super::containers::HashTable;
use super::stats::GRANULE;
use crate::allocator::is_pointer;
use crate::model::BlockState;

/// How much of a block holds its fields, wherever they are.
pub const WORDS: usize = LATEST_SIZE + FIELDS + LONGEST_GAP;

const FIELDS: usize = 8;
const LATEST_SIZE: usize = 16;
const LONGEST_GAP: usize = 4;
const ADDRESS_ALIGNMENT: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    stream: usize,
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
    /// `None` for the address space of an expandable segment, which is not memory.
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
    /// The one that makes the most sense of `samples`, and of those the plainest.
    pub fn infer(samples: &[&[u64]], is_pool: impl Fn(u64) -> bool) -> Option<Self> {
        let tables_at = |index| samples.iter().filter_map(|w| HashTable::at(&w[index..])).count();
        let stream_uses = (2..LATEST_SIZE).rev().max_by_key(|&index| tables_at(index))?;
        let gaps = (1..FIELDS).flat_map(|before| (1..=LONGEST_GAP).map(move |gap| (before, gap)));
        let layouts = [(0, 0)].into_iter().chain(gaps).flat_map(|(before, gap)| {
            (stream_uses + 4..=LATEST_SIZE).map(move |size| Self {
                stream: 1,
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
        let [size, requested, pool, address, flags, previous, next, events] =
            self.fields.map(|index| words[index]);
        let is_in_use_elsewhere =
            HashTable::at(&words[self.stream_uses..])?.len > 0 || events as u32 > 0;
        let state = match flags.to_le_bytes() {
            [0, 0, ..] => None,
            [1, 1, ..] => Some(BlockState::ActiveAllocated),
            [0, 1, ..] if is_in_use_elsewhere => Some(BlockState::ActivePendingFree),
            [0, 1, ..] => Some(BlockState::Inactive),
            _ => return None,
        };
        let is_block = (1..1 << 56).contains(&size)
            && size.is_multiple_of(GRANULE)
            && words[self.stream] < 1 << 56
            && is_pointer(address)
            && address.is_multiple_of(ADDRESS_ALIGNMENT)
            && (requested <= size || state != Some(BlockState::ActiveAllocated))
            && [previous, next].into_iter().all(|link| link == 0 || is_pointer(link));
        is_block.then(|| RawBlock {
            device: words[0] as u8,
            stream: words[self.stream],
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
