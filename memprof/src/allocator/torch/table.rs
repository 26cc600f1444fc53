//! Reads one device's whole block table.
//!
//! The blocks of a segment are a linked list. A read is consistent if the lists tile their segments
//! and add up to the stats. A job that is never idle for that long is left to [`super::chase`].

use std::time::Instant;

use rustc_hash::FxHashMap;

use super::block::{self, Layout, RawBlock};
use super::chase::{self, SegmentBounds};
use super::pools::{BlockParser, Pools};
use super::stats::{self, Stats};
use crate::allocator::MemoryReader;
use crate::model::BlockTable;

const LAYOUT_SAMPLES: usize = 64;

/// `None` if no attempt before `deadline` was consistent.
pub fn read(
    memory: &impl MemoryReader,
    allocator: u64,
    device: u8,
    deadline: Instant,
) -> Option<(Stats, BlockTable)> {
    let read_stats =
        || stats::parse(&memory.words(allocator, stats::WORDS), || has_blocks(memory, allocator));
    let (mut known_layout, mut bounds) = (None, SegmentBounds::default());
    let mut attempt = || {
        let before = read_stats()?;
        if before.reserved.current == 0 {
            return Some((before, BlockTable::default()));
        }
        let pools = Pools::read(memory, allocator);
        let candidates = pools.candidates(memory);
        let layout = known_layout.or_else(|| infer_layout(memory, &pools, &candidates))?;
        known_layout = Some(layout);
        let parser = BlockParser { allocator, device, pools, layout };
        let words =
            memory.gather(&candidates.iter().map(|&at| (at, layout.words())).collect::<Vec<_>>());
        let after = read_stats()?;
        let blocks = candidates.into_iter().zip(words.chunks(layout.words()));
        let blocks: FxHashMap<_, _> =
            blocks.filter_map(|(at, words)| Some((at, parser.parse(words)?))).collect();
        if before == after {
            return parser.table(lists(&blocks), &after).map(|table| (after, table));
        }
        bounds.update(&before, &after, blocks.into_values());
        chase::snapshot(memory, &parser, &bounds, deadline)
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
    let samples = candidates.iter().step_by(candidates.len().div_ceil(LAYOUT_SAMPLES).max(1));
    let words = memory.gather(&samples.map(|&at| (at, block::WORDS)).collect::<Vec<_>>());
    Layout::infer(&words.chunks(block::WORDS).collect::<Vec<_>>(), |pool| pools.has_pool_at(pool))
}

/// The block lists whose links agree. A broken list is left out, which the totals will show.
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
