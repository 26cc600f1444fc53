//! Turns the Python stacks that the kernel or the preloaded library sends into named frames.

use bytemuck::Zeroable as _;
use memprof_common::python::{self, Buffer, Code, Frames};
use memprof_common::{ModuleStack, PythonStack};
use rustc_hash::FxHashMap;

use super::catalog::Catalog;
use super::cells::CellCache;
use super::sources::SourceCache;
use crate::cpython::{Build, Function, Runtime};
use crate::host::ProcessMemory;
use crate::host::job_timeout::{self, JobResource};
use crate::model::{Frame, FrameId, Origin, Stack, StackId};

/// Past this many stacks, those that the kernel can no longer refer to are dropped.
const PRUNE_THRESHOLD: usize = 1 << 16;
const MAX_LINE_TABLE_BYTES: u64 = 1 << 20;
const MAX_WALK_ATTEMPTS: usize = 100;

pub struct PythonStacks {
    pid: u32,
    build: Build,
    load_address: u64,
    /// Functions by the address of their code object. `None` if it could not be read.
    functions: FxHashMap<u64, Option<KnownFunction>>,
    /// Stacks by the id that the kernel gave them.
    stacks: FxHashMap<u64, KnownStack>,
    cells: CellCache,
}

struct KnownFunction {
    function: Function,
    frames: FxHashMap<u64, FrameId>,
}

pub struct KnownStack {
    pub id: StackId,
    pub stack: Stack,
    /// Its outermost frame is the framework's, so its thread is not one that Python started.
    pub starts_in_framework: bool,
    epoch: u64,
    /// The preloaded library and the kernel each count their own epochs.
    is_preloaded: bool,
}

impl PythonStacks {
    pub fn new(pid: u32, build: Build, load_address: u64) -> Self {
        let (functions, stacks) = Default::default();
        let cells = CellCache::new(pid, Runtime::new(build, load_address));
        Self { pid, build, load_address, functions, stacks, cells }
    }

    pub fn define_code(&mut self, code: &Code) {
        let Self { pid, build, load_address, .. } = *self;
        let copy = Box::new(*code);
        let read =
            move || Function::new(&copy, build, load_address, &ProcessMemory::open_or_empty(pid));
        let function = job_timeout::call(pid, JobResource::Process, read).ok().flatten();
        self.functions.insert(
            code.address,
            function.map(|function| KnownFunction { function, frames: FxHashMap::default() }),
        );
    }

    pub fn extend_line_table(&mut self, code: u64, table: &[u8]) {
        if let Some(Some(known)) = self.functions.get_mut(&code) {
            known.function.extend_line_table(table);
        }
    }

    /// The kernel has sent the code of all its frames by now.
    pub fn define_stack(
        &mut self,
        ModuleStack { stack: sent, module }: &ModuleStack,
        sources: &mut SourceCache,
        catalog: &mut Catalog,
    ) {
        let mut stack = Stack { is_cut: sent.frames.is_cut != 0, ..Stack::default() };
        let mut outermost = None;
        for &python::Frame { code, instruction } in
            sent.frames.frames.iter().take(sent.frames.count as usize)
        {
            let Some(Some(KnownFunction { function, frames })) = self.functions.get_mut(&code)
            else {
                // The frames beyond an unreadable one cannot be trusted.
                stack.is_cut = true;
                break;
            };
            if function.has_begun(instruction) {
                outermost = Some(code);
                stack.frames.push(*frames.entry(instruction).or_insert_with(|| {
                    let (file, name) = (Some(function.file.clone()), Some(function.name.clone()));
                    let frame = Frame {
                        function: name,
                        file,
                        line: function.line(instruction),
                        ..Frame::default()
                    };
                    catalog.frame(
                        self.cells
                            .locate(&frame)
                            .unwrap_or_else(|| sources.with_source_line(frame)),
                    )
                }));
            }
        }
        let is_preloaded = sent.header.cookie.attachment() == 0;
        if self.stacks.len() >= PRUNE_THRESHOLD && self.stacks.len() == self.stacks.capacity() {
            self.stacks.retain(|_, known| {
                known.is_preloaded != is_preloaded || known.epoch.saturating_add(1) >= sent.epoch
            });
        }
        let file = outermost
            .and_then(|code| self.functions.get(&code)?.as_ref())
            .map(|known| known.function.file.clone());
        let starts_in_framework =
            !stack.is_cut && Frame { file, ..Frame::default() }.origin() == Origin::Framework;
        self.stacks.insert(
            sent.id,
            KnownStack {
                starts_in_framework,
                id: catalog.module_stack(stack.clone(), *module),
                stack,
                epoch: sent.epoch,
                is_preloaded,
            },
        );
    }

    /// The stack of a thread that may be running. It is cut, and empty, if no two walks agreed.
    pub fn read_thread(
        &mut self,
        memory: &ProcessMemory,
        state: u64,
        sources: &mut SourceCache,
        catalog: &mut Catalog,
    ) -> StackId {
        let (layout, mut buffer) = (self.build.layout, Buffer::zeroed());
        let mut walk = || {
            let mut frames = Frames::zeroed();
            let current = memory.word(state.wrapping_add(layout.thread_frame.into()));
            python::walk(memory, &layout, current.unwrap_or(0), 0, &mut buffer, &mut frames);
            frames
        };
        let codes = |frames: &Frames| frames.frames.map(|frame| frame.code);
        let pairs = std::iter::repeat_with(|| (walk(), walk()));
        let Some((frames, _)) = pairs.take(MAX_WALK_ATTEMPTS).find(|(a, b)| codes(a) == codes(b))
        else {
            return catalog.stack(Stack { is_cut: true, ..Stack::default() });
        };
        let mut code = Code::zeroed();
        for frame in &frames.frames[..frames.count as usize] {
            if !self.functions.contains_key(&frame.code) {
                code.read(memory, &layout, frame.code);
                self.define_code(&code);
                let size = code.line_table_size.min(MAX_LINE_TABLE_BYTES) as usize;
                let table = memory.bytes(code.line_table_address, size).unwrap_or_default();
                self.extend_line_table(frame.code, &table);
            }
        }
        let stack = PythonStack { frames, ..PythonStack::zeroed() };
        self.define_stack(&ModuleStack { stack, module: 0 }, sources, catalog);
        self.get(0).map_or(0, |known| known.id)
    }

    pub fn get(&self, id: u64) -> Option<&KnownStack> {
        self.stacks.get(&id)
    }
}
