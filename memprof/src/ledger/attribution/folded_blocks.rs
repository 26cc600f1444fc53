//! The live blocks past the limit, which are counted by size and group and have no address.

use std::collections::BTreeMap;

use super::live_blocks::LiveBlock;
use crate::ledger::training::Sequence;

/// Stands for the size of a tally whose blocks may differ in size.
const MIXED: u64 = 0;
const MAX_BLOCKS: u64 = 1 << 28;

#[derive(Debug, Default)]
pub(super) struct FoldedBlocks {
    /// By size, and then by group.
    tallies: BTreeMap<(u64, u32), Tally>,
    /// How many blocks are folded now.
    pub count: u64,
    pub has_folded: bool,
    /// A folded block was freed, and which one was a guess.
    pub has_guessed: bool,
}

#[derive(Debug)]
pub(super) struct Tally {
    /// The oldest block, whose age stands for that of all.
    pub oldest: LiveBlock,
    pub count: u64,
    pub bytes: u64,
    /// The bytes that were allocated after a peak, and that peak.
    after_peak: (u64, Sequence),
}

impl Tally {
    /// How many of the bytes were already live at `peak`.
    pub fn bytes_at(&self, peak: Sequence) -> u64 {
        self.bytes.saturating_sub(self.bytes_after(peak))
    }

    fn bytes_after(&self, peak: Sequence) -> u64 {
        if self.after_peak.1 == peak { self.after_peak.0 } else { 0 }
    }
}

impl FoldedBlocks {
    pub fn tallies(&self) -> impl Iterator<Item = &Tally> {
        self.tallies.values()
    }

    /// Once there are `max_tallies`, a group's new sizes share one.
    pub fn add(&mut self, block: LiveBlock, peak: Sequence, max_tallies: usize) {
        let own = (block.size, block.group);
        let has_room = self.tallies.len() < max_tallies || self.tallies.contains_key(&own);
        let key = if has_room { own } else { (MIXED, block.group) };
        let empty = Tally { oldest: block, count: 0, bytes: 0, after_peak: (0, peak) };
        let tally = self.tallies.entry(key).or_insert(empty);
        if block.sequence < tally.oldest.sequence {
            tally.oldest = block;
        }
        tally.count += 1;
        tally.bytes = tally.bytes.saturating_add(block.size);
        if block.sequence > peak {
            tally.after_peak = (tally.bytes_after(peak).saturating_add(block.size), peak);
        }
        self.count += 1;
        self.has_folded = true;
    }

    /// Adds `count` blocks, whose total size `all` has.
    pub fn add_many(&mut self, all: LiveBlock, count: u64) {
        // A forged count must not keep a loop over the blocks going.
        let count = count.min(MAX_BLOCKS.saturating_sub(self.count)).max(1);
        let size = if all.size.is_multiple_of(count) { all.size / count } else { MIXED };
        let empty = Tally { oldest: all, count: 0, bytes: 0, after_peak: (0, 0) };
        let tally = self.tallies.entry((size, all.group)).or_insert(empty);
        (tally.count, tally.bytes) = (tally.count + count, tally.bytes.saturating_add(all.size));
        self.count += count;
        self.has_folded = true;
    }

    /// Removes a block of `size`, and says whether it was live at `peak`. If the size is unknown,
    /// the smallest block goes, so that the total errs on the high side.
    pub fn take(&mut self, size: Option<u64>, peak: Sequence) -> Option<(LiveBlock, bool)> {
        let first_of = |size| self.tallies.range((size, 0)..=(size, u32::MAX)).next();
        let (&key, _) = match size {
            Some(size) => first_of(size).or_else(|| first_of(MIXED)),
            None => self.tallies.first_key_value(),
        }?;
        let tally = self.tallies.get_mut(&key)?;
        let mean = tally.bytes / tally.count;
        let size = size.filter(|_| tally.count > 1).unwrap_or(mean).min(tally.bytes);
        let was_at_peak = tally.bytes_at(peak) >= size;
        if !was_at_peak {
            tally.after_peak.0 = tally.after_peak.0.saturating_sub(size);
        }
        (tally.count, tally.bytes) = (tally.count - 1, tally.bytes - size);
        let block = LiveBlock { size, ..tally.oldest };
        if tally.count == 0 {
            self.tallies.remove(&key);
        }
        self.count -= 1;
        Some((block, was_at_peak))
    }
}
