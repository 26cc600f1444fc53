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
    /// New definitions, which must be sent before the events that use them.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stack_is_defined_once_and_the_empty_one_never() {
        let mut catalog = Catalog::default();
        let stack = |frames: &[FrameId]| Stack { frames: frames.into(), ..Stack::default() };
        let ids = [&[4, 5][..], &[], &[5], &[4, 5]].map(|frames| catalog.stack(stack(frames)));
        assert_eq!(ids, [1, 0, 2, 1]);
        assert_eq!(
            catalog.definitions,
            [
                Fact::Stack { id: 1, stack: stack(&[4, 5]) },
                Fact::Stack { id: 2, stack: stack(&[5]) }
            ]
        );
    }

    #[test]
    fn range_names_past_the_limit_share_one_id() {
        let mut catalog = Catalog::default();
        let ids: Vec<_> = (0..5000).map(|step| catalog.range(format!("step {step}"))).collect();
        assert_eq!([ids[4095], ids[4096], ids[4999]], [4096, 4097, 4097]);
        assert_eq!(catalog.range("step 0".into()), 1);
    }
}
