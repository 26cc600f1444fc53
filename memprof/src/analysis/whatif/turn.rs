//! What a replay consumes: one device's requests, a turn of the job's loop at a time.

use std::ops::Range;
use std::sync::Arc;

use super::allocator::Placement;
use crate::ledger::Phase;
use crate::model::{Nanos, StackId};

const MAX_SCRATCH_FLAG_BYTES: u64 = 4096;

/// Blocks are numbered in order of allocation.
pub type BlockId = u64;

/// No recorded block has this id, so an edit can use it for a temporary.
pub const SPARE_ID: BlockId = BlockId::MAX;

/// One forward pass with its backward pass and, if it ends a step, the optimizer's work. Setup is
/// a turn too, and so is each stretch of a job that has no loop.
#[derive(Clone, Debug, Default)]
pub struct Turn {
    /// Turns are numbered from 0, and steps from 1.
    pub number: u64,
    pub step: u32,
    pub ops: Vec<Op>,
    /// The ops from the start of the first backward pass to the end of the last.
    pub backward: Option<Range<usize>>,
    /// The loop ended the turn, and not the limit on its length or the end of the trace.
    pub is_whole: bool,
    pub ends_step: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Op {
    Alloc(Allocation),
    Free(BlockId),
    /// The recorded allocator refused this request.
    Refused(Allocation),
    EmptyCache,
    /// The job changed the allocator's settings by a call.
    Settings(Arc<str>),
    /// The job set its memory fraction, to this many bytes of the recorded device.
    Limit(u64),
    /// The libraries outside the pool now hold `total`, after a call at `at`.
    Libraries {
        total: u64,
        at: Origin,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub time: Nanos,
    pub stack: StackId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub id: BlockId,
    pub size: u64,
    pub address: u64,
    pub at: Origin,
    pub fate: Fate,
    pub stream: u16,
    pub phase: Phase,
}

/// When a block is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// By the op at this index of its own turn.
    InTurn(u32),
    InNextTurn {
        before_backward: bool,
    },
    /// After that, or never.
    Later,
}

impl Allocation {
    pub fn placement(&self) -> Placement {
        Placement { size: self.size, stream: self.stream, address: self.address }
    }

    /// The index of the op that frees it, or `usize::MAX` if it outlives its turn.
    pub fn freed_at(&self) -> usize {
        if let Fate::InTurn(index) = self.fate { index as usize } else { usize::MAX }
    }
}

impl Op {
    /// The request, whether or not it was granted.
    pub fn request(&self) -> Option<&Allocation> {
        if let Self::Alloc(it) | Self::Refused(it) = self { Some(it) } else { None }
    }

    /// The op, with its request's size changed.
    pub fn resized(&self, size: impl FnOnce(&Allocation) -> u64) -> Self {
        match self {
            Self::Alloc(it) => Self::Alloc(Allocation { size: size(it), ..*it }),
            Self::Refused(it) => Self::Refused(Allocation { size: size(it), ..*it }),
            other => other.clone(),
        }
    }
}

impl Turn {
    /// Each request, with its index among the ops.
    pub fn requests(&self) -> impl DoubleEndedIterator<Item = (usize, &Allocation)> + Clone {
        self.ops.iter().enumerate().filter_map(|(index, op)| Some((index, op.request()?)))
    }

    /// Whether the backward pass frees the block.
    pub fn is_freed_by_backward(&self, block: &Allocation) -> bool {
        self.backward.as_ref().is_some_and(|it| it.contains(&block.freed_at()))
    }

    /// Whether the op at `index` makes a reduction's scratch buffer: a tiny second block follows
    /// it, and both are freed at once.
    pub fn is_scratch_buffer(&self, index: usize) -> bool {
        match self.ops.get(index..index + 2) {
            Some([Op::Alloc(buffer), Op::Alloc(flags)]) => {
                flags.size <= MAX_SCRATCH_FLAG_BYTES
                    && buffer.freed_at().max(flags.freed_at()) == index + 3
            }
            _ => false,
        }
    }

    /// Whether the op at `index` makes either of those two blocks.
    pub fn is_scratch(&self, index: usize) -> bool {
        self.is_scratch_buffer(index) || index > 0 && self.is_scratch_buffer(index - 1)
    }

    /// Whether the block was made by the backward pass, and outlives it.
    pub fn outlives_backward(&self, block: &Allocation) -> bool {
        block.phase == Phase::Backward
            && self.backward.as_ref().is_some_and(|it| block.freed_at() >= it.end)
    }
}
