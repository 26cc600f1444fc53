//! A device's segments and active blocks at one point of its history.

use std::collections::BTreeMap;

use super::entry::{Action, Entry};
use crate::model::{
    AllocatorSettings, Block, BlockState, BlockTable, MAX_SMALL_BLOCK_BYTES, Segment,
};

const SMALL_SEGMENT_BYTES: u64 = 2 << 20;

#[derive(Clone, Debug, Default)]
pub struct Pool {
    /// By address. The touching parts of an expandable segment are joined.
    mappings: BTreeMap<u64, Mapping>,
    pub blocks: BTreeMap<u64, ActiveBlock>,
}

#[derive(Clone, Copy, Debug)]
struct Mapping {
    end: u64,
    stream: u64,
    is_small: bool,
    is_expandable: bool,
    private_pool: Option<[u64; 2]>,
}

#[derive(Clone, Copy, Debug)]
pub struct ActiveBlock {
    pub block: Block,
    /// An index into the file's stacks.
    pub stack: u32,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    History,
    /// It is older than the history, and is known from its free, which has only the requested size.
    Freed,
    /// It is in the final state, and the history does not mention it.
    Final,
}

impl Pool {
    /// The segments of `table`, with no blocks.
    pub fn with_segments(table: &BlockTable) -> Self {
        let mapping = |it: &Segment| {
            let &Segment { address, stream, is_small, private_pool, .. } = it;
            let (end, is_expandable) = (address + it.size(), it.reservation.is_some());
            (address, Mapping { end, stream, is_small, is_expandable, private_pool })
        };
        Self { mappings: table.segments.iter().map(mapping).collect(), blocks: BTreeMap::new() }
    }

    /// Applies an entry about a segment, or undoes it. Returns false if that is impossible.
    pub fn change_segments(&mut self, entry: &Entry, stream: u64, undoes: bool) -> bool {
        let is_expandable = matches!(entry.action, Action::SegmentMap | Action::SegmentUnmap);
        let (start, end) = (entry.address, entry.address + entry.size);
        if entry.action.releases_memory() != undoes {
            return self.unmap(start, end);
        }
        let is_small = entry.size == SMALL_SEGMENT_BYTES;
        self.map(start, Mapping { end, stream, is_small, is_expandable, private_pool: None })
    }

    fn map(&mut self, mut start: u64, mut new: Mapping) -> bool {
        let before = self.mappings.range(..new.end).next_back().map(|(&at, &it)| (at, it));
        if new.end == start || before.is_some_and(|(_, it)| it.end > start) {
            return false;
        }
        let Mapping { is_expandable, stream, .. } = new;
        let joins =
            |other: &Mapping| is_expandable && other.is_expandable && other.stream == stream;
        if let Some(&after) = self.mappings.get(&new.end).filter(|it| joins(it)) {
            self.mappings.remove(&new.end);
            new = after;
        }
        if let Some((at, before)) = before.filter(|(_, it)| it.end == start && joins(it)) {
            (start, new) = (at, Mapping { end: new.end, ..before });
        }
        self.mappings.insert(start, new);
        true
    }

    fn unmap(&mut self, start: u64, end: u64) -> bool {
        let Some((at, whole)) = self.mapping_of(start, end) else { return false };
        if self.overlapping(start, end).is_some() {
            return false;
        }
        self.mappings.remove(&at);
        let rests = [(at, Mapping { end: start, ..whole }), (end, whole)];
        self.mappings.extend(rests.into_iter().filter(|(at, it)| *at < it.end));
        true
    }

    fn mapping_of(&self, start: u64, end: u64) -> Option<(u64, Mapping)> {
        let (&at, &mapping) = self.mappings.range(..=start).next_back()?;
        (end <= mapping.end).then_some((at, mapping))
    }

    pub fn is_mapped(&self, start: u64, end: u64) -> bool {
        self.mapping_of(start, end).is_some()
    }

    /// The address of the last block that has any of these bytes.
    pub fn overlapping(&self, start: u64, end: u64) -> Option<u64> {
        let (&address, last) = self.blocks.range(..end).next_back()?;
        (address + last.block.size > start).then_some(address)
    }

    /// The block that a request gets at `address`. `None` if there is no room for it.
    pub fn block_size(
        &self,
        address: u64,
        requested: u64,
        settings: &AllocatorSettings,
    ) -> Option<u64> {
        let rounded = settings.round(requested);
        let (_, mapping) = self.mapping_of(address, address + rounded)?;
        let next = self.blocks.range(address..mapping.end).next();
        let free = next.map_or(mapping.end, |it| *it.0) - address;
        match free >= rounded {
            true if mapping.is_expandable => Some(rounded),
            true => Some(settings.taken_of(free, rounded)),
            false => None,
        }
    }

    /// A block always starts where the one before it ends. If that one's size is only a guess and
    /// falls a little short of `address`, this returns its address.
    pub fn short_guess_before(&self, address: u64) -> Option<u64> {
        let (start, _) = self.mapping_of(address, address + 1)?;
        let (&before, it) = self.blocks.range(start..address).next_back()?;
        let gap = address.checked_sub(before + it.block.size)?;
        (it.origin == Origin::Freed && (1..=MAX_SMALL_BLOCK_BYTES).contains(&gap)).then_some(before)
    }

    pub fn table(&self) -> BlockTable {
        let segment = |(&address, mapping): (&u64, &Mapping)| {
            let &Mapping { end, stream, is_small, is_expandable, private_pool } = mapping;
            let inactive = |size| Block { size, requested: 0, state: BlockState::Inactive };
            let (mut blocks, mut next) = (Vec::new(), address);
            for (&start, active) in self.blocks.range(address..end) {
                blocks.extend([inactive(start.saturating_sub(next)), active.block]);
                next = start + active.block.size;
            }
            blocks.push(inactive(end.saturating_sub(next)));
            blocks.retain(|block| block.size > 0);
            let reservation = is_expandable.then_some([address, end - address]);
            Segment { address, stream, is_small, private_pool, reservation, blocks }
        };
        BlockTable { segments: self.mappings.iter().map(segment).collect() }
    }
}
