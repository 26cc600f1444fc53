//! Where a walk starts: the modules, the threads, and the garbage collector's lists.

use super::containers::Attributes;
use super::reader::Python;
use super::types::Shape;
use crate::heap::reference::{Label, References};

const MAX_HANDLED_EXCEPTIONS: usize = 64;
/// `sizeof(PyGC_Head)`, which precedes each object. Its second word has two bits of flags.
const GC_HEAD_BYTES: u64 = 16;
const GC_FLAGS: u64 = 3;

impl Python<'_> {
    /// `sys.modules`, if it is a dict that has `sys`. That proves the interpreter's offsets.
    pub fn modules(&self) -> Option<u64> {
        let modules = self.pages.word(self.interpreter.state, self.offsets.modules);
        (self.shape_of(self.lookup(modules, "sys")?)? == Shape::Module).then_some(modules)
    }

    /// The dicts of the modules in `modules`, and what the threads hold.
    pub fn root_references(&self, modules: u64, out: &mut References) {
        for &thread in &self.interpreter.threads {
            self.thread_references(thread, out);
        }
        for (name, module) in self.dict_items(modules) {
            match self.type_of(module).map(|class| self.attributes(module, &class)) {
                Some(Attributes::Dict(dict)) => out.python(Label::Module(name), dict),
                _ => out.python(Label::Module(name), module),
            }
        }
    }

    fn thread_references(&self, thread: u64, out: &mut References) {
        let (offsets, exception) = (&self.offsets, Label::Thread(&"<exception>"));
        let word = |offset| self.pages.word(thread, offset);
        for (depth, frame) in self.running_frames(thread).into_iter().enumerate() {
            self.running_frame_references(frame, depth, out);
        }
        offsets.thread_raised.iter().for_each(|&offset| out.python(exception, word(offset)));
        let previous = |&item: &u64| Some(self.pages.word(item, offsets.handled_previous));
        std::iter::successors(Some(word(offsets.thread_exc_info)), previous)
            .take(MAX_HANDLED_EXCEPTIONS)
            .for_each(|item| self.handled_references(item, exception, out));
        out.python(Label::Thread(&"<context>"), word(offsets.thread_context));
        out.python(Label::Thread(&"<thread>"), word(offsets.thread_dict));
    }

    /// The objects that the garbage collector tracks. A list ends early where the job has changed it.
    pub fn tracked_objects(&self) -> impl Iterator<Item = u64> {
        self.offsets.gc_lists.into_iter().flat_map(move |offset| {
            let head = self.interpreter.state.wrapping_add(offset);
            let next = move |&link: &u64| {
                let next = self.pages.word(link, 0) & !GC_FLAGS;
                (next != head && self.pages.word(next, 8) & !GC_FLAGS == link).then_some(next)
            };
            std::iter::successors(Some(head), next).skip(1).map(|link| link + GC_HEAD_BYTES)
        })
    }
}
