//! A recording's frames and stacks, each with what the ledger needs to know of it.

use rustc_hash::FxHashMap;

use crate::model::{BEFORE_TRACING, Frame, FrameId, Origin, Owner, RangeId, Stack, StackId};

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
}

#[derive(Debug, Default)]
pub struct KnownStack {
    pub stack: Stack,
    pub site: AllocationSite,
    /// The user's and the packages' functions on the stack, once each.
    pub(super) functions: Vec<FrameId>,
    /// For a stack inside a `torch.nn.Module` call, the frame that made the outermost such call.
    pub(super) module_call: Option<FrameId>,
    /// The stack builds, moves or loads a model.
    pub is_loading: bool,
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
        let (frames, functions, range_names, none) = Default::default();
        Self { frames, functions, stacks: stacks.into_iter().collect(), range_names, none }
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

    pub(super) fn define_range(&mut self, id: RangeId, name: &str) {
        self.range_names.insert(id, name.to_owned());
    }

    pub(super) fn define_stack(&mut self, id: StackId, stack: &Stack) {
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
        let module_call =
            frames.iter().rposition(|frame| is_named(frame, &["_call_impl"])).map(|outermost| {
                let callers = frames[outermost..].iter();
                callers
                    .clone()
                    .find(|&&(.., origin)| origin >= Origin::Package)
                    .unwrap_or(&frames[outermost])
                    .0
            });
        let is_loading = frames.iter().any(|frame| is_named(frame, &LOADERS));
        self.stacks.insert(
            id,
            KnownStack { stack: stack.clone(), site, functions, module_call, is_loading },
        );
    }
}
