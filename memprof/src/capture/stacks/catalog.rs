//! Gives each distinct frame, stack and range name its number, and defines it once.

use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{Extension, Fact, Frame, FrameId, ProcessId, RangeId, Stack, StackId};

/// A job may put the step's number in each range's name.
const MAX_RANGE_NAMES: usize = 4096;
/// Past this many stacks, new ones are no longer told apart by their modules.
const MAX_STACKS_FOR_MODULES: usize = 1 << 15;

#[derive(Default)]
pub struct Catalog {
    frames: Interner<Frame>,
    /// Each stack, with the `nn.Module` that it was taken in, or 0.
    stacks: Interner<(Stack, u64)>,
    ranges: Interner<String>,
    /// The process that asks for numbers now, if they are to be retired after its exit.
    pub user: Option<ProcessId>,
    /// New definitions, which must be sent before the events that use them.
    pub definitions: Vec<Fact>,
}

/// An id is never given twice, so a retired one cannot name something else.
#[derive(Default)]
struct Interner<T> {
    ids: FxHashMap<T, u32>,
    last_id: u32,
    by_user: FxHashMap<ProcessId, FxHashSet<u32>>,
}

impl Catalog {
    /// A catalog whose ids follow those of an earlier one.
    pub fn after(last_id: u32) -> Self {
        let mut catalog = Self::default();
        (catalog.frames.last_id, catalog.stacks.last_id) = (last_id, last_id);
        catalog.ranges.last_id = last_id;
        catalog
    }

    pub fn frame(&mut self, frame: Frame) -> FrameId {
        let define = |id, frame| self.definitions.push(Fact::Frame { id, frame });
        self.frames.intern(frame, self.user, define)
    }

    pub fn stack(&mut self, stack: Stack) -> StackId {
        if stack == Stack::default() {
            return 0;
        }
        let define = |id, (stack, _)| self.definitions.push(Fact::Stack { id, stack });
        self.stacks.intern((stack, 0), self.user, define)
    }

    /// The id of a stack that was taken in a call of the `nn.Module` at address `module`.
    pub fn module_stack(&mut self, stack: Stack, module: u64) -> StackId {
        if module == 0 {
            return self.stack(stack);
        }
        let (plain, key) = (self.stack(stack.clone()), (stack, module));
        let known = &self.stacks.ids;
        if plain == 0 || known.len() >= MAX_STACKS_FOR_MODULES && !known.contains_key(&key) {
            return plain;
        }
        self.stacks.intern(key, self.user, |id, (stack, _)| {
            let call = Extension::ModuleCall { stack: id, plain, module };
            self.definitions.extend([Fact::Stack { id, stack }, call.into()]);
        })
    }

    pub fn range(&mut self, name: String) -> RangeId {
        let known = &self.ranges.ids;
        let has_room = known.len() < MAX_RANGE_NAMES || known.contains_key(&name);
        let name = if has_room { name } else { "(other ranges)".into() };
        self.ranges.intern(name, None, |id, name| self.definitions.push(Fact::Range { id, name }))
    }

    /// Forgets the frames and stacks that no running process has used, and returns the fact that
    /// says so.
    pub fn retire_unused(&mut self, is_running: impl Fn(ProcessId) -> bool) -> Option<Fact> {
        let (stacks, frames) = (self.stacks.retire(&is_running), self.frames.retire(&is_running));
        let has_any = !stacks.is_empty() || !frames.is_empty();
        has_any.then(|| Extension::Retired { stacks, frames }.into())
    }
}

impl<T: Clone + Eq + Hash> Interner<T> {
    fn intern(&mut self, item: T, user: Option<ProcessId>, define: impl FnOnce(u32, T)) -> u32 {
        let id = *self.ids.entry(item).or_insert_with_key(|item| {
            self.last_id += 1;
            define(self.last_id, item.clone());
            self.last_id
        });
        if let Some(user) = user {
            self.by_user.entry(user).or_default().insert(id);
        }
        id
    }

    fn retire(&mut self, is_running: impl Fn(ProcessId) -> bool) -> Vec<u32> {
        let exited = self.by_user.extract_if(|&user, _| !is_running(user));
        let mut unused: FxHashSet<u32> = exited.flat_map(|(_, ids)| ids).collect();
        unused.retain(|id| !self.by_user.values().any(|used| used.contains(id)));
        if !unused.is_empty() {
            self.ids.retain(|_, id| !unused.contains(id));
            self.ids.shrink_to(2 * self.ids.len());
        }
        let mut unused = Vec::from_iter(unused);
        unused.sort_unstable();
        unused
    }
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
    fn a_stack_is_retired_with_its_last_user_and_its_id_is_not_reused() {
        let mut catalog = Catalog::after(10);
        let stack = |catalog: &mut Catalog, user, frame| {
            catalog.user = Some(ProcessId(user));
            catalog.stack(Stack { frames: vec![frame], ..Stack::default() })
        };
        let ids = [(1, 4), (1, 5), (2, 5)].map(|(user, frame)| stack(&mut catalog, user, frame));
        assert_eq!(ids, [11, 12, 12]);

        let retired = Extension::Retired { stacks: vec![11], frames: Vec::new() };
        assert_eq!(catalog.retire_unused(|user| user == ProcessId(2)), Some(retired.into()));
        assert_eq!(catalog.retire_unused(|user| user == ProcessId(2)), None);
        assert_eq!([4, 5].map(|frame| stack(&mut catalog, 2, frame)), [13, 12]);
    }

    #[test]
    fn range_names_past_the_limit_share_one_id() {
        let mut catalog = Catalog::default();
        let ids: Vec<_> = (0..5000).map(|step| catalog.range(format!("step {step}"))).collect();
        assert_eq!([ids[4095], ids[4096], ids[4999]], [4096, 4097, 4097]);
        assert_eq!(catalog.range("step 0".into()), 1);
    }
}
