//! A recording's frames and stacks, each with what the ledger needs to know of it.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::call_path::CallPath;
use super::library_loops::is_library_loop;
use crate::model::{
    BEFORE_TRACING, Extension, Fact, Frame, FrameId, Origin, Owner, RangeId, Stack, StackId,
};

/// The collector sends far fewer, so only a forged file reaches this.
const MAX_STACK_FRAMES: usize = 1024;

/// Functions of frameworks and packages that allocate a model's tensors one after another.
const LOADERS: [&str; 7] = [
    "__init__",
    "_apply",
    "load",
    "load_file",
    "load_state_dict",
    "from_pretrained",
    "__deepcopy__",
];

#[derive(Debug)]
pub struct Stacks {
    frames: FxHashMap<FrameId, Frame>,
    /// By file and name, the first frame that was seen in each function.
    functions: FxHashMap<(Option<String>, Option<String>), FrameId>,
    stacks: FxHashMap<StackId, KnownStack>,
    range_names: FxHashMap<RangeId, String>,
    none: KnownStack,
    /// The stacks and frames that no later event will use.
    retired_stacks: BTreeSet<StackId>,
    retired_frames: BTreeSet<FrameId>,
}

#[derive(Debug, Default)]
pub struct KnownStack {
    pub stack: Stack,
    pub site: AllocationSite,
    /// The user's and the packages' functions on the stack, once each.
    pub(super) functions: Vec<FrameId>,
    /// For a stack inside a `torch.nn.Module` call, the frame that made the outermost such call.
    pub(crate) module_call: Option<FrameId>,
    /// That call has called another module.
    pub(super) is_in_submodule: bool,
    /// The stack is inside a training library's evaluation loop.
    pub(super) in_evaluation_loop: bool,
    /// The stack builds, moves or loads a model.
    pub is_loading: bool,
    /// The address of the innermost `nn.Module` being called, and the id of these frames in any.
    pub(crate) module: Option<(u64, StackId)>,
    pub(crate) path: CallPath,
}

/// The code that an allocation is attributed to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct AllocationSite {
    /// The innermost frame outside the standard library and the framework or, failing that, the
    /// innermost of all.
    pub frame: Option<FrameId>,
    /// The innermost frame outside any installed package.
    pub user_frame: Option<FrameId>,
    pub owner: Option<Owner>,
    pub is_before_tracing: bool,
}

impl Default for Stacks {
    fn default() -> Self {
        let site = AllocationSite { is_before_tracing: true, ..AllocationSite::default() };
        let stacks = [(BEFORE_TRACING, KnownStack { site, ..KnownStack::default() })];
        let (frames, functions, range_names, none, retired_stacks, retired_frames) =
            Default::default();
        let stacks = stacks.into_iter().collect();
        Self { frames, functions, stacks, range_names, none, retired_stacks, retired_frames }
    }
}

impl Stacks {
    pub fn frame(&self, id: FrameId) -> Option<&Frame> {
        self.frames.get(&id)
    }

    /// Returns an empty stack for 0, or if the definition was lost.
    pub fn stack(&self, id: StackId) -> &KnownStack {
        self.stacks.get(&id).unwrap_or(&self.none)
    }

    /// The stack's frames, innermost first.
    pub fn frames(&self, id: StackId) -> impl Iterator<Item = &Frame> {
        self.stack(id).stack.frames.iter().filter_map(|&id| self.frame(id))
    }

    pub fn range_name(&self, id: RangeId) -> &str {
        self.range_names.get(&id).map_or("(unnamed)", String::as_str)
    }

    pub(super) fn define_frame(&mut self, id: FrameId, frame: &Frame) {
        self.frames.insert(id, frame.clone());
    }

    pub(super) fn define_module_call(&mut self, id: StackId, plain: StackId, module: u64) {
        self.stacks.entry(id).and_modify(|known| known.module = Some((module, plain)));
    }

    pub(super) fn define_range(&mut self, id: RangeId, name: &str) {
        self.range_names.insert(id, name.to_owned());
    }

    /// The facts that define all that is known, in order of id.
    pub(super) fn definitions(&self) -> impl Iterator<Item = Fact> {
        let frames = sorted(&self.frames).map(|(id, it)| Fact::Frame { id, frame: it.clone() });
        let stacks = sorted(&self.stacks).filter(|&(id, _)| id != BEFORE_TRACING);
        let stacks = stacks.flat_map(|(id, known)| {
            let call = known.module.map(|(module, plain)| Extension::ModuleCall {
                stack: id,
                plain,
                module,
            });
            [Fact::Stack { id, stack: known.stack.clone() }].into_iter().chain(call.map(Fact::from))
        });
        let ranges = sorted(&self.range_names).map(|(id, it)| Fact::Range { id, name: it.clone() });
        let has_retired = !self.retired_stacks.is_empty() || !self.retired_frames.is_empty();
        let retired = has_retired.then(|| Extension::Retired {
            stacks: self.retired_stacks.iter().copied().collect(),
            frames: self.retired_frames.iter().copied().collect(),
        });
        frames.chain(stacks).chain(ranges).chain(retired.map(Fact::from))
    }

    pub(super) fn retire(&mut self, stacks: Vec<StackId>, frames: Vec<FrameId>) {
        self.retired_stacks.extend(stacks.into_iter().filter(|&id| id != BEFORE_TRACING));
        self.retired_frames.extend(frames);
    }

    pub(super) fn retire_all(&mut self) {
        self.retire(self.stacks.keys().copied().collect(), self.frames.keys().copied().collect());
    }

    /// Drops the retired stacks that are not in use, and the retired frames that no stack has.
    pub(super) fn forget_retired(&mut self, is_used: impl Fn(StackId) -> bool) {
        for id in self.retired_stacks.extract_if(.., |&id| !is_used(id)) {
            self.stacks.remove(&id);
        }
        let used = self.stacks.values().flat_map(|it| it.stack.frames.iter().chain(&it.functions));
        let used: FxHashSet<_> = used.filter(|id| self.retired_frames.contains(id)).collect();
        for id in self.retired_frames.extract_if(.., |id| !used.contains(id)) {
            self.frames.remove(&id);
        }
        self.functions.retain(|_, id| self.frames.contains_key(id));
        self.stacks.shrink_to(2 * self.stacks.len());
        self.frames.shrink_to(2 * self.frames.len());
        self.functions.shrink_to(2 * self.functions.len());
    }

    pub(super) fn define_stack(&mut self, id: StackId, stack: &Stack) {
        let stack = Stack {
            frames: stack.frames[..stack.frames.len().min(MAX_STACK_FRAMES)].to_vec(),
            is_cut: stack.is_cut || stack.frames.len() > MAX_STACK_FRAMES,
            in_backward: stack.in_backward,
        };
        let all: Vec<_> =
            stack.frames.iter().filter_map(|id| Some((*id, self.frames.get(id)?))).collect();
        // Python frames win over native ones, because they are the code that the user can change.
        let has_python = all.iter().any(|(_, frame)| frame.is_python());
        let frames: Vec<_> = all
            .iter()
            .filter(|(_, frame)| frame.is_python() == has_python)
            .map(|&(id, frame)| (id, frame, frame.origin()))
            .collect();
        let innermost = |min_origin: Origin| {
            frames.iter().find(|&&(.., origin)| origin >= min_origin).map(|&(id, ..)| id)
        };
        let site = AllocationSite {
            frame: [Origin::Package, Origin::Framework, Origin::Runtime]
                .into_iter()
                .find_map(innermost),
            user_frame: innermost(Origin::User),
            is_before_tracing: false,
            owner: Owner::of(&all.iter().map(|&(_, frame)| frame).collect::<Vec<_>>()),
        };
        let mut functions: Vec<_> = frames
            .iter()
            .filter(|&&(_, frame, origin)| origin >= Origin::Package && frame.function.is_some())
            .map(|&(id, frame, _)| {
                *self
                    .functions
                    .entry((frame.file.clone().or(frame.library.clone()), frame.function.clone()))
                    .or_insert(id)
            })
            .collect();
        functions.sort_unstable();
        functions.dedup();
        let is_named = |&(_, frame, origin): &(FrameId, &Frame, Origin), names: &[&str]| {
            matches!(origin, Origin::Framework | Origin::Package)
                && names.contains(&frame.function.as_deref().unwrap_or_default())
        };
        let outermost_call = frames.iter().rposition(|frame| is_named(frame, &["_call_impl"]));
        let module_call = outermost_call.map(|outermost| {
            let callers = frames[outermost..].iter();
            callers
                .clone()
                .find(|&&(.., origin)| origin >= Origin::Package)
                .unwrap_or(&frames[outermost])
                .0
        });
        let is_in_submodule =
            frames.iter().position(|frame| is_named(frame, &["_call_impl"])) != outermost_call;
        let in_evaluation_loop = frames.iter().any(|&(_, frame, _)| is_library_loop(frame));
        // The constructor of a `DataLoader`'s iterator allocates a seed in every epoch.
        let is_data = |it: &Frame| it.file.as_deref().is_some_and(|it| it.contains("/utils/data/"));
        let is_loading = frames.iter().any(|it| is_named(it, &LOADERS) && !is_data(it.1));
        let depth = if stack.is_cut { 0 } else { frames.len() - outermost_call.unwrap_or(0) };
        let path = CallPath::new(&stack.frames[stack.frames.len() - depth..]);
        self.stacks.insert(
            id,
            KnownStack {
                stack,
                site,
                functions,
                module_call,
                is_in_submodule,
                path,
                in_evaluation_loop,
                is_loading,
                module: None,
            },
        );
    }
}

fn sorted<T>(by_id: &FxHashMap<u32, T>) -> impl Iterator<Item = (u32, &T)> {
    let mut all: Vec<_> = by_id.iter().map(|(&id, value)| (id, value)).collect();
    all.sort_unstable_by_key(|&(id, _)| id);
    all.into_iter()
}
