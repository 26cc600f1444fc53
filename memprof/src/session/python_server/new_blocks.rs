//! The GPU blocks that one piece of code allocates, such as a test: their peak, and which are left.
//!
//! Blocks are followed one by one, because a total would let an older block's free hide a new one.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::ledger::Ledger;
use crate::model::{Device, DeviceHeap, Event, EventKind, Frame, FrameId, HeapWalk, total};

const MAX_LINES: usize = 5;

/// The innermost frame of the user's code or, failing that, of any.
type Line = Option<FrameId>;

#[derive(Default)]
pub struct NewBlocks {
    /// While this is set, allocations are another's. Frees still count.
    pub is_paused: bool,
    gpus: BTreeMap<u8, Pool>,
}

#[derive(Default)]
struct Pool {
    live: u64,
    /// The live blocks, in the order of their allocation.
    blocks: BTreeMap<u64, Block>,
    positions: FxHashMap<u64, u64>,
    allocations: u64,
    /// The highest total before the oldest live block.
    earliest_peak: u64,
    peak: u64,
    is_at_peak: bool,
    lines: FxHashMap<Line, u64>,
    lines_at_peak: FxHashMap<Line, u64>,
}

struct Block {
    address: u64,
    size: u64,
    line: Line,
    /// The highest total from this block's allocation to that of the next live one.
    peak_since: u64,
}

/// The new blocks of one GPU. Without a heap walk, all that are left count as unnamed.
#[derive(Debug, Serialize)]
pub struct Usage {
    pub device: String,
    /// The peak leaves out the blocks of `native_bytes`.
    pub peak_bytes: u64,
    pub lines_at_peak: Vec<LineUsage>,
    pub left: Vec<Leftover>,
    /// What is left and no Python object leads to, such as a workspace of cuBLAS.
    pub native_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct LineUsage {
    pub bytes: u64,
    pub line: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Leftover {
    pub path: Option<String>,
    pub bytes: u64,
    pub blocks: u64,
    /// The line that allocated the largest of the blocks.
    pub line: Option<String>,
}

impl NewBlocks {
    pub fn observe(&mut self, event: &Event, ledger: &Ledger) {
        match event.kind {
            EventKind::Alloc { device: Device::Gpu(gpu), address, size, .. } if !self.is_paused => {
                let site = &ledger.stacks.stack(event.stack).site;
                let line = site.user_frame.or(site.frame);
                self.gpus.entry(gpu).or_default().allocate(address, size, line);
            }
            EventKind::Free { device: Device::Gpu(gpu), address, .. } => {
                self.gpus.get_mut(&gpu).into_iter().for_each(|pool| pool.free(address));
            }
            _ => {}
        }
    }

    pub fn usage(&self, ledger: &Ledger, walk: Option<&HeapWalk>) -> Vec<Usage> {
        let describe = |line: Line| ledger.stacks.frame(line?).map(describe_frame);
        let usage = |(&gpu, pool): (&u8, &Pool)| {
            let heap = walk.and_then(|it| it.device(Device::Gpu(gpu)));
            let is_whole = walk.is_some_and(|it| !it.is_cut && !it.was_busy);
            pool.usage(format!("cuda:{gpu}"), heap, is_whole, &describe)
        };
        self.gpus.iter().map(usage).collect()
    }
}

impl Pool {
    fn allocate(&mut self, address: u64, size: u64, line: Line) {
        self.free(address);
        self.live = self.live.saturating_add(size);
        self.allocations += 1;
        self.positions.insert(address, self.allocations);
        self.blocks.insert(self.allocations, Block { address, size, line, peak_since: self.live });
        let of_line = self.lines.entry(line).or_default();
        *of_line = of_line.saturating_add(size);
        if self.live > self.peak {
            (self.peak, self.is_at_peak) = (self.live, true);
        }
    }

    fn free(&mut self, address: u64) {
        let position = self.positions.remove(&address);
        let Some((position, block)) = position.and_then(|it| self.blocks.remove_entry(&it)) else {
            return;
        };
        if std::mem::take(&mut self.is_at_peak) {
            self.lines_at_peak.clone_from(&self.lines);
        }
        self.live = self.live.saturating_sub(block.size);
        self.lines.entry(block.line).and_modify(|it| *it = it.saturating_sub(block.size));
        let earlier = self.blocks.range_mut(..position).next_back();
        let peak = earlier.map_or(&mut self.earliest_peak, |(_, it)| &mut it.peak_since);
        *peak = block.peak_since.max(*peak);
    }

    /// The peak, had the live blocks at these addresses never been allocated.
    fn peak_without(&self, addresses: &BTreeSet<u64>) -> u64 {
        let peaks = self.blocks.values().scan(0, |excluded: &mut u64, block| {
            if addresses.contains(&block.address) {
                *excluded = excluded.saturating_add(block.size);
            }
            Some(block.peak_since.saturating_sub(*excluded))
        });
        peaks.fold(self.earliest_peak, u64::max)
    }

    fn usage(
        &self,
        device: String,
        heap: Option<&DeviceHeap>,
        is_whole_walk: bool,
        describe: &dyn Fn(Line) -> Option<String>,
    ) -> Usage {
        let tensors = heap.map_or(&[][..], |it| &it.tensors);
        let holders: FxHashMap<_, _> = tensors.iter().map(|it| (it.address, it.holder)).collect();
        // A block is known to have no holder only if the walk lists every block that has one.
        let lists_all = is_whole_walk
            && heap.is_some_and(|it| total(tensors.iter().map(|it| it.bytes)) == it.explained());
        let (native, held): (Vec<_>, Vec<_>) =
            self.blocks.values().partition(|it| lists_all && !holders.contains_key(&it.address));

        let mut by_path: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for block in held {
            let index = holders.get(&block.address).copied().flatten();
            let holder = index.and_then(|index| heap?.holders.get(index as usize));
            by_path.entry(holder.map(|it| &it.path)).or_default().push(block);
        }
        let left = by_path.into_iter().map(|(path, blocks)| Leftover {
            path: path.map(ToString::to_string),
            bytes: total(blocks.iter().map(|it| it.size)),
            blocks: blocks.len() as u64,
            line: blocks.iter().max_by_key(|it| it.size).and_then(|it| describe(it.line)),
        });
        let mut left: Vec<_> = left.collect();
        left.sort_by_key(|it| std::cmp::Reverse(it.bytes));

        let lines = if self.is_at_peak { &self.lines } else { &self.lines_at_peak };
        let mut lines: Vec<_> = lines.iter().filter(|it| *it.1 > 0).collect();
        lines.sort_by_key(|&(line, bytes)| (std::cmp::Reverse(bytes), line));
        let lines = lines.into_iter().take(MAX_LINES);
        Usage {
            device,
            peak_bytes: self.peak_without(&native.iter().map(|it| it.address).collect()),
            lines_at_peak: lines
                .map(|(&line, &bytes)| LineUsage { bytes, line: describe(line) })
                .collect(),
            left,
            native_bytes: total(native.iter().map(|it| it.size)),
        }
    }
}

fn describe_frame(frame: &Frame) -> String {
    let source = frame.source.as_ref().map(|text| format!(":  {text}")).unwrap_or_default();
    crate::view::format::plain(&(frame.location() + &source))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::{Extension, Level, WalkReason};
    use crate::testing::heap::Walk;
    use crate::testing::{GIB, MIB, Trace};

    /// Follows the events from the `first` on, with the trace's last walk.
    fn usage(trace: &Trace, first: usize) -> Usage {
        let (mut blocks, ledger, events) = (NewBlocks::default(), trace.ledger(), trace.events());
        events[first..].iter().for_each(|event| blocks.observe(event, &ledger));
        let walk = events.iter().rev().find_map(|it| match Extension::of(it.as_fact()?)? {
            Extension::Heap(walk) => Some(walk),
            _ => None,
        });
        blocks.usage(&ledger, walk.as_deref()).remove(0)
    }

    fn job() -> Trace {
        let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
        trace.spawn(100, "pytest").load_torch();
        trace
    }

    #[test]
    fn freeing_an_older_block_hides_neither_a_leftover_nor_the_peak() {
        let mut trace = job();
        let older = trace.alloc(GIB);
        let first = trace.events().len();
        trace.free(older).at(&[("test_a.py", 3, "test")]).alloc(4 * MIB);
        trace.at(&[("test_a.py", 4, "test")]).temporary(8 * MIB);

        let Usage { peak_bytes, lines_at_peak, left, .. } = usage(&trace, first);
        assert_eq!((peak_bytes, left[0].bytes, &left[0].path), (12 * MIB, 4 * MIB, &None));
        let lines = lines_at_peak.iter().map(|it| (it.bytes, &it.line.as_ref().unwrap()[..11]));
        assert_eq!(Vec::from_iter(lines), [(8 * MIB, "test_a.py:4"), (4 * MIB, "test_a.py:3")]);
    }

    #[test]
    fn a_block_is_native_only_if_a_whole_walk_finds_no_holder() {
        let mut trace = job();
        let kept = trace.alloc(4 * MIB);
        trace.alloc(8 * MIB);
        let unwalked = usage(&trace, 0);
        assert_eq!((unwalked.native_bytes, unwalked.left[0].bytes), (0, 12 * MIB));

        Walk::new(&trace, WalkReason::Request)
            .holder("cache[*]", &[(kept, 4 * MIB)])
            .add_to(&mut trace);
        let Usage { peak_bytes, native_bytes, left, .. } = usage(&trace, 0);
        assert_eq!((peak_bytes, native_bytes, left.len()), (4 * MIB, 8 * MIB, 1));
        assert_eq!((left[0].path.as_deref(), left[0].bytes), (Some("cache[*]"), 4 * MIB));
    }

    proptest! {
        /// Each step allocates a block at an address or, if one is there, frees that.
        #[test]
        fn a_peak_without_some_blocks_is_that_of_a_run_without_them(
            steps in prop::collection::vec((0..8_u64, 1..100_u64), 0..60),
            excluded in prop::collection::btree_set(0..8_u64, 0..4),
        ) {
            let (mut pool, mut live, mut history) = (Pool::default(), BTreeMap::new(), Vec::new());
            for (index, (address, size)) in steps.into_iter().enumerate() {
                if live.remove(&address).is_some() {
                    pool.free(address);
                } else {
                    live.insert(address, (index, size));
                    pool.allocate(address, size, None);
                }
                history.push(live.clone());
            }
            let counts = |it: &(&u64, _)| !excluded.contains(it.0) || live.get(it.0) != Some(it.1);
            let totals = history.iter().map(|all| all.iter().filter(counts).map(|it| it.1.1).sum());
            prop_assert_eq!(pool.peak_without(&excluded), totals.max().unwrap_or(0));
        }
    }
}
