//! Rebuilds Python's stack from the calls that the profiler has traced.

use rustc_hash::FxHashMap;

use super::trace_file::{Span, SpanKind};
use crate::import::stacks::{Interner, StackTable, portable_path};
use crate::model::{Frame, FrameId};

/// The profiler cuts each path at its entry of `sys.path`, so only its name shows an installed package.
const PACKAGES: &str = "accelerate apex bitsandbytes click datasets deepspeed diffusers einops \
    fairscale flash_attn functorch hydra IPython ipykernel lightning lightning_fabric mmengine numpy peft \
    pytorch_lightning ray sglang timm torch torchaudio torchmetrics torchvision tqdm \
    transformer_engine transformers triton trl vllm xformers";
const STANDARD_LIBRARY: &str = "asyncio collections concurrent contextlib.py copy.py functools.py \
    multiprocessing runpy.py threading.py typing.py";

pub struct PythonStacks<'a> {
    names: &'a Interner<String>,
    /// If the trace has no call's line, each function's first line stands for it.
    has_lines: bool,
    frames: FxHashMap<(u32, Option<u32>), Option<FrameId>>,
}

impl<'a> PythonStacks<'a> {
    pub fn new(names: &'a Interner<String>, has_lines: bool) -> Self {
        Self { names, has_lines, frames: FxHashMap::default() }
    }

    /// `calls` has the outermost first, and the result the innermost.
    pub fn frames(&mut self, calls: &[Span], table: &mut StackTable) -> Vec<FrameId> {
        let mut line_of_call = None;
        let frame =
            |call: &Span| {
                let SpanKind::Python { line } = call.kind else { return None };
                let line = std::mem::replace(&mut line_of_call, line);
                *self.frames.entry((call.name, line)).or_insert_with(|| {
                    let frame = parse(&self.names[call.name as usize])?;
                    Some(table.frame(Frame {
                        line: if self.has_lines { line } else { frame.line },
                        ..frame
                    }))
                })
            };
        calls.iter().rev().filter_map(frame).collect()
    }
}

/// A name such as `train.py(12): step`.
fn parse(name: &str) -> Option<Frame> {
    let name = if name.starts_with("nn.Module: ") {
        "torch/nn/modules/module.py(0): _call_impl"
    } else {
        name
    };
    let (place, function) = name.rsplit_once("): ")?;
    let (file, line) = place.rsplit_once('(')?;
    let file = portable_path(file);
    let is_in = |names: &str| names.split(' ').any(|it| Some(it) == file.split('/').next());
    let directory = match (is_in(PACKAGES), is_in(STANDARD_LIBRARY)) {
        (true, _) => "site-packages/",
        (_, true) => "lib/python3/",
        _ => "",
    };
    Some(Frame {
        function: Some(function.into()),
        file: Some(format!("{directory}{file}")),
        line: line.parse().ok().filter(|&it| it > 0),
        ..Frame::default()
    })
}
