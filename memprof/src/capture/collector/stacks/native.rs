//! Unwinds the native stacks that the kernel copies.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::Result;
use memprof_common::{Header, NativePage};
use rustc_hash::FxHashMap;

use super::modules::{ModuleCache, OpenModule};
use crate::binary::{Caller, Registers, UnwindRule};
use crate::capture::libraries::{is_preloaded_library, library_at};
use crate::capture::stacks::{Catalog, SourceCache};
use crate::host::Mapping;
use crate::model::{Frame, FrameId, Library, Stack};

const MAX_FRAMES: usize = 128;
/// A failure may have been a slow first read, so a file gets this many tries.
const MAX_FAILURES_PER_FILE: u32 = 2;
/// Each failure can delay all jobs' events by a timeout.
const MAX_FAILURES_PER_PROCESS: u32 = 8;

#[derive(Default)]
pub struct NativeStacks {
    /// Code mappings by start address. The process may have exited by the time a stack is unwound.
    code: BTreeMap<u64, CodeMapping>,
    /// Each thread's latest stack copy.
    copies: FxHashMap<u32, StackCopy>,
    failures: u32,
    /// Notes on the files that could not be read, which have yet to be sent.
    pub notes: Vec<String>,
}

struct CodeMapping {
    mapping: Mapping,
    is_interpreter: bool,
    /// The frames of memprof's preloaded library are no part of the job's stack.
    is_own: bool,
    module: Option<Arc<OpenModule>>,
    failures: u32,
    /// The frames and the rule of each instruction that has been looked up, by its address.
    instructions: FxHashMap<u64, (Vec<FrameId>, UnwindRule)>,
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
                    is_own: is_preloaded_library(&mapping.path),
                    mapping,
                    is_interpreter,
                    module: None,
                    failures: 0,
                    instructions: FxHashMap::default(),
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
        let mut pc = hit.address;
        while stack.frames.len() < MAX_FRAMES {
            let Some((_, code)) =
                self.code.range_mut(..=pc).next_back().filter(|(_, code)| pc < code.mapping.end)
            else {
                break;
            };
            if until_python && code.is_interpreter {
                break;
            }
            let CodeMapping { mapping, module, failures, instructions, is_own, .. } = code;
            let (frames, rule) = match instructions.entry(pc) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => {
                    let may_try = *failures < MAX_FAILURES_PER_FILE
                        && self.failures < MAX_FAILURES_PER_PROCESS;
                    let found = may_try.then(|| look_up(mapping, module, pc, modules, sources));
                    if let Some(Err(error)) = &found {
                        (*failures, self.failures) = (*failures + 1, self.failures + 1);
                        let (path, cause) = (&mapping.path, error.root_cause());
                        self.notes.push(format!("Native stacks end at {path}: {cause}."));
                    }
                    let Some(Ok((frames, rule))) = found else {
                        // The library's name still says who called.
                        let library = Some(mapping.path.clone());
                        stack.frames.push(catalog.frame(Frame { library, ..Frame::default() }));
                        break;
                    };
                    let frames =
                        frames.into_iter().map(|it| catalog.frame(sources.with_source_line(it)));
                    unknown.insert((frames.collect(), rule))
                }
            };
            if !*is_own {
                stack.frames.extend_from_slice(frames);
            }
            match rule.apply(&mut registers, read) {
                // A return address is just past its call.
                Caller::ReturnAddress(caller) => pc = caller.wrapping_sub(1),
                end => {
                    stack.is_cut = end == Caller::Unknown;
                    break;
                }
            }
        }
        Some(stack)
    }
}

fn look_up(
    mapping: &Mapping,
    module: &mut Option<Arc<OpenModule>>,
    pc: u64,
    modules: &mut ModuleCache,
    sources: &SourceCache,
) -> Result<(Vec<Frame>, UnwindRule)> {
    let opened = module.take().map_or_else(|| modules.open(mapping, sources.files()), Ok)?;
    let offset = (pc - mapping.start).wrapping_add(mapping.offset);
    let unnamed = Frame { library: Some(mapping.path.clone()), ..Frame::default() };
    let found = modules.look_up(module.insert(opened), mapping, offset)?;
    Ok(found.unwrap_or_else(|| (vec![unnamed], UnwindRule::Unknown)))
}
