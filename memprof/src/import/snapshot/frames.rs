//! Turns a snapshot's stacks, which may mix C++ and Python, into the stacks of a trace.

use rustc_hash::FxHashMap;

use super::folder::{FileFrame, Folded};
use super::objects::{Objects, Value};
use super::source_lines::SourceLines;
use crate::import::stacks::{MAX_FRAMES, StackTable, portable_path};
use crate::model::{Frame, FrameId, Origin, StackId};

/// What one of the file's stacks says of the job.
#[derive(Clone, Default)]
pub struct StackFacts {
    /// Python's frames or, if there are none, the native ones.
    frames: Vec<FrameId>,
    has_python: bool,
    /// The outermost Python function, which tells one thread from another.
    pub root: Option<(Value, Value)>,
    /// The autograd engine is at work.
    pub is_engine: bool,
    /// If the stack is in a call of `backward()` or `grad()`, where in `frames` that call is.
    backward_call: Option<usize>,
    pub is_in_optimizer_step: bool,
    pub is_in_empty_cache: bool,
}

impl StackFacts {
    pub fn calls_backward(&self) -> bool {
        self.backward_call.is_some()
    }
}

pub struct Frames {
    pub table: StackTable,
    facts: Vec<StackFacts>,
    plain: Vec<Option<StackId>>,
    in_backward: FxHashMap<(u32, Option<u32>), StackId>,
}

struct KnownFrame {
    frame: Frame,
    origin: Origin,
    id: Option<FrameId>,
}

impl Frames {
    pub fn new(folded: &Folded, objects: &Objects, sources: &mut SourceLines) -> Self {
        let mut table = StackTable::default();
        let mut known: FxHashMap<(u32, bool), KnownFrame> = FxHashMap::default();
        let text = |value| objects.text(value).unwrap_or_default();
        let describe = |stack: &[u32]| {
            let mut facts = StackFacts::default();
            let stack = &stack[..stack.len().min(4 * MAX_FRAMES)];
            let innermost = stack.first().map(|&it| text(folded.frames[it as usize].function));
            let has_native = innermost.is_some_and(|it| it.contains("::") || it == "??");
            let mut native = Vec::new();
            for &index in stack {
                let FileFrame { file, line, function } = folded.frames[index as usize];
                let KnownFrame { frame, origin, id } =
                    known.entry((index, has_native)).or_insert_with(|| {
                        let frame =
                            frame(portable_path(&text(file)), line, text(function), has_native);
                        KnownFrame { origin: frame.origin(), frame, id: None }
                    });
                let (path, name) = (frame.file.as_deref(), frame.function.as_deref());
                let (path, name) = (path.unwrap_or_default(), name.unwrap_or_default());
                if !frame.is_python() {
                    facts.is_engine |= name.starts_with("torch::autograd::Engine::");
                    native.push(index);
                    continue;
                }
                if path.ends_with("torch/autograd/__init__.py")
                    && ["backward", "grad"].contains(&name)
                {
                    facts.backward_call = Some(facts.frames.len());
                }
                facts.is_in_optimizer_step |=
                    name == "wrapper" && path.ends_with("torch/optim/optimizer.py");
                facts.is_in_empty_cache |= name == "empty_cache";
                facts.root = Some((file, function));
                // Without native frames, a thread that starts in PyTorch is the engine's.
                if !has_native {
                    facts.is_engine = *origin == Origin::Framework && name != "<module>";
                }
                facts.frames.push(*id.get_or_insert_with(|| {
                    let source = (*origin >= Origin::Package).then(|| sources.text_of(frame));
                    table.frame(Frame { source: source.flatten(), ..frame.clone() })
                }));
            }
            facts.has_python = !facts.frames.is_empty();
            if !facts.has_python {
                let native = native.iter().map(|&index| &known[&(index, true)].frame);
                let callers = native.skip_while(|it| is_in_recorder(it));
                facts.frames = callers.map(|it| table.frame(it.clone())).collect();
            }
            facts
        };
        let facts: Vec<_> = folded.stacks.iter().map(|it| &**it).map(describe).collect();
        Self { table, plain: vec![None; facts.len()], facts, in_backward: FxHashMap::default() }
    }

    #[inline]
    pub fn facts(&self, stack: u32) -> &StackFacts {
        &self.facts[stack as usize]
    }

    #[inline]
    pub fn plain(&mut self, stack: u32) -> StackId {
        let frames = &self.facts[stack as usize].frames;
        *self.plain[stack as usize].get_or_insert_with(|| self.table.stack(frames.clone(), false))
    }

    /// The engine's stack, continued by that of the call of `backward()` that it works for.
    #[inline]
    pub fn in_backward(&mut self, stack: u32, caller: Option<u32>) -> StackId {
        *self.in_backward.entry((stack, caller)).or_insert_with(|| {
            let own = &self.facts[stack as usize];
            let caller = caller.map(|it| &self.facts[it as usize]).filter(|it| it.root != own.root);
            let outer = caller.and_then(|it| Some(&it.frames[it.backward_call?..]));
            let inner = if own.has_python || outer.is_none() { &own.frames[..] } else { &[] };
            self.table.stack([inner, outer.unwrap_or_default()].concat(), true)
        })
    }
}

fn frame(file: String, line: u64, function: String, has_native: bool) -> Frame {
    let is_python = !has_native
        || [".py", ".pyw", ".ipynb"].iter().any(|it| file.ends_with(it))
        || file.starts_with('<') && !["<artificial>", "<invalid>"].contains(&&*file)
        || function == "<module>";
    let known = |text: String| Some(text).filter(|it| !it.is_empty() && it != "??");
    let (function, line) = (known(function), u32::try_from(line).ok().filter(|&it| it > 0));
    if is_python {
        return Frame { function, file: known(file), line, ..Frame::default() };
    }
    // The unwinder gives either a source file and a line, or a library and an offset.
    let extension = file.rsplit('.').next().unwrap_or_default();
    if ["c", "cc", "cpp", "cxx", "cu", "h", "hpp", "cuh", "rs", "S"].contains(&extension) {
        let is_torch = function
            .as_deref()
            .is_some_and(|name| ["at::", "c10::", "torch::"].iter().any(|it| name.contains(it)));
        let library = Some(if is_torch { "libtorch".into() } else { String::new() });
        return Frame { function, file: Some(file), line, library, source: None };
    }
    Frame { function, library: Some(known(file).unwrap_or("libc".into())), ..Frame::default() }
}

fn is_in_recorder(frame: &Frame) -> bool {
    let parts = ["torch::unwind::", "CapturedTraceback::", "::gather", "CachingAllocator::"];
    frame.function.as_deref().is_none_or(|name| parts.iter().any(|it| name.contains(it)))
}
