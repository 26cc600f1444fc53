//! Catches one instant of a job that allocates every few microseconds.
//!
//! Reading all blocks takes longer than that, but three things make it needless. Segments change
//! rarely. A block does not change while it is in use, and one quick copy of a hash set says which
//! are. And what lies between those is one free block, as PyTorch joins free neighbours.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::block::RawBlock;
use super::stats::{self, Stats};
use super::table::Reader;
use crate::allocator::MemoryReader;
use crate::model::{BlockState, BlockTable};

const COPIES_A_CHASE: usize = 200;
/// Between two copies of the set, this share of its slots is read, or at least so many blocks.
const BATCH_SHARE: usize = 64;
const SMALLEST_BATCH: usize = 12;

/// Where the lists begin and end, and their parts that are not memory. Torn readings add to it.
#[derive(Default)]
pub struct Outline {
    version: Option<[u64; 3]>,
    heads: BTreeMap<u64, RawBlock>,
    ends: BTreeSet<u64>,
    unmapped: BTreeMap<u64, RawBlock>,
}

impl Outline {
    /// `blocks` were read between `before` and `after`.
    pub fn learn(&mut self, before: &Stats, after: &Stats, blocks: impl Iterator<Item = RawBlock>) {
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

    /// The lists, with free blocks wherever none of `active` is. `None` if those do not fit in.
    fn fill(&self, active: impl Iterator<Item = RawBlock>) -> Option<Vec<Vec<RawBlock>>> {
        let mut fixed: Vec<_> = active.chain(self.unmapped.values().copied()).collect();
        fixed.sort_by_key(|block| block.address);
        let mut fixed = fixed.into_iter().peekable();
        let fill_one = |(&(mut head), &end): (&RawBlock, &u64)| {
            // The head may have been deleted before it was read, which spoils its stream.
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
pub fn catch(
    memory: &impl MemoryReader,
    reader: &Reader,
    outline: &Outline,
    deadline: Instant,
) -> Option<(Stats, BlockTable)> {
    let [reserved, ..] = outline.version?;
    outline.reserved().filter(|&sum| sum == reserved)?;
    let size = reader.layout.words();
    let is_block = |at| reader.parse(&memory.words(at, size)).is_some();
    let set = reader.pools.active_set(memory, is_block)?;

    // For each slot: the block in it at the last copy, and that block's fields once they are read.
    let mut slots: Vec<(u64, Option<RawBlock>)> = vec![(0, None); set.1 / 2];
    let (mut stats_words, mut turn) = (Vec::new(), 0);
    let batch = SMALLEST_BATCH.max(slots.len() / BATCH_SHARE);
    for _ in (0..COPIES_A_CHASE).take_while(|_| Instant::now() < deadline) {
        // A block can be freed and used again between two copies, so all are read in turn as well.
        let unread = (0..slots.len()).filter(|&slot| slots[slot].1.is_none());
        let in_turn = (turn..slots.len()).chain(0..turn);
        let wanted: Vec<_> =
            unread.chain(in_turn).filter(|&slot| slots[slot].0 != 0).take(batch).collect();
        turn = wanted.last().map_or(0, |last| last + 1);
        let blocks = wanted.iter().map(|&slot| (slots[slot].0, size));
        let words = memory
            .gather(&blocks.chain([set, (reader.allocator, stats::WORDS)]).collect::<Vec<_>>());
        let (blocks, rest) = words.split_at(wanted.len() * size);
        let (entries, new_stats) = rest.split_at(set.1);

        for (&slot, words) in wanted.iter().zip(blocks.chunks(size)) {
            slots[slot].1 = reader.parse(words).filter(RawBlock::is_active).or(slots[slot].1);
        }
        let active = || slots.iter().filter_map(|&(_, block)| block);
        let is_whole = slots.iter().all(|&(at, block)| at == 0 || block.is_some());
        // Parsing the stats takes longer than all the rest.
        if is_whole
            && stats_words.contains(&crate::model::total(active().map(|block| block.size)))
            && let Some(stats) = stats::parse(&stats_words, || true)
        {
            Some(stats.segments_version).filter(|&now| Some(now) == outline.version)?;
            if let Some(table) =
                outline.fill(active()).and_then(|lists| reader.table(lists, &stats))
            {
                return Some((stats, table));
            }
        }
        if !new_stats.contains(&reserved) {
            return None;
        }
        for (slot, entry) in slots.iter_mut().zip(entries.chunks(2)) {
            let at = if entry[0] as i8 >= 0 { entry[1] } else { 0 };
            if slot.0 != at {
                *slot = (at, None);
            }
        }
        stats_words = new_stats.to_vec();
    }
    None
}
