//! One entry of a snapshot's history.

use std::ops::Range;

/// No device has this much, and sums of many such sizes do not overflow.
pub const MAX_BYTES: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Alloc,
    /// The tensor is gone, but another stream may still use its block.
    FreeRequested,
    FreeCompleted,
    /// Both of those.
    Free,
    SegmentAlloc,
    SegmentFree,
    SegmentMap,
    SegmentUnmap,
    Oom,
    /// A `record_function` range, whose id is the entry's `size`.
    RangeEntered,
    /// The same, for one of an optimizer's.
    OptimizerEntered,
    RangeLeft,
    Other,
}

impl Action {
    pub fn releases_memory(self) -> bool {
        matches!(self, Self::SegmentFree | Self::SegmentUnmap)
    }
}

/// What the job's loop does just before an entry, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks(u8);

impl Marks {
    pub const BACKWARD_ENDED: Self = Self(1);
    pub const STEP_LEFT: Self = Self(2);
    pub const STEP_ENTERED: Self = Self(4);
    pub const BACKWARD_BEGAN: Self = Self(8);
    pub const EMPTY_CACHE: Self = Self(16);
    /// The pool empties its cache to try a request again.
    pub const RETRY: Self = Self(32);

    pub fn add(&mut self, other: Self) {
        self.0 |= other.0;
    }

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// A gigabyte has ten million of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// In nanoseconds since 1970, or 0 before PyTorch 2.2.
    pub time: u64,
    /// For an OOM, the device's free bytes.
    pub address: u64,
    /// What was requested.
    pub size: u64,
    /// The size of the block, which the file does not have.
    pub block_size: u64,
    /// An index into the file's stacks, until it is replaced by the trace's id.
    pub stack: u32,
    /// An index into the file's streams.
    pub stream: u16,
    pub action: Action,
    pub marks: Marks,
}

/// The entries of several histories in order of time, each with the number of its history.
pub struct Merge(pub Vec<Range<usize>>);

impl Merge {
    #[inline]
    pub fn next(&mut self, entries: &[Entry]) -> Option<(usize, usize)> {
        let unfinished = self.0.iter_mut().enumerate().filter(|it| it.1.start < it.1.end);
        let (number, history) = unfinished.min_by_key(|it| entries[it.1.start].time)?;
        Some((number, history.next()?))
    }
}
