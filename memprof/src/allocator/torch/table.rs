//! Reads one device's whole block table.
//!
//! The blocks of a segment are a linked list. A reading is right if the lists tile their segments
//! and add up to the stats. A job that never holds still for that long is left to [`super::chase`].

use std::time::Instant;

use rustc_hash::FxHashMap;

use super::block::{self, Layout, RawBlock};
use super::chase::{self, Outline};
use super::pools::Pools;
use super::stats::{self, Stats};
use crate::allocator::MemoryReader;
use crate::model::{Block, BlockState, BlockTable, Segment};

const LAYOUT_SAMPLES: usize = 64;

/// `None` if no attempt before `deadline` added up.
pub fn read(
    memory: &impl MemoryReader,
    allocator: u64,
    device: u8,
    deadline: Instant,
) -> Option<(Stats, BlockTable)> {
    let read_stats =
        || stats::parse(&memory.words(allocator, stats::WORDS), || has_blocks(memory, allocator));
    let (mut known_layout, mut outline) = (None, Outline::default());
    let mut attempt = || {
        let before = read_stats()?;
        if before.reserved.current == 0 {
            return Some((before, BlockTable::default()));
        }
        let pools = Pools::read(memory, allocator);
        let candidates = pools.candidates(memory);
        let layout = known_layout.or_else(|| infer_layout(memory, &pools, &candidates))?;
        known_layout = Some(layout);
        let reader = Reader { allocator, device, pools, layout };
        let words =
            memory.gather(&candidates.iter().map(|&at| (at, layout.words())).collect::<Vec<_>>());
        let after = read_stats()?;
        let blocks = candidates.into_iter().zip(words.chunks(layout.words()));
        let blocks: FxHashMap<_, _> =
            blocks.filter_map(|(at, words)| Some((at, reader.parse(words)?))).collect();
        if before == after {
            return reader.table(lists(&blocks), &after).map(|table| (after, table));
        }
        outline.learn(&before, &after, blocks.into_values());
        chase::catch(memory, &reader, &outline, deadline)
    };
    loop {
        let found = attempt();
        if found.is_some() || Instant::now() >= deadline {
            return found;
        }
    }
}

pub fn has_blocks(memory: &impl MemoryReader, allocator: u64) -> bool {
    let pools = Pools::read(memory, allocator);
    infer_layout(memory, &pools, &pools.candidates(memory)).is_some()
}

fn infer_layout(memory: &impl MemoryReader, pools: &Pools, candidates: &[u64]) -> Option<Layout> {
    let spread = candidates.iter().step_by(candidates.len().div_ceil(LAYOUT_SAMPLES).max(1));
    let words = memory.gather(&spread.map(|&at| (at, block::WORDS)).collect::<Vec<_>>());
    Layout::infer(&words.chunks(block::WORDS).collect::<Vec<_>>(), |pool| pools.at(pool).is_some())
}

/// Those whose links agree. A broken one is left out, which the sums will show.
fn lists(blocks: &FxHashMap<u64, RawBlock>) -> Vec<Vec<RawBlock>> {
    // Addresses rise along a list, so it ends.
    let follow = |(&first, &head): (&u64, &RawBlock)| {
        let (mut at, mut block, mut list) = (first, head, vec![head]);
        while block.next != 0 {
            let next = *blocks.get(&block.next)?;
            if (next.previous, next.address, next.pool, next.stream)
                != (at, block.end(), block.pool, block.stream)
            {
                return None;
            }
            (at, block) = (block.next, next);
            list.push(block);
        }
        Some(list)
    };
    blocks.iter().filter(|(_, block)| block.previous == 0).filter_map(follow).collect()
}

/// What makes sense of one device's blocks.
pub struct Reader {
    pub allocator: u64,
    pub pools: Pools,
    pub layout: Layout,
    device: u8,
}

impl Reader {
    pub fn parse(&self, words: &[u64]) -> Option<RawBlock> {
        self.layout.parse(words).filter(|block| block.device == self.device)
    }

    /// `None` unless the lists lie apart and add up to `stats`.
    pub fn table(&self, mut lists: Vec<Vec<RawBlock>>, stats: &Stats) -> Option<BlockTable> {
        lists.sort_by_key(|list| list[0].address);
        let are_apart = lists.array_windows().all(|[a, b]| a[a.len() - 1].end() <= b[0].address);
        let segments = lists.iter().filter_map(|list| self.segments(list)).flatten().collect();
        Some(BlockTable { segments }).filter(|table| are_apart && adds_up(table, stats))
    }

    /// One for each mapped stretch of the list.
    fn segments(&self, list: &[RawBlock]) -> Option<Vec<Segment>> {
        let (first, last) = (list.first()?, list.last()?);
        let pool = self.pools.at(first.pool)?;
        let is_expandable = list.iter().any(|block| block.state.is_none());
        let stretches = list.split(|block| block.state.is_none()).filter(|part| !part.is_empty());
        let block = |raw: &RawBlock| {
            Some(Block { size: raw.size, requested: raw.requested, state: raw.state? })
        };
        let segment = |stretch: &[RawBlock]| Segment {
            address: stretch[0].address,
            stream: first.stream,
            is_small: pool.is_small,
            private_pool: pool.private_id,
            reservation: is_expandable.then_some([first.address, last.end() - first.address]),
            blocks: stretch.iter().filter_map(block).collect(),
        };
        Some(stretches.map(segment).collect())
    }
}

fn adds_up(table: &BlockTable, stats: &Stats) -> bool {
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
