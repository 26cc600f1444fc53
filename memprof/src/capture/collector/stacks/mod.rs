//! Tracks where in its program a thread was: its Python and native stacks, and PyTorch's ranges.

mod backward;
mod modules;
mod native;
mod ranges;

use std::sync::Arc;

use memprof_common::{Flags, Hit};
use rustc_hash::FxHashMap;

use self::backward::BackwardTracker;
use self::modules::ModuleCache;
use self::native::NativeStacks;
use self::ranges::RangeObjects;
use super::probes::{Action, Hook};
use super::record::Record;
use crate::capture::stacks::{Catalog, PythonStacks, SourceCache};
use crate::cpython::Build;
use crate::host::{JobFiles, Mapping};
use crate::model::{IN_COLLECTION, Mark, ProcessId, RangeId, Stack, StackId};

/// The markers of [`Hook::Region`]. The interpreter also calls that function, with arbitrary
/// registers.
const REGION_ENTERED: u64 = u64::from_be_bytes(*b"memprof(");
const REGION_LEFT: u64 = u64::from_be_bytes(*b"memprof)");

/// What all processes' stacks share.
#[derive(Default)]
pub struct SharedStacks {
    pub catalog: Catalog,
    pub modules: ModuleCache,
    /// A node has no end of processes, whereas one job's workers keep coming back to its stacks.
    pub retires_unused: bool,
}

/// The stacks of one process.
pub struct StackTracker {
    sources: SourceCache,
    python: Option<PythonStacks>,
    native: NativeStacks,
    backward: BackwardTracker,
    /// By thread: when its outermost driver call began, and its stack.
    open_calls: FxHashMap<u32, (u64, StackId)>,
    /// By thread: the name of the range that it is about to enter.
    range_names: FxHashMap<u32, RangeId>,
    range_objects: RangeObjects,
}

impl StackTracker {
    pub fn new(process: ProcessId) -> Self {
        let (python, native, backward, open_calls, range_names) = Default::default();
        Self {
            sources: SourceCache::new(process),
            python,
            native,
            backward,
            open_calls,
            range_names,
            range_objects: RangeObjects::default(),
        }
    }

    /// Opens the job's root directory, so that its files can be read after it exits.
    pub fn refresh_files(&mut self) {
        self.sources.refresh();
    }

    pub fn files(&self) -> Option<Arc<JobFiles>> {
        self.sources.files()
    }

    /// The notes on what stacks have lacked since the last call.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.native.notes)
    }

    /// The first one that is set stays.
    pub fn set_interpreter(&mut self, pid: u32, build: Build, load_address: u64) {
        self.python.get_or_insert_with(|| PythonStacks::new(pid, build, load_address));
    }

    /// A fork may be gone before its own files can be opened.
    pub fn inherit_files(&mut self, parent: Option<Arc<JobFiles>>) {
        self.sources.inherit(parent);
    }

    pub fn map_code(&mut self, mapping: Mapping) {
        self.native.map(mapping);
    }

    pub fn forget_thread(&mut self, thread: u32) {
        self.native.forget_thread(thread);
        self.backward.forget_thread(thread);
        self.open_calls.remove(&thread);
        self.range_names.remove(&thread);
        self.range_objects.forget_thread(thread);
    }

    /// The stack of what `record` reports, or 0. Range and backward marks go to `mark`.
    pub fn on_record(
        &mut self,
        record: &Record,
        action: Action,
        shared: &mut SharedStacks,
        mut mark: impl FnMut(Mark),
    ) -> StackId {
        let header = record.header();
        let thread = header.thread;
        match (record, action, &mut self.python) {
            (Record::Hit(Hit { python_stack: Hit::IN_COLLECTION, .. }), ..) => {
                return IN_COLLECTION;
            }
            (Record::PythonCode(record), _, Some(python)) => python.define_code(&record.code),
            (Record::PythonLineTable { code, bytes, .. }, _, Some(python)) => {
                python.extend_line_table(*code, bytes)
            }
            (Record::PythonStack(stack), _, Some(python)) => {
                python.define_stack(stack, &mut self.sources, &mut shared.catalog)
            }
            (Record::NativePage(page), ..) => self.native.add_page(page),
            (Record::Name(name), Action::Hook(Hook::RangeEnter | Hook::Region), _) => {
                let text =
                    name.behind_first_word.split(|&byte| byte == 0).next().unwrap_or_default();
                self.range_names.insert(
                    thread,
                    shared.catalog.range(String::from_utf8_lossy(text).into_owned()),
                );
            }
            (Record::Hit(_), Action::Hook(Hook::RangeEnter), _) => {
                self.range_objects.on_enter(thread);
                mark(Mark::RangeEntered(self.range_names.remove(&thread).unwrap_or(0)))
            }
            (Record::Hit(hit), Action::Hook(Hook::RecordCreated), _) => {
                self.range_objects.on_created(thread, hit.arguments[0])
            }
            (Record::Hit(hit), Action::Hook(Hook::RecordEnded), _) => {
                let ends_range = self.range_objects.on_ended(thread, hit.arguments[0]);
                ends_range.then_some(Mark::RangeLeft).into_iter().for_each(mark)
            }
            (Record::Hit(hit), Action::Hook(Hook::Region), _) => {
                match (hit.arguments[0], self.range_names.remove(&thread)) {
                    (REGION_ENTERED, name) => mark(Mark::RangeEntered(name.unwrap_or(0))),
                    (REGION_LEFT, _) => mark(Mark::RangeLeft),
                    _ => {}
                }
            }
            (Record::Hit(_), Action::Hook(Hook::RangeExit), _) => mark(Mark::RangeLeft),
            (Record::Hit(hit), Action::Hook(Hook::BackwardEnter), python) => {
                let known = python.as_ref().and_then(|python| python.get(hit.python_stack));
                self.backward
                    .enter(thread, known.map_or(&Stack::default(), |known| &known.stack))
                    .into_iter()
                    .for_each(mark);
            }
            (Record::Hit(_), Action::Hook(Hook::BackwardLeave), _) => {
                self.backward.leave(thread).into_iter().for_each(mark)
            }
            (Record::Hit(hit), Action::Hook(_) | Action::Allocator { .. }, _)
                if header.cookie.wants_python_stack(&hit.arguments) =>
            {
                return self.stack_of(hit, shared, mark);
            }
            (Record::Hit(hit), Action::Call(_), _)
                if self.native.has_copy(header) || hit.python_stack != 0 =>
            {
                let stack = self.stack_of(hit, shared, mark);
                self.open_calls.insert(thread, (header.time, stack));
            }
            (Record::Return(_), ..) => {
                return self
                    .open_calls
                    .get(&thread)
                    .filter(|(began, _)| *began == header.time)
                    .map_or(0, |&(_, stack)| stack);
            }
            _ => {}
        }
        0
    }

    fn stack_of(
        &mut self,
        hit: &Hit,
        shared: &mut SharedStacks,
        mark: impl FnMut(Mark),
    ) -> StackId {
        let (thread, wants_native) =
            (hit.header.thread, hit.header.cookie.has(Flags::NATIVE_STACK));
        let known = self.python.as_ref().and_then(|python| python.get(hit.python_stack));
        if !wants_native && !self.backward.is_running() {
            return known.map_or(0, |known| known.id);
        }
        let key = (!wants_native).then_some((thread, known.map_or(0, |known| known.id)));
        if let Some(id) = key.and_then(|key| self.backward.recall(key)) {
            return id;
        }
        let none = Stack::default();
        let own = known.map_or(&none, |known| &known.stack);
        self.backward.check_still_running(thread, own).into_iter().for_each(mark);
        let starts_in_framework = known.is_some_and(|known| known.starts_in_framework);
        let mut stack = self
            .backward
            .attribute(thread, own, starts_in_framework)
            .unwrap_or_else(|| own.clone());

        let SharedStacks { catalog, modules, .. } = shared;
        if let Some(native) = self.native.unwind(
            &hit.header,
            !own.frames.is_empty(),
            modules,
            &mut self.sources,
            catalog,
        ) {
            // Under Python frames, the native ones need not reach the thread's start.
            stack.is_cut |= native.is_cut && stack.frames.is_empty();
            stack.frames.splice(..0, native.frames);
        }
        let (in_backward, id) = (stack.in_backward, catalog.stack(stack));
        key.filter(|_| in_backward).inspect(|&key| self.backward.remember(key, id));
        id
    }
}
