//! Who holds a device's memory, written as the differences between one kept moment and the next.

use std::collections::hash_map::Entry;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Serialize;

use super::catalog::Source;
use super::columns::{Changes, Placements, signed};
use crate::ledger::{BlockChange, Process};
use crate::model::{Device, total};

/// Listing the segments anew after each driver call takes at most this many steps in all.
const MAX_SEGMENT_READS: usize = 20_000_000;

#[derive(Default, Serialize)]
pub(super) struct Holdings {
    pub sources: IndexSet<Source, FxBuildHasher>,
    pub sums: Changes,
    pub blocks: Placements,
    pub segments: Placements,
}

#[derive(Default)]
pub(super) struct HoldingsWriter {
    pub written: Holdings,
    /// The bytes that each source has gained since the last moment, and whether it is in `changed`.
    gains: Vec<(i64, bool)>,
    changed: Vec<usize>,
    /// By address, size and source, 1 for a block that has come since the last map, and -1 for one
    /// that has gone.
    moved: FxHashMap<(u64, u64, usize), i8>,
    /// How many more changes the maps may take. They end for good when one would need more.
    map_room: Option<usize>,
    /// The segments of the last map, and the pool's if they have been read since.
    mapped: Vec<(u64, u64)>,
    segments: Option<Vec<(u64, u64)>>,
    /// The sum of the segments that were read last, unless they may have changed.
    reserved: Option<u64>,
    segment_reads: usize,
}

impl Holdings {
    fn map_changes(&self) -> usize {
        self.blocks.changes.keys.len() + self.segments.changes.keys.len()
    }
}

impl HoldingsWriter {
    pub fn new(map_room: Option<usize>) -> Self {
        Self { map_room, ..Self::default() }
    }

    /// Returns the bytes that `source` has gained. Only a pool's tensors are `in_map`.
    #[inline]
    pub fn apply(&mut self, source: Source, change: BlockChange, in_map: bool) -> i64 {
        let (source, is_new) = self.written.sources.insert_full(source);
        if is_new {
            self.gains.push((0, false));
        }
        let sign = if change.is_freed { -1 } else { 1 };
        let (bytes, (gain, is_listed)) =
            (signed(change.size) * i64::from(sign), &mut self.gains[source]);
        *gain = gain.wrapping_add(bytes);
        if !std::mem::replace(is_listed, true) {
            self.changed.push(source);
        }
        if let Some(room) = self.map_room.filter(|_| in_map) {
            match self.moved.entry((change.address, change.size, source)) {
                Entry::Occupied(undone) => drop(undone.remove()),
                Entry::Vacant(entry) => drop(entry.insert(sign)),
            }
            if self.moved.len() > room {
                (self.map_room, self.moved) = Default::default();
            }
        }
        bytes
    }

    pub fn forget_segments(&mut self) {
        self.reserved = None;
    }

    /// How many changes [`Self::write_sums`] would write.
    pub fn sums_cost(&self) -> usize {
        self.changed.iter().filter(|&&source| self.gains[source].0 != 0).count()
    }

    pub fn map_cost(&self) -> usize {
        self.moved.len()
    }

    pub fn write_sums(&mut self, row: usize) {
        for source in self.changed.drain(..) {
            if let (bytes, _) = std::mem::take(&mut self.gains[source])
                && bytes != 0
            {
                self.written.sums.push(row, source, bytes);
            }
        }
    }

    /// Returns false, and writes nothing, unless the traced blocks and segments are the whole pool.
    pub fn write_map(&mut self, row: usize, process: &Process, device: Device) -> bool {
        let Some(pool) = process.accounts().get(&device).map(|it| &it.pool) else { return false };
        if self.map_room.is_none()
            || self.segment_reads > MAX_SEGMENT_READS
            || pool.tensors.has_folded()
            || pool.allocated.bytes.current() != Some(pool.tensors.live())
            || pool.reserved.current() != Some(self.reserved(process, device))
        {
            return false;
        }
        let before = self.written.map_changes();
        // An emptied table keeps its capacity, which the next drain would have to walk.
        let mut moved = Vec::from_iter(std::mem::take(&mut self.moved));
        // A block leaves before another takes its address.
        moved.sort_unstable_by_key(|&(block, sign)| (sign, block));
        for ((address, size, source), sign) in moved {
            self.written.blocks.push(row, source, address, signed(size) * i64::from(sign));
        }
        if let Some(now) = self.segments.take() {
            for (from, other, sign) in [(&self.mapped, &now, -1), (&now, &self.mapped, 1)] {
                for &(address, size) in from.iter().filter(|it| other.binary_search(it).is_err()) {
                    self.written.segments.push(row, 0, address, signed(size) * sign);
                }
            }
            self.mapped = now;
        }
        let cost = self.written.map_changes() - before;
        self.map_room = self.map_room.and_then(|room| room.checked_sub(cost));
        true
    }

    fn reserved(&mut self, process: &Process, device: Device) -> u64 {
        *self.reserved.get_or_insert_with(|| {
            let segments = self.segments.insert(process.pool_segments(device));
            self.segment_reads += segments.len();
            total(segments.iter().map(|it| it.1))
        })
    }
}
