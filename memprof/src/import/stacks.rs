//! Numbers the frames and stacks of an imported trace.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use crate::model::{Event, Fact, Frame, FrameId, ProcessId, RangeId, Stack, StackId};

/// The ledger keeps no more of a stack.
pub const MAX_FRAMES: usize = 1024;

pub type Interner<T> = IndexSet<T, FxBuildHasher>;

/// A path with Linux's separators, by which a frame's package is known.
pub fn portable_path(path: &str) -> String {
    path.replace('\\', "/")
}

#[derive(Default)]
pub struct StackTable {
    frames: Interner<Frame>,
    stacks: Interner<Stack>,
    ranges: Interner<String>,
}

impl StackTable {
    pub fn frame(&mut self, frame: Frame) -> FrameId {
        self.frames.insert_full(frame).0 as FrameId + 1
    }

    /// `frames` has the innermost first.
    pub fn stack(&mut self, mut frames: Vec<FrameId>, in_backward: bool) -> StackId {
        if frames.is_empty() && !in_backward {
            return 0;
        }
        let is_cut = frames.len() > MAX_FRAMES;
        frames.truncate(MAX_FRAMES);
        self.stacks.insert_full(Stack { frames, is_cut, in_backward }).0 as StackId + 1
    }

    /// The profiler's numbered steps count as one range.
    pub fn range(&mut self, name: &str) -> RangeId {
        let name = if name.starts_with("ProfilerStep#") { "ProfilerStep" } else { name };
        let index = self.ranges.get_index_of(name);
        index.unwrap_or_else(|| self.ranges.insert_full(name.into()).0) as RangeId + 1
    }

    pub fn definitions(&self) -> impl Iterator<Item = Event> {
        let frames = (1..).zip(&self.frames).map(|(id, it)| Fact::Frame { id, frame: it.clone() });
        let stacks = (1..).zip(&self.stacks).map(|(id, it)| Fact::Stack { id, stack: it.clone() });
        let ranges = (1..).zip(&self.ranges).map(|(id, it)| Fact::Range { id, name: it.clone() });
        frames.chain(stacks).chain(ranges).map(|fact| Event::fact(0, ProcessId::NODE, fact))
    }
}
