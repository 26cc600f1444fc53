//! A Python type: what its instances look like, and where they keep references.

use super::offsets::{OB_SIZE, OB_TYPE, Offsets};
use crate::heap::pages::Pages;

// `PyTypeObject` (`Include/cpython/object.h`, 3.9 to 3.15).
const TP_NAME: u64 = 24;
const TP_BASICSIZE: u64 = 32;
const TP_ITEMSIZE: u64 = 40;
const TP_FLAGS: u64 = 168;
const TP_WEAKLISTOFFSET: u64 = 208;
const TP_MEMBERS: u64 = 240;
pub const TP_BASE: u64 = 256;
const TP_DICTOFFSET: u64 = 288;
const TP_MRO: u64 = 344;

// `Py_TPFLAGS_*` (`Include/object.h`).
const INLINE_VALUES: u64 = 1 << 2;
const MANAGED_DICT: u64 = 1 << 4;
const HEAPTYPE: u64 = 1 << 9;
const READY: u64 = 1 << 12;
const HAVE_GC: u64 = 1 << 14;
const TYPE_SUBCLASS: u64 = 1 << 31;
const SUBCLASS_FLAGS: [(u64, Shape); 8] = [
    (1 << 24, Shape::Int),
    (1 << 25, Shape::List),
    (1 << 26, Shape::Tuple),
    (1 << 27, Shape::Opaque),
    (1 << 28, Shape::Str),
    (1 << 29, Shape::Dict),
    (1 << 30, Shape::Exception),
    (TYPE_SUBCLASS, Shape::Type),
];

/// `sizeof(PyMemberDef)`, and its kinds `T_OBJECT` and `T_OBJECT_EX` (`Include/descrobject.h`).
const MEMBER_BYTES: u64 = 40;
const OBJECT_MEMBERS: [u32; 2] = [6, 16];
const MAX_MEMBERS: u64 = 512;
const MAX_BASES: u64 = 64;
const MAX_SCANNED_BYTES: u64 = 2048;

/// Which built-in structure a type's instances begin with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// It owns no reference that can lead to a tensor, or has borrowed ones among them.
    Opaque,
    Int,
    Str,
    Code,
    Module,
    Type,
    List,
    Tuple,
    Dict,
    Set,
    Deque,
    Array,
    Function,
    BuiltinFunction,
    Cell,
    Frame,
    Generator,
    Traceback,
    Exception,
    Weakref,
    LruCache,
    LruLink,
    ThreadLocal,
    ContextNode,
    Tensor,
    Storage,
    /// The `ctx` of a `torch.autograd.Function`.
    FunctionContext,
    Pybind,
    /// Any word of it that points to an object counts as a reference.
    Other,
}

#[derive(Debug)]
pub struct Type {
    /// The name without its module.
    pub name: String,
    pub shape: Shape,
    pub is_heap_type: bool,
    pub is_nn_module: bool,
    pub is_optimizer: bool,
    pub is_parameter: bool,
    pub is_ordered_dict: bool,
    pub has_managed_dict: bool,
    pub has_inline_values: bool,
    pub basic_size: u64,
    pub item_size: u64,
    pub dict_offset: i64,
    /// The name's address and the offset of each slot that holds an object.
    pub members: Vec<(u64, u64)>,
    /// The offsets of the other words, for a shape whose layout is not known.
    pub unnamed: Vec<u64>,
}

impl Type {
    /// `None` unless there is a type at `address`.
    pub fn read(pages: &Pages, offsets: &Offsets, address: u64) -> Option<Self> {
        let field = |offset| pages.word(address, offset);
        let is_type = |it| pages.word(it, TP_FLAGS) & TYPE_SUBCLASS != 0;
        let (metatype, flags) = (field(OB_TYPE), field(TP_FLAGS));
        (is_type(metatype) && is_type(pages.word(metatype, OB_TYPE))).then_some(())?;
        let name_of = |base| pages.name(pages.word(base, TP_NAME));
        let mro = field(TP_MRO);
        let count = pages.word(mro, OB_SIZE).min(MAX_BASES);
        let mut bases = pages.words(mro.wrapping_add(offsets.tuple_items), count);
        if flags & READY == 0 {
            // 3.9 never readies the type of an `lru_cache`'s links.
            bases = Vec::from_iter(shape_of(&name_of(address), false).map(|_| address));
        }
        bases.contains(&address).then_some(())?;
        let names: Vec<_> = bases.iter().map(|&base| name_of(base)).collect();
        let has_base = |name: &str| names.iter().any(|it| it == name);

        let by_flag = SUBCLASS_FLAGS.iter().find(|(flag, _)| flags & flag != 0).map(|it| it.1);
        let by_name = bases
            .iter()
            .zip(&names)
            .find_map(|(&base, name)| shape_of(name, !is_heap_type(pages, base)));
        let otherwise = if flags & HAVE_GC == 0 { Shape::Opaque } else { Shape::Other };
        let shape = by_flag.or(by_name).unwrap_or(otherwise);
        let (basic_size, dict_offset) = (field(TP_BASICSIZE), field(TP_DICTOFFSET) as i64);

        // Such a type's own members are among what is read by its shape.
        let is_decoded = |&&base: &&u64| {
            let is_class = is_heap_type(pages, base) && shape != Shape::Tuple;
            !is_class && !matches!(shape, Shape::Other | Shape::Exception | Shape::Dict)
        };
        let bases_with_members = bases.iter().filter(|base| !is_decoded(base));
        let mut members: Vec<_> = bases_with_members.flat_map(|&it| members(pages, it)).collect();
        members.retain(|&(_, offset)| offset < basic_size && offset as i64 != dict_offset);
        members.sort_by_key(|&(_, offset)| offset);
        members.dedup_by_key(|&mut (_, offset)| offset);
        let is_unnamed = |offset: &u64| {
            ![dict_offset as u64, field(TP_WEAKLISTOFFSET)].contains(offset)
                && members.binary_search_by_key(offset, |it| it.1).is_err()
        };
        let is_scanned = matches!(
            shape,
            Shape::LruCache
                | Shape::ThreadLocal
                | Shape::Tensor
                | Shape::FunctionContext
                | Shape::Other
        );
        let unnamed = (16..if is_scanned { basic_size.min(MAX_SCANNED_BYTES) } else { 0 })
            .step_by(8)
            .filter(is_unnamed);
        Some(Self {
            name: name_of(address).rsplit('.').next().unwrap_or_default().into(),
            shape,
            is_heap_type: flags & HEAPTYPE != 0,
            is_nn_module: has_base("Module"),
            is_optimizer: has_base("Optimizer"),
            is_parameter: shape == Shape::Tensor && has_base("Parameter"),
            is_ordered_dict: has_base("collections.OrderedDict"),
            has_managed_dict: offsets.cached_keys != 0 && flags & MANAGED_DICT != 0,
            has_inline_values: offsets.dict_values != 0 && flags & INLINE_VALUES != 0,
            basic_size,
            item_size: field(TP_ITEMSIZE),
            dict_offset,
            unnamed: unnamed.collect(),
            members,
        })
    }

    /// Whether an instance cannot lead to a tensor.
    pub fn is_leaf(&self) -> bool {
        matches!(self.shape, Shape::Opaque | Shape::Int | Shape::Str | Shape::Code)
            && !self.has_managed_dict
            && self.dict_offset == 0
            && self.members.is_empty()
    }
}

pub fn is_heap_type(pages: &Pages, address: u64) -> bool {
    pages.word(address, TP_FLAGS) & HEAPTYPE != 0
}

/// A class statement can use any bare name, so those count only for a static type.
fn shape_of(name: &str, is_static: bool) -> Option<Shape> {
    Some(match name {
        "collections.deque" => Shape::Deque,
        "numpy.ndarray" => Shape::Array,
        "functools._lru_cache_wrapper" => Shape::LruCache,
        "functools._lru_list_elem" => Shape::LruLink,
        "_thread._local" => Shape::ThreadLocal,
        "_contextvars.ContextVar" => Shape::Opaque,
        "torch._C.TensorBase" | "torch._C._TensorBase" => Shape::Tensor,
        "torch._C.StorageBase" => Shape::Storage,
        "torch._C._FunctionBase" => Shape::FunctionContext,
        "pybind11_object" => Shape::Pybind,
        "weakref.ReferenceType" | "weakref.ProxyType" | "weakref.CallableProxyType" => {
            Shape::Weakref
        }
        _ if !is_static => return None,
        "code" => Shape::Code,
        "module" => Shape::Module,
        "set" | "frozenset" => Shape::Set,
        "frozendict" => Shape::Dict,
        "function" => Shape::Function,
        "builtin_function_or_method" => Shape::BuiltinFunction,
        "cell" => Shape::Cell,
        "frame" => Shape::Frame,
        "generator" | "coroutine" | "async_generator" => Shape::Generator,
        "traceback" => Shape::Traceback,
        "weakref" | "weakproxy" | "weakcallableproxy" => Shape::Weakref,
        "hamt_bitmap_node" | "hamt_collision_node" => Shape::ContextNode,
        "float" | "complex" | "bytearray" | "memoryview" | "managedbuffer" | "ContextVar" => {
            Shape::Opaque
        }
        _ if name.ends_with("_descriptor") => Shape::Opaque,
        _ => return None,
    })
}

fn members<'a>(pages: &'a Pages, class: u64) -> impl Iterator<Item = (u64, u64)> + 'a {
    let table = pages.word(class, TP_MEMBERS);
    let entries = (0..MAX_MEMBERS).map(move |index| table.wrapping_add(index * MEMBER_BYTES));
    entries
        .take_while(|&entry| pages.word(entry, 0) != 0)
        .filter(|&entry| OBJECT_MEMBERS.contains(&(pages.word(entry, 8) as u32)))
        .map(|entry| (pages.word(entry, 0), pages.word(entry, 16)))
}
