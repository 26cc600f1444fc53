//! Gives each distinct frame, stack and range name its number, and defines it once.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use crate::model::{Fact, Frame, FrameId, RangeId, Stack, StackId};

/// A job may put the step's number in each range's name.
const MAX_RANGE_NAMES: usize = 4096;

#[derive(Default)]
pub struct Catalog {
    frames: FxHashMap<Frame, FrameId>,
    stacks: FxHashMap<Stack, StackId>,
    ranges: FxHashMap<String, RangeId>,
    /// To be sent before the events that use them.
    pub definitions: Vec<Fact>,
}

impl Catalog {
    pub fn frame(&mut self, frame: Frame) -> FrameId {
        intern(&mut self.frames, frame, |id, frame| {
            self.definitions.push(Fact::Frame { id, frame })
        })
    }

    pub fn stack(&mut self, stack: Stack) -> StackId {
        if stack == Stack::default() {
            return 0;
        }
        intern(&mut self.stacks, stack, |id, stack| {
            self.definitions.push(Fact::Stack { id, stack })
        })
    }

    pub fn range(&mut self, name: String) -> RangeId {
        let has_room = self.ranges.len() < MAX_RANGE_NAMES || self.ranges.contains_key(&name);
        let name = if has_room { name } else { "(other ranges)".into() };
        intern(&mut self.ranges, name, |id, name| self.definitions.push(Fact::Range { id, name }))
    }
}

fn intern<T: Clone + Eq + Hash>(
    known: &mut FxHashMap<T, u32>,
    item: T,
    define: impl FnOnce(u32, T),
) -> u32 {
    let next = known.len() as u32 + 1;
    *known.entry(item).or_insert_with_key(|item| {
        define(next, item.clone());
        next
    })
}
