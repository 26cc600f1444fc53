//! The references that a Python object owns. What points into PyTorch's C++ is read by `torch`.

use super::containers::{ARRAY_BASE, Attributes, MAX_ITEMS};
use super::offsets::OB_TYPE;
use super::reader::Python;
use super::types::{Shape, TP_BASE, Type};
use crate::heap::reference::{Label, References};

/// The second field of each of these structs: `PyCFunctionObject.m_self`, `PyWeakReference`'s
/// `wr_callback`, `PyTracebackObject.tb_frame` and `PyBaseExceptionObject.args`.
const SECOND_FIELD: u64 = 24;
/// `PyCellObject.ob_ref`, `PyTracebackObject.tb_next` and `PyContextVar.var_name`.
const FIRST_FIELD: u64 = 16;
/// `lru_list_elem.key` and `.result` (`Modules/_functoolsmodule.c`).
const LRU_KEY: u64 = 40;
const LRU_RESULT: u64 = 48;
/// The items of a HAMT's bitmap or collision node (`Python/hamt.c`).
const CONTEXT_NODE_ITEMS: u64 = 32;
const MAX_CONTEXT_NODE_ITEMS: u64 = 64;

impl Python<'_> {
    pub fn references(&self, object: u64, class: &Type, out: &mut References) {
        let word = |offset| self.pages.word(object, offset);
        match self.attributes(object, class) {
            Attributes::Dict(dict) => out.python(Label::Attributes, dict),
            Attributes::Inline(items) => {
                items.into_iter().for_each(|(name, it)| out.python(Label::Attribute(name), it))
            }
        }
        class.members.iter().for_each(|&(name, at)| out.python(Label::Member(name), word(at)));
        if class.is_heap_type {
            out.python(Label::Class, word(OB_TYPE));
        }
        match class.shape {
            Shape::List | Shape::Tuple | Shape::Deque | Shape::Dict | Shape::Set => {
                out.is_cut |= self.len(object) > MAX_ITEMS;
                self.item_references(object, class, out);
            }
            Shape::Array => {
                let (items, is_flat) = self.array_items(object);
                for (index, item) in (0..).zip(items) {
                    out.python(if is_flat { Label::Index(index) } else { Label::Item }, item);
                }
                out.python(Label::Field(&"base"), word(ARRAY_BASE));
            }
            Shape::Type => out.python(Label::Class, word(TP_BASE)),
            Shape::Function => self.function_references(object, out),
            Shape::BuiltinFunction => out.python(Label::Field(&"__self__"), word(SECOND_FIELD)),
            Shape::Weakref => out.python(Label::Field(&"__callback__"), word(SECOND_FIELD)),
            Shape::Cell => out.python(Label::Contents, word(FIRST_FIELD)),
            Shape::Frame => self.frame_object_references(object, out),
            Shape::Generator => self.generator_references(object, out),
            Shape::Traceback => {
                out.python(Label::NextFrame, word(FIRST_FIELD));
                out.python(Label::Hidden, word(SECOND_FIELD));
            }
            Shape::Exception => {
                let traceback = self.offsets.exception_traceback;
                out.python(Label::Field(&"args"), word(SECOND_FIELD));
                out.python(Label::Hidden, word(traceback));
                out.python(Label::Field(&"__context__"), word(traceback + 8));
                out.python(Label::Field(&"__cause__"), word(traceback + 16));
            }
            Shape::LruLink => {
                out.python(Label::Key, word(LRU_KEY));
                out.python(Label::Hidden, word(LRU_RESULT));
            }
            Shape::ContextNode => self.context_references(object, out),
            _ => self.unnamed_references(object, class, out),
        }
    }

    fn item_references(&self, container: u64, class: &Type, out: &mut References) {
        let items = match class.shape {
            Shape::List => self.list_items(container),
            Shape::Tuple => self.tuple_items(container),
            Shape::Deque => self.deque_items(container),
            Shape::Set => {
                return self.set_items(container).for_each(|it| out.python(Label::Item, it));
            }
            _ => {
                let (items, has_only_text_keys) = self.dict_items_and_kind(container);
                // An `OrderedDict`'s linked list has references of its own to the keys.
                let key_count =
                    if has_only_text_keys { 0 } else { 1 + u8::from(class.is_ordered_dict) };
                for (key, value) in items {
                    out.python(Label::Value(key), value);
                    (0..key_count).for_each(|_| out.python(Label::Key, key));
                }
                return;
            }
        };
        (0..).zip(items).for_each(|(index, item)| out.python(Label::Index(index), item));
    }

    fn function_references(&self, function: u64, out: &mut References) {
        let (offsets, word) = (&self.offsets, |offset| self.pages.word(function, offset));
        let defaults = offsets.function_defaults;
        out.python(Label::Namespace, word(offsets.function_globals));
        out.python(Label::Field(&"__defaults__"), word(defaults));
        out.python(Label::Field(&"__kwdefaults__"), word(defaults + 8));
        out.python(Label::Closure { code: word(offsets.function_code) }, word(defaults + 16));
    }

    /// The items are pairs of a `ContextVar` and its value, or of null and another node.
    fn context_references(&self, node: u64, out: &mut References) {
        let count = self.len(node).min(MAX_CONTEXT_NODE_ITEMS);
        for &[variable, value] in self.pages.words(node + CONTEXT_NODE_ITEMS, count).as_chunks().0 {
            let name = self.pages.word(variable, FIRST_FIELD);
            out.python(
                if variable == 0 { Label::Hidden } else { Label::ContextValue(name) },
                value,
            );
        }
    }

    fn unnamed_references(&self, object: u64, class: &Type, out: &mut References) {
        for target in class.unnamed.iter().map(|&offset| self.pages.word(object, offset)) {
            let label = match (class.shape, self.shape_of(target)) {
                // An `lru_cache` begins with the head of its list, whose links its dict has too.
                (_, None) | (Shape::LruCache, Some(Shape::LruLink)) => continue,
                (Shape::LruCache, Some(Shape::Dict)) => Label::Cache,
                (Shape::ThreadLocal, Some(Shape::Dict)) => Label::ThreadLocals,
                (Shape::Tensor, Some(Shape::Dict)) => Label::Field(&"_backward_hooks"),
                (Shape::Tensor, _) => continue,
                _ => Label::Unnamed,
            };
            out.python(label, target);
        }
    }
}
