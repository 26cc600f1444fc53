//! Recognizes Python objects, and reads strings and integers.

use std::cell::RefCell;
use std::num::NonZeroU32;
use std::rc::Rc;

use memprof_common::python::Layout;
use rustc_hash::FxHashMap;

use super::offsets::{OB_SIZE, OB_TYPE, Offsets};
use super::types::{self, Shape, Type};
use crate::heap::pages::Pages;

/// A larger reference count is that of an immortal object, from 3.12.
const MIN_IMMORTAL_COUNT: u32 = 1 << 29;
const MAX_TYPES: usize = 1 << 17;
/// `PyASCIIObject.state`, with the positions of its bit fields (`Include/cpython/unicodeobject.h`).
const ASCII_STATE: u64 = 32;
const STATE_KIND_SHIFT: u32 = 2;
const STATE_COMPACT: u64 = 1 << 5;
const STATE_ASCII: u64 = 1 << 6;
/// `PyLongObject`'s digits, and the bits in each (`Include/cpython/longintrepr.h`).
const LONG_DIGITS: u64 = 24;
const DIGIT_BITS: u32 = 30;

/// Where a process's main interpreter is.
#[derive(Clone, Debug)]
pub struct Interpreter {
    pub layout: Layout,
    /// The address of the `PyInterpreterState`.
    pub state: u64,
    /// The address of each `PyThreadState`.
    pub threads: Vec<u64>,
}

pub struct Python<'a> {
    pub pages: &'a Pages<'a>,
    pub(super) interpreter: &'a Interpreter,
    pub(super) offsets: Offsets,
    types: RefCell<FxHashMap<u64, Rc<Type>>>,
}

impl<'a> Python<'a> {
    pub fn new(pages: &'a Pages<'a>, interpreter: &'a Interpreter) -> Self {
        let offsets = Offsets::of(interpreter.layout.minor_version);
        Self { pages, interpreter, offsets, types: RefCell::default() }
    }

    pub(super) fn version(&self) -> u8 {
        self.interpreter.layout.minor_version
    }

    /// `None` unless there is a live object at `address`.
    pub fn type_of(&self, object: u64) -> Option<Rc<Type>> {
        // A freed object begins with 0 or with a pointer. From 3.14 the top two bytes are flags.
        let count = self.pages.word(object, 0) << 16 >> 16;
        if count == 0 || count > u32::MAX.into() {
            return None;
        }
        let (address, mut types) = (self.pages.word(object, OB_TYPE), self.types.borrow_mut());
        if let Some(known) = types.get(&address) {
            return Some(Rc::clone(known));
        }
        (types.len() < MAX_TYPES).then_some(())?;
        let class = Rc::new(Type::read(self.pages, &self.offsets, address)?);
        types.insert(address, Rc::clone(&class));
        Some(class)
    }

    pub fn shape_of(&self, object: u64) -> Option<Shape> {
        Some(self.type_of(object)?.shape)
    }

    pub fn is_heap_type(&self, class: u64) -> bool {
        types::is_heap_type(self.pages, class)
    }

    /// `None` for an immortal object.
    pub fn reference_count(&self, object: u64) -> Option<NonZeroU32> {
        NonZeroU32::new(self.pages.word(object, 0) as u32)
            .filter(|count| count.get() < MIN_IMMORTAL_COUNT)
    }

    /// Up to `max_chars` characters of a `str`.
    pub fn text(&self, object: u64, max_chars: usize) -> Option<String> {
        (self.shape_of(object)? == Shape::Str).then_some(())?;
        let (layout, state) = (&self.interpreter.layout, self.pages.word(object, ASCII_STATE));
        let width = Some(state >> STATE_KIND_SHIFT & 7).filter(|it| matches!(it, 1 | 2 | 4))?;
        let start = match (state & STATE_COMPACT != 0, state & STATE_ASCII != 0) {
            (true, true) => object + u64::from(layout.ascii_text),
            (true, false) => object + u64::from(layout.wide_text),
            // An instance of a subclass has its characters behind `PyUnicodeObject.data`.
            (false, _) => self.pages.word(object, layout.wide_text.into()),
        };
        let character = |index: u64| {
            let bytes = (0..width).rev().map(|byte| self.pages.byte(start, index * width + byte));
            let number = bytes.fold(0, |number, byte| number << 8 | u32::from(byte));
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some((0..self.pages.word(object, OB_SIZE).min(max_chars as u64)).map(character).collect())
    }

    pub fn is_text(&self, object: u64, text: &str) -> bool {
        let length = text.chars().count();
        self.pages.word(object, OB_SIZE) == length as u64
            && self.text(object, length).is_some_and(|it| it == text)
    }

    /// The value of an `int` of up to 60 bits.
    pub fn integer(&self, object: u64) -> Option<i64> {
        (self.shape_of(object)? == Shape::Int).then_some(())?;
        let size = self.pages.word(object, OB_SIZE);
        let (count, is_negative) = match self.version() {
            // `lv_tag` has the number of digits above three bits, of which two are the sign.
            12.. => (size >> 3, size & 3 == 2),
            _ => ((size as i64).unsigned_abs(), (size as i64) < 0),
        };
        let digits = self.pages.word(object, LONG_DIGITS);
        let value = match count {
            0 => 0,
            1 => i64::from(digits as u32),
            2 => i64::from(digits as u32) | ((digits >> 32) as i64) << DIGIT_BITS,
            _ => return None,
        };
        Some(if is_negative { -value } else { value })
    }
}
