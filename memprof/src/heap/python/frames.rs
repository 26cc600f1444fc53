//! The variables of frames, generators and closures.

use super::reader::Python;
use super::types::Shape;
use crate::heap::reference::{Label, References};

const MAX_SLOTS: u64 = 4096;
const MAX_STACK_SLOTS: u64 = 64;
const MAX_FRAMES: usize = 2048;
const MAX_NAME_CHARS: usize = 64;
const MAX_PATH_CHARS: usize = 1024;

/// `PyFrameObject.f_back` and `.f_frame`, from 3.11 (`Include/internal/pycore_frame.h`).
const FRAME_OBJECT_BACK: u64 = 16;
const FRAME_OBJECT_FRAME: u64 = 24;
/// `_PyInterpreterFrame.stacktop`, an `int`, and `.stackpointer` from 3.14.
const STACK_TOP: u64 = 64;
/// `enum _frameowner`. Higher owners have entry frames, which hold nothing.
const OWNED_BY_FRAME_OBJECT: u8 = 2;
/// `PyGenObject.gi_frame`, up to 3.10.
const GENERATOR_FRAME_OBJECT: u64 = 16;
/// From 3.14 a slot with both bits is an integer, and one with the low bit is borrowed
/// (`Include/internal/pycore_stackref.h`).
const TAG_BITS: u64 = 3;
const TAG_BORROWED: u64 = 1;

impl Python<'_> {
    pub fn function_name(&self, code: u64) -> Option<String> {
        self.text(self.pages.word(code, self.interpreter.layout.code_name.into()), MAX_NAME_CHARS)
    }

    pub fn file_name(&self, code: u64) -> Option<String> {
        self.text(self.pages.word(code, self.interpreter.layout.code_file.into()), MAX_PATH_CHARS)
    }

    pub fn variable_name(&self, code: u64, slot: u16) -> Option<String> {
        let mut names = self.name_tuples(code).flat_map(|tuple| self.tuple_items(tuple));
        self.text(names.nth(slot.into())?, MAX_NAME_CHARS)
    }

    fn name_tuples(&self, code: u64) -> impl Iterator<Item = u64> {
        let tuples = self.offsets.code_names.iter().map(move |&at| self.pages.word(code, at));
        tuples.filter(|&tuple| self.len(tuple) <= MAX_SLOTS)
    }

    /// How many locals, cells and free variables a frame of `code` has.
    fn slot_count(&self, code: u64) -> Option<u64> {
        let count = || self.name_tuples(code).map(|tuple| self.len(tuple)).sum();
        (self.shape_of(code)? == Shape::Code).then(count)
    }

    /// The slot of a closure's first cell. The free variables are a function's last slots.
    pub fn first_free_slot(&self, code: u64, closure: u64) -> Option<u64> {
        self.slot_count(code)?.checked_sub(self.len(closure))
    }

    /// A thread's frames, outermost first.
    pub(super) fn running_frames(&self, thread: u64) -> Vec<u64> {
        let layout = &self.interpreter.layout;
        let mut innermost = self.pages.word(thread, layout.thread_frame.into());
        if matches!(self.version(), 11 | 12) {
            innermost = self.pages.word(innermost, layout.c_frame_frame.into());
        }
        let caller = |&frame: &u64| Some(self.pages.word(frame, layout.frame_previous.into()));
        let frames = std::iter::successors(Some(innermost), caller).take_while(|&it| it != 0);
        let mut frames: Vec<_> = frames.take(MAX_FRAMES).collect();
        frames.retain(|&frame| self.version() < 11 || self.owner(frame) <= OWNED_BY_FRAME_OBJECT);
        frames.reverse();
        frames
    }

    pub(super) fn running_frame_references(&self, frame: u64, depth: usize, out: &mut References) {
        let first = out.list.len();
        self.frame_references(frame, out);
        for reference in &mut out.list[first..] {
            if let Label::Variable { depth: slot_depth, .. } = &mut reference.label {
                *slot_depth = depth.min(u8::MAX.into()) as u8;
            }
        }
    }

    /// A frame that runs has its variables read through its thread.
    pub(super) fn frame_object_references(&self, object: u64, out: &mut References) {
        if self.version() < 11 {
            if !self.is_running(object) {
                let back = self.pages.word(object, self.interpreter.layout.frame_previous.into());
                out.python(Label::NextFrame, back);
                self.frame_references(object, out);
            }
            return;
        }
        out.python(Label::NextFrame, self.pages.word(object, FRAME_OBJECT_BACK));
        let frame = self.pages.word(object, FRAME_OBJECT_FRAME);
        if self.owner(frame) == OWNED_BY_FRAME_OBJECT {
            self.frame_references(frame, out);
        }
    }

    pub(super) fn generator_references(&self, generator: u64, out: &mut References) {
        self.handled_references(generator + self.offsets.generator_handled, Label::Hidden, out);
        if self.version() < 11 {
            out.python(Label::Hidden, self.pages.word(generator, GENERATOR_FRAME_OBJECT));
        } else if (self.pages.byte(generator, self.offsets.generator_state) as i8)
            < self.offsets.generator_executing
        {
            let frame = generator + self.offsets.generator_frame;
            self.frame_references(frame, out);
        }
    }

    /// The exception in the `_PyErr_StackItem` at `item`.
    pub(super) fn handled_references(&self, item: u64, label: Label, out: &mut References) {
        self.offsets.handled.iter().for_each(|&at| out.python(label, self.pages.word(item, at)));
    }

    fn frame_references(&self, frame: u64, out: &mut References) {
        let word = |offset| self.pages.word(frame, offset);
        let code = word(self.interpreter.layout.frame_code.into()) & !TAG_BITS;
        let Some(count) = self.slot_count(code) else { return };
        let slots = frame.wrapping_add(self.interpreter.layout.frame_slots());
        let stack_size = self.pages.byte(code, self.offsets.code_stack_size).into();
        let top = self.stack_top(frame, count).filter(|&top| top <= count + stack_size);
        let end = top.map_or(count + MAX_STACK_SLOTS.min(stack_size), |top| top.max(count));
        for (slot, value) in (0..).zip(self.pages.words(slots, end)) {
            let is_borrowed = value & TAG_BITS == TAG_BORROWED;
            let label = match top {
                _ if value & TAG_BITS == TAG_BITS => continue,
                None if u64::from(slot) >= count => Label::Temporary { code },
                _ => Label::Variable { code, slot, depth: 0, is_borrowed },
            };
            out.python(label, value & !TAG_BITS);
        }
        let (globals, locals) =
            (word(self.offsets.frame_globals), word(self.offsets.frame_locals_dict));
        out.python(Label::Namespace, globals);
        if locals != globals {
            out.python(Label::Locals { code }, locals);
        }
        if self.version() >= 11 {
            out.python(Label::Hidden, word(self.offsets.frame_function) & !TAG_BITS);
        }
    }

    /// The number of slots in use, of which the first `count` are variables. A frame that calls C
    /// keeps it in a register.
    fn stack_top(&self, frame: u64, count: u64) -> Option<u64> {
        let word = |offset| self.pages.word(frame, offset);
        let by_pointer = |top: u64| {
            Some(top.checked_sub(frame.wrapping_add(self.interpreter.layout.frame_slots()))? / 8)
        };
        let as_count = |word: u64| u64::try_from(word as i32).ok();
        match self.version() {
            ..=10 if self.is_running(frame) => None,
            // 3.9 has `f_stacktop`, and 3.10 `f_stackdepth` (`Include/cpython/frameobject.h`).
            9 => by_pointer(word(72)).or(Some(count)),
            10 => Some(count + as_count(word(80)).unwrap_or(0)),
            ..=13 => as_count(word(STACK_TOP)),
            _ => by_pointer(word(STACK_TOP)),
        }
    }

    /// Up to 3.10: `f_executing` in 3.9, and in 3.10 an `f_state` of `FRAME_EXECUTING`.
    fn is_running(&self, frame: u64) -> bool {
        match self.version() {
            ..=9 => self.pages.byte(frame, 116) == 1,
            _ => self.pages.byte(frame, 108) == 0,
        }
    }

    fn owner(&self, frame: u64) -> u8 {
        self.pages.byte(frame, self.interpreter.layout.frame_owner.into())
    }
}
