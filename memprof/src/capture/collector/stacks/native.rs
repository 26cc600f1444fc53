//! Unwinds the native stacks that the kernel copies.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use memprof_common::{Header, NativePage};
use rustc_hash::FxHashMap;

use crate::binary::{Module, Registers, UnwindContext};
use crate::capture::libraries::library_at;
use crate::capture::stacks::{Catalog, SourceCache};
use crate::host::{FileVersion, Mapping, process};
use crate::model::{FrameId, Library, Stack};

const MAX_FRAMES: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// The files that any stack has passed through. Each is parsed on first use.
#[derive(Default)]
pub struct ModuleCache {
    by_version: FxHashMap<FileVersion, Option<Rc<Module>>>,
    unwinder: UnwindContext,
    last_used: Option<Instant>,
}

#[derive(Default)]
pub struct NativeStacks {
    /// Code mappings by start address. The process may have exited by the time a stack is unwound.
    code: BTreeMap<u64, CodeMapping>,
    /// Each thread's latest stack copy.
    copies: FxHashMap<u32, StackCopy>,
}

struct CodeMapping {
    mapping: Mapping,
    is_interpreter: bool,
    module: OnceCell<Option<Rc<Module>>>,
    /// Symbolized frames, by the address within the module.
    frames: FxHashMap<u64, Vec<FrameId>>,
}

#[derive(Default)]
struct StackCopy {
    /// The time of the hit that the copy belongs to.
    time: u64,
    stack_pointer: u64,
    frame_pointer: u64,
    start: u64,
    bytes: Vec<u8>,
}

impl NativeStacks {
    pub fn map(&mut self, mapping: Mapping) {
        let is_known = |known: &CodeMapping| {
            (known.mapping.inode, known.mapping.end, known.mapping.offset)
                == (mapping.inode, mapping.end, mapping.offset)
        };
        if mapping.start < mapping.end && !self.code.get(&mapping.start).is_some_and(is_known) {
            self.code.extract_if(mapping.start..mapping.end, |_, _| true).for_each(drop);
            let is_interpreter = library_at(&mapping.path) == Some(Library::Python);
            self.code.insert(
                mapping.start,
                CodeMapping {
                    mapping,
                    is_interpreter,
                    module: OnceCell::new(),
                    frames: FxHashMap::default(),
                },
            );
        }
    }

    pub fn add_page(&mut self, page: &NativePage) {
        let copy = self.copies.entry(page.header.thread).or_default();
        if copy.time != page.header.time {
            (copy.time, copy.start) = (page.header.time, page.address);
            (copy.stack_pointer, copy.frame_pointer) = (page.stack_pointer, page.frame_pointer);
            copy.bytes.clear();
        }
        copy.bytes.extend_from_slice(&page.bytes);
    }

    pub fn has_copy(&self, hit: &Header) -> bool {
        self.copies.get(&hit.thread).is_some_and(|copy| copy.time == hit.time)
    }

    pub fn forget_thread(&mut self, thread: u32) {
        self.copies.remove(&thread);
    }

    /// The stack that was copied for this hit, if one was. With `until_python`, it stops where the
    /// interpreter's own frames begin.
    pub fn unwind(
        &mut self,
        hit: &Header,
        until_python: bool,
        modules: &mut ModuleCache,
        sources: &mut SourceCache,
        catalog: &mut Catalog,
    ) -> Option<Stack> {
        let copy = self.copies.get(&hit.thread).filter(|copy| copy.time == hit.time)?;
        let read = |address: u64| {
            Some(u64::from_le_bytes(
                *copy.bytes.get(address.checked_sub(copy.start)? as usize..)?.first_chunk()?,
            ))
        };
        let mut registers = Registers::new(hit.address, copy.stack_pointer, copy.frame_pointer);
        let mut stack = Stack { is_cut: true, ..Stack::default() };
        let (mut pc, mut checked) = (hit.address, None);
        modules.last_used = Some(Instant::now());
        while stack.frames.len() < MAX_FRAMES {
            let Some((_, code)) =
                self.code.range_mut(..=pc).next_back().filter(|(_, code)| pc < code.mapping.end)
            else {
                break;
            };
            if until_python && code.is_interpreter {
                break;
            }
            let CodeMapping { mapping, module, frames, .. } = code;
            let Some(module) = module.get_or_init(|| modules.open(mapping, sources)) else { break };
            if checked.replace(mapping.start) != Some(mapping.start) && !module.is_intact() {
                break;
            }
            let Some(address) = module.address((pc - mapping.start).wrapping_add(mapping.offset))
            else {
                break;
            };
            stack.frames.extend_from_slice(frames.entry(address).or_insert_with(|| {
                let frames = module.frames(&modules.unwinder, address, &mapping.path);
                frames
                    .into_iter()
                    .map(|frame| catalog.frame(sources.with_source_line(frame)))
                    .collect()
            }));
            match module.caller(&mut modules.unwinder, address, &mut registers, read) {
                // A return address is just past its call.
                Ok(Some(caller)) => pc = caller.wrapping_sub(1),
                end => {
                    stack.is_cut = end.is_err();
                    break;
                }
            }
        }
        Some(stack)
    }
}

impl ModuleCache {
    /// PyTorch's symbols take 40 MB, and a job in its steady state needs none of them.
    pub fn release_if_idle(&mut self) {
        if self.last_used.take_if(|used| used.elapsed() > IDLE_TIMEOUT).is_some() {
            self.unwinder = UnwindContext::default();
            self.by_version
                .retain(|_, module| module.as_ref().is_some_and(|it| Rc::strong_count(it) > 1));
            process::trim_own_heap();
        }
    }

    fn open(&mut self, mapping: &Mapping, sources: &SourceCache) -> Option<Rc<Module>> {
        let file = mapping.open(sources.files()).ok()?;
        self.by_version
            .entry(FileVersion::of(&file).ok()?)
            .or_insert_with(|| Module::read(file).ok().map(Rc::new))
            .clone()
    }
}
