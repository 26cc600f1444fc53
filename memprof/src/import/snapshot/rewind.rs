//! Works out what a history leaves out: the pool at its start, and the size of each block.
//!
//! A snapshot has the final state, and a history that may be a ring. The history has only requested
//! sizes, and a block is up to 1 MiB larger if the rest of a free block was not worth splitting off.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::contents::DeviceContents;
use super::entry::{Action, Entry};
use super::pool::{ActiveBlock, Origin, Pool};
use crate::model::{AllocatorSettings, Block, BlockState, BlockTable};

/// The ledger describes this many of the first OOMs, and as many of the last.
const DESCRIBED_OOMS: usize = 8;
/// PyTorch copies the history and then the state, and other threads may work between the two.
const MAX_LATE_CHANGES: usize = 256;

#[derive(Default)]
pub struct Rewound {
    pub initial: Pool,
    /// The pool at some of the OOMs, by the index of the entry in the device's history.
    pub at_ooms: BTreeMap<usize, BlockTable>,
    /// The history does not lead all the way to the final state.
    pub ends_early: bool,
    /// Blocks are larger than the known settings make them.
    pub has_other_rounding: bool,
}

pub struct Rewinder<'a> {
    pub device: &'a DeviceContents,
    pub streams: &'a [u64],
    pub settings: &'a AllocatorSettings,
}

impl Rewinder<'_> {
    /// Fills in each entry's `block_size`. `None` if the history contradicts itself or the state.
    pub fn run(&self, history: &mut [Entry]) -> Option<Rewound> {
        let mut rewound = Rewound { initial: self.initial(history)?, ..Rewound::default() };
        let (mut end, mut is_corrected) = self.play(history, &mut rewound)?;
        if is_corrected {
            (end, is_corrected) = self.play(history, &mut rewound)?;
        }
        let active = |table: &BlockTable| {
            let blocks = table.blocks().filter(|it| it.2.state == BlockState::ActiveAllocated);
            blocks.map(|(_, address, it)| (address, it.size)).collect::<FxHashMap<_, _>>()
        };
        let (table, stated) = (end.table(), &self.device.table);
        let (reached, wanted) = (active(&table), active(stated));
        let common = reached.iter().filter(|&(at, size)| wanted.get(at) == Some(size)).count();
        let differences = reached.len() + wanted.len() - 2 * common;
        rewound.ends_early = differences > 0 || table.reserved() != stated.reserved();
        (differences <= MAX_LATE_CHANGES && !is_corrected).then_some(rewound)
    }

    /// Also gives each block that is still in the final state its size from there.
    fn initial(&self, history: &mut [Entry]) -> Option<Pool> {
        let mut pool = Pool::with_segments(&self.device.table);
        for entry in history.iter().rev().filter(|it| is_of_segment(it)) {
            // A failure shows again when the history is played.
            pool.change_segments(entry, self.streams[usize::from(entry.stream)], true);
        }
        // Each address that has been used: its live block's entry, if it has one.
        let mut used: FxHashMap<u64, Option<usize>> = FxHashMap::default();
        let mut freed = BTreeMap::new();
        for (index, entry) in history.iter().enumerate() {
            let live = match entry.action {
                Action::Alloc => Some(index),
                Action::Free | Action::FreeRequested | Action::FreeCompleted => None,
                _ => continue,
            };
            if used.insert(entry.address, live).is_none() && live.is_none() {
                freed.insert(entry.address, entry.size);
            }
        }
        let stacks: FxHashMap<_, _> = self.device.stacks.iter().copied().collect();
        for (_, address, block) in self.device.table.blocks() {
            match used.get(&address) {
                _ if block.state == BlockState::Inactive => {}
                Some(&Some(index)) if history[index].size == block.requested => {
                    history[index].block_size = block.size
                }
                None if pool.is_mapped(address, address + block.size) => {
                    let stack = stacks.get(&address).copied().unwrap_or(0);
                    pool.blocks
                        .insert(address, ActiveBlock { block, stack, origin: Origin::Final });
                }
                _ => {}
            }
        }
        for (address, requested) in freed.into_iter().rev() {
            while let Some(late) = pool.overlapping(address, address + requested.max(1)) {
                pool.blocks.remove(&late).filter(|it| it.origin == Origin::Final)?;
            }
            let size = pool.block_size(address, requested, self.settings)?;
            let block = Block { size, requested, state: BlockState::ActiveAllocated };
            pool.blocks.insert(address, ActiveBlock { block, stack: 0, origin: Origin::Freed });
        }
        Some(pool)
    }

    /// Returns the pool at the end, and whether the history has corrected the initial one.
    fn play(&self, history: &mut [Entry], rewound: &mut Rewound) -> Option<(Pool, bool)> {
        let (mut pool, mut is_corrected) = (rewound.initial.clone(), false);
        let completes =
            history.iter().any(|it| matches!(it.action, Action::Free | Action::FreeCompleted));
        let all_ooms = history.iter().filter(|it| it.action == Action::Oom).count();
        let mut ooms = 0;
        let finals: FxHashMap<_, _> =
            self.device.table.blocks().map(|(_, address, block)| (address, block)).collect();
        for (index, entry) in history.iter_mut().enumerate() {
            match entry.action {
                Action::Alloc => {
                    let is_final = finals.get(&entry.address).is_some_and(|it| {
                        (it.requested, it.size) == (entry.size, entry.block_size)
                    });
                    is_corrected |= correct(&mut pool, &mut rewound.initial, entry)?;
                    let size = pool.block_size(entry.address, entry.size, self.settings)?;
                    if is_final && size != entry.block_size {
                        rewound.has_other_rounding = true;
                        let end = entry.address + entry.block_size;
                        pool.overlapping(entry.address, end).is_none().then_some(())?;
                    } else {
                        entry.block_size = size;
                    }
                    let (size, requested) = (entry.block_size, entry.size);
                    let block = Block { size, requested, state: BlockState::ActiveAllocated };
                    let active = ActiveBlock { block, stack: entry.stack, origin: Origin::History };
                    pool.blocks.insert(entry.address, active);
                }
                Action::Free | Action::FreeRequested | Action::FreeCompleted => {
                    free(&mut pool, entry, completes)?
                }
                Action::Oom => {
                    ooms += 1;
                    if ooms <= DESCRIBED_OOMS || ooms + DESCRIBED_OOMS > all_ooms {
                        rewound.at_ooms.insert(index, pool.table());
                    }
                }
                _ if is_of_segment(entry) => {
                    let stream = self.streams[usize::from(entry.stream)];
                    pool.change_segments(entry, stream, false).then_some(())?
                }
                _ => {}
            }
        }
        Some((pool, is_corrected))
    }
}

fn is_of_segment(entry: &Entry) -> bool {
    entry.action.releases_memory()
        || matches!(entry.action, Action::SegmentAlloc | Action::SegmentMap)
}

/// Learns of the initial blocks from where an allocation lies. Returns whether one has changed.
fn correct(pool: &mut Pool, initial: &mut Pool, entry: &Entry) -> Option<bool> {
    let mut is_corrected = false;
    while let Some(late) = pool.overlapping(entry.address, entry.address + entry.size.max(1)) {
        pool.blocks.remove(&late).filter(|it| it.origin == Origin::Final)?;
        is_corrected = initial.blocks.remove(&late).is_some();
    }
    if let Some(before) = pool.short_guess_before(entry.address) {
        for pool in [pool, initial] {
            pool.blocks.get_mut(&before)?.block.size = entry.address - before;
        }
        is_corrected = true;
    }
    Some(is_corrected)
}

/// `skip_actions` may have left out either half of a free. `block_size` is what stops being allocated.
fn free(pool: &mut Pool, entry: &mut Entry, completes: bool) -> Option<()> {
    let active = pool.blocks.get_mut(&entry.address)?;
    let was_allocated = active.block.state == BlockState::ActiveAllocated;
    entry.block_size = if was_allocated { active.block.size } else { 0 };
    active.block.state = BlockState::ActivePendingFree;
    // Unless frees record their own stacks, they repeat the allocation's, which says nothing.
    if active.origin != Origin::History || active.stack == entry.stack {
        entry.stack = 0;
    }
    if entry.action != Action::FreeRequested || !completes {
        pool.blocks.remove(&entry.address);
    }
    Some(())
}
