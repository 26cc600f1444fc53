//! Takes a consistent snapshot of the blocks of a job that allocates every few microseconds.
//!
//! Reading all blocks takes longer than that, but three things make it needless. Segments change
//! rarely. A block does not change while it is in use, and one quick copy of `active_blocks` says
//! which are. Each gap between those is one free block, because PyTorch merges free neighbors.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::block::RawBlock;
use super::containers::has_value;
use super::pools::BlockParser;
use super::stats::{self, Stats};
use crate::allocator::MemoryReader;
use crate::model::{BlockState, BlockTable};

/// An entry of `active_blocks` (`c10/util/flat_hash_map.h`): `distance_from_desired` and a `Block*`.
const ENTRY_WORDS: usize = 2;
const ENTRY_VALUE: usize = 1;
const MAX_SET_COPIES: usize = 200;
/// Between two copies of the set, one in this many of its slots is read, or [`MIN_BATCH_BLOCKS`].
const BATCH_DIVISOR: usize = 64;
const MIN_BATCH_BLOCKS: usize = 12;

/// Where the block lists begin and end, and their unmapped ranges. Even a torn read adds to this.
#[derive(Default)]
pub struct SegmentBounds {
    version: Option<[u64; 3]>,
    heads: BTreeMap<u64, RawBlock>,
    ends: BTreeSet<u64>,
    unmapped: BTreeMap<u64, RawBlock>,
}

impl SegmentBounds {
    /// `blocks` were read between `before` and `after`.
    pub fn update(
        &mut self,
        before: &Stats,
        after: &Stats,
        blocks: impl Iterator<Item = RawBlock>,
    ) {
        let version = Some(after.segments_version).filter(|&now| now == before.segments_version);
        if version.is_none() || version != self.version {
            *self = Self { version, ..Self::default() };
        }
        for block in blocks.filter(|_| version.is_some()) {
            self.heads.extend((block.previous == 0).then_some((block.address, block)));
            self.ends.extend((block.next == 0).then_some(block.end()));
            self.unmapped.extend(block.state.is_none().then_some((block.address, block)));
        }
    }

    fn reserved(&self) -> Option<u64> {
        let sizes = self.heads.keys().zip(&self.ends).map(|(start, end)| end.checked_sub(*start));
        let unmapped = crate::model::total(self.unmapped.values().map(|block| block.size));
        crate::model::total(sizes.collect::<Option<Vec<_>>>()?).checked_sub(unmapped)
    }

    /// The lists, with free blocks wherever none of `active` is. `None` if those do not fit.
    fn fill(&self, active: impl Iterator<Item = RawBlock>) -> Option<Vec<Vec<RawBlock>>> {
        let mut fixed: Vec<_> = active.chain(self.unmapped.values().copied()).collect();
        fixed.sort_by_key(|block| block.address);
        let mut fixed = fixed.into_iter().peekable();
        let fill_one = |(&(mut head), &end): (&RawBlock, &u64)| {
            // The head may have been deleted before it was read, which corrupts its stream.
            head.stream =
                fixed.peek().filter(|it| it.address < end).map_or(head.stream, |it| it.stream);
            let (mut list, mut address) = (Vec::new(), head.address);
            loop {
                let next = fixed.next_if(|block| block.address < end);
                let size = next.map_or(end, |block| block.address).checked_sub(address)?;
                let state = Some(BlockState::Inactive);
                list.extend((size > 0).then_some(RawBlock {
                    address,
                    size,
                    requested: 0,
                    state,
                    ..head
                }));
                let Some(block) = next else { return Some(list).filter(|list| !list.is_empty()) };
                list.push(
                    Some(block).filter(|it| (it.pool, it.stream) == (head.pool, head.stream))?,
                );
                address = block.end();
            }
        };
        self.heads.values().zip(&self.ends).map(fill_one).collect()
    }
}

/// `None` if the segments change first.
pub fn snapshot(
    memory: &impl MemoryReader,
    parser: &BlockParser,
    bounds: &SegmentBounds,
    deadline: Instant,
) -> Option<(Stats, BlockTable)> {
    let [reserved, ..] = bounds.version?;
    bounds.reserved().filter(|&sum| sum == reserved)?;
    let size = parser.layout.words();
    let is_block = |at| parser.parse(&memory.words(at, size)).is_some();
    let set = parser.pools.active_blocks_span(memory, is_block)?;

    // For each slot: the block in it at the last copy, and that block's fields once they are read.
    let mut slots: Vec<(u64, Option<RawBlock>)> = vec![(0, None); set.1 / ENTRY_WORDS];
    let (mut stats_words, mut cursor) = (Vec::new(), 0);
    let batch = MIN_BATCH_BLOCKS.max(slots.len() / BATCH_DIVISOR);
    for _ in (0..MAX_SET_COPIES).take_while(|_| Instant::now() < deadline) {
        // A block can be freed and used again between two copies, so all are read in turn as well.
        let unread = (0..slots.len()).filter(|&slot| slots[slot].1.is_none());
        let round_robin = (cursor..slots.len()).chain(0..cursor);
        let wanted: Vec<_> =
            unread.chain(round_robin).filter(|&slot| slots[slot].0 != 0).take(batch).collect();
        cursor = wanted.last().map_or(0, |last| last + 1);
        let blocks = wanted.iter().map(|&slot| (slots[slot].0, size));
        let words = memory
            .gather(&blocks.chain([set, (parser.allocator, stats::WORDS)]).collect::<Vec<_>>());
        let (blocks, rest) = words.split_at(wanted.len() * size);
        let (entries, new_stats) = rest.split_at(set.1);

        for (&slot, words) in wanted.iter().zip(blocks.chunks(size)) {
            slots[slot].1 = parser.parse(words).filter(RawBlock::is_active).or(slots[slot].1);
        }
        let active = || slots.iter().filter_map(|&(_, block)| block);
        let is_complete = slots.iter().all(|&(at, block)| at == 0 || block.is_some());
        // Parsing the stats takes longer than all the rest.
        if is_complete
            && stats_words.contains(&crate::model::total(active().map(|block| block.size)))
            && let Some(stats) = stats::parse(&stats_words, || true)
        {
            Some(stats.segments_version).filter(|&now| Some(now) == bounds.version)?;
            if let Some(table) = bounds.fill(active()).and_then(|lists| parser.table(lists, &stats))
            {
                return Some((stats, table));
            }
        }
        if !new_stats.contains(&reserved) {
            return None;
        }
        for (slot, entry) in slots.iter_mut().zip(entries.chunks(ENTRY_WORDS)) {
            let at = if has_value(entry) { entry[ENTRY_VALUE] } else { 0 };
            if slot.0 != at {
                *slot = (at, None);
            }
        }
        stats_words = new_stats.to_vec();
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIVE: Option<BlockState> = Some(BlockState::ActiveAllocated);
    const FREE: Option<BlockState> = Some(BlockState::Inactive);

    fn block(address: u64, size: u64, state: Option<BlockState>) -> RawBlock {
        let (previous, next) = (8, 8);
        RawBlock {
            device: 0,
            stream: 0,
            size,
            requested: size,
            pool: 8,
            address,
            state,
            previous,
            next,
        }
    }

    fn version(reserved: u64) -> Stats {
        Stats { segments_version: [reserved, reserved, 0], ..Stats::default() }
    }

    /// One list from 1,000 to 2,000, of which the last 200 bytes are unmapped.
    fn bounds() -> SegmentBounds {
        let head = RawBlock { previous: 0, ..block(1000, 100, LIVE) };
        let tail = RawBlock { next: 0, ..block(1800, 200, None) };
        let mut bounds = SegmentBounds::default();
        for torn_read in [head, tail] {
            bounds.update(&version(800), &version(800), [torn_read].into_iter());
        }
        bounds
    }

    #[test]
    fn torn_reads_add_up_until_the_segments_change() {
        let mut bounds = bounds();
        assert_eq!((bounds.version, bounds.reserved()), (Some([800, 800, 0]), Some(800)));
        bounds.update(&version(800), &version(900), std::iter::empty());
        assert_eq!((bounds.version, bounds.reserved()), (None, Some(0)));
    }

    #[test]
    fn each_gap_between_active_blocks_is_one_free_block() {
        let active = [block(1500, 100, LIVE), block(1200, 300, LIVE)];
        let lists = bounds().fill(active.into_iter()).unwrap();
        let blocks = lists.concat().into_iter().map(|it| (it.address, it.size, it.state));
        assert_eq!(
            Vec::from_iter(blocks),
            [
                (1000, 200, FREE),
                (1200, 300, LIVE),
                (1500, 100, LIVE),
                (1600, 200, FREE),
                (1800, 200, None)
            ]
        );
    }

    #[test]
    fn overlapping_or_foreign_blocks_give_no_lists() {
        let overlapping = [block(1200, 301, LIVE), block(1500, 100, LIVE)];
        assert_eq!(bounds().fill(overlapping.into_iter()), None);
        let of_another_pool = RawBlock { pool: 16, ..block(1200, 300, LIVE) };
        assert_eq!(bounds().fill([of_another_pool].into_iter()), None);
    }
}
