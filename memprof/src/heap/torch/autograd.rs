//! What tensors, autograd nodes and hooks own (`torch/csrc/autograd/variable.h` and `function.h`).
//!
//! A weak pointer looks like a strong one, and padding, unions and empty `std::optional`s hold
//! stale ones. So nodes are followed only by their edges, and a node owns a tensor only through a
//! `SavedVariable`, or as the leaf of an `AccumulateGrad`.

use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashSet;

use super::classes::{Class, Classes};
use super::tensors::{END_OF_SIZES, Tensors};
use crate::allocator::is_pointer;
use crate::heap::python::{Shape, Type};
use crate::heap::reference::{Kind, Label, References};

/// `AutogradMeta::grad_` follows a `std::string`, whose size depends on the ABI. `grad_fn_` is next.
const GRADIENT_OFFSETS: [u64; 2] = [40, 16];
/// How far past `grad_fn_` an `AutogradMeta` has its hooks, and a view's has its base.
const META_HOOKS: Range<u64> = 8..96;
const VIEW_BASE: Range<u64> = 104..168;
/// Where a node may have `next_edges_`, and how far past it the hooks are.
const NEXT_EDGES: Range<u64> = 64..136;
const NODE_HOOKS: Range<u64> = 24..176;
/// A `SavedVariable` has its flags at one of these offsets, by version. Its hooks are next.
const SAVED_FLAGS: [u64; 3] = [40, 48, 56];
/// What `sizeof(SavedVariable)` may be.
const SAVED_BYTES: Range<u64> = 72..144;
const MAX_VECTOR_BYTES: u64 = 1 << 20;
/// The search for an `AccumulateGrad` looks at this many nodes in all.
const MAX_SEARCHED_NODES: u32 = 1 << 16;
/// pybind11's `instance` points to its C++ value here. A wrapper has what it owns near its start.
const PYBIND_VALUE: u64 = 16;
const PYBIND_WRAPPER_WORDS: u64 = 3;
/// DDP's `c10d::Reducer` has its vector of buckets before this offset, and ends well after it.
const REDUCER_BUCKETS_END: u64 = 640;

pub struct Autograd<'a> {
    tensors: &'a Tensors<'a>,
    classes: &'a Classes<'a>,
    gradient_offset: OnceCell<u64>,
    next_edges_offset: OnceCell<u64>,
    /// `sizeof(Node)`, where a derived class's fields begin.
    node_size: OnceCell<u64>,
    searched_nodes: Cell<u32>,
}

impl<'a> Autograd<'a> {
    pub fn new(tensors: &'a Tensors<'a>) -> Self {
        let (gradient_offset, next_edges_offset, node_size, searched_nodes) = Default::default();
        let classes = tensors.classes;
        Self { tensors, classes, gradient_offset, next_edges_offset, node_size, searched_nodes }
    }

    fn word(&self, object: u64, offset: u64) -> u64 {
        self.classes.pages.word(object, offset)
    }

    /// The references from a Python object into C++.
    pub fn python_references(&self, object: u64, class: &Type, out: &mut References) {
        match class.shape {
            Shape::Tensor => self.tensors.wrapper_references(object, Kind::Tensor, out),
            Shape::Storage => self.tensors.wrapper_references(object, Kind::Storage, out),
            Shape::FunctionContext => {
                let fields = 16..class.unnamed.last().map_or(0, |last| last + 8);
                self.saved_references(object, fields.clone(), out);
                let nodes = fields
                    .step_by(8)
                    .filter_map(|at| self.classes.field(object, at, Kind::AutogradNode));
                // Where nodes are shared pointers, this one is weak.
                nodes
                    .filter(|&it| self.is_intrusive(it))
                    .for_each(|it| out.add(Label::Graph, Kind::AutogradNode, it));
            }
            Shape::Pybind => self.pybind_references(self.word(object, PYBIND_VALUE), class, out),
            // A `THPCppFunction`, which `tensor.grad_fn` returns, has a static type for each node's.
            Shape::Other if !class.is_heap_type && class.name.starts_with(char::is_uppercase) => {
                let node = self.classes.field(object, 16, Kind::AutogradNode);
                out.add(Label::Graph, Kind::AutogradNode, node.unwrap_or(0));
            }
            _ => {}
        }
    }

    fn pybind_references(&self, value: u64, class: &Type, out: &mut References) {
        match &*class.name {
            _ if self.classes.kind_of(value) == Some(Kind::Native) => {
                out.add(Label::Hidden, Kind::Native, value)
            }
            // These have no vtable. The first is a `SavedVariable`, which begins with its tensor.
            "SavedTensor" => self.scan(value, 0..8, Label::Graph, out),
            "Reducer" => self.reducer_references(value, out),
            "Future" | "ScriptModule" => {
                self.scan(value, 0..PYBIND_WRAPPER_WORDS * 8, Label::Hidden, out)
            }
            _ => {}
        }
    }

    /// DDP's reducer owns a vector of parameters, and one of buckets.
    fn reducer_references(&self, reducer: u64, out: &mut References) {
        let tensor = |address| self.classes.field(address, 0, Kind::Tensor);
        let storage = |address| self.tensors.storage(tensor(address)?);
        // A `Bucket` begins with its gradients, and a vector of views of them.
        let is_bucket = |address: u64| {
            self.vector(address + 8).is_some_and(|views| storage(views.start) == storage(address))
        };
        for items in (0..REDUCER_BUCKETS_END).step_by(8).filter_map(|at| self.vector(reducer + at))
        {
            let are_tensors = items.clone().step_by(8).all(|it| tensor(it).is_some());
            let owned = items.step_by(8).filter(|&it| are_tensors || is_bucket(it));
            owned.filter_map(tensor).for_each(|it| out.add(Label::Hidden, Kind::Tensor, it));
        }
    }

    pub fn tensor_references(&self, tensor: u64, class: &Class, out: &mut References) {
        out.add(Label::Hidden, Kind::Storage, self.tensors.storage(tensor).unwrap_or(0));
        self.tensors.back_reference(tensor, Kind::Tensor, out);
        // A subclass, such as a sparse tensor's, keeps its parts as tensors.
        if class.name() != "TensorImpl"
            && let Some((sizes, end)) = self.tensors.sizes_offset(tensor).zip(class.size)
        {
            self.scan(tensor, sizes + END_OF_SIZES..end, Label::Hidden, out);
        }
        let Some(meta) = self.tensors.autograd_meta(tensor) else { return };
        let gradient = *self.gradient_offset.get_or_init(|| {
            // An empty string of the current ABI points to its own buffer.
            GRADIENT_OFFSETS[usize::from(self.word(meta, 8) != meta + 24)]
        });
        let field = |offset, kind| self.classes.field(meta, offset, kind).unwrap_or(0);
        out.add(Label::Gradient, Kind::Tensor, field(gradient, Kind::Tensor));
        let grad_fn = gradient + 8;
        out.add(Label::Graph, Kind::AutogradNode, field(grad_fn, Kind::AutogradNode));
        self.hook_references(meta + grad_fn, META_HOOKS, out);
        if self.classes.of(meta).is_some_and(|it| it.is("DifferentiableViewMeta")) {
            let storage = self.tensors.storage(tensor);
            let mut bases =
                VIEW_BASE.step_by(8).map(|offset| field(grad_fn + offset, Kind::Tensor));
            let base = bases.find(|&it| it != 0 && self.tensors.storage(it) == storage);
            out.add(Label::ViewBase, Kind::Tensor, base.unwrap_or(0));
        }
    }

    pub fn node_references(&self, node: u64, class: &Class, out: &mut References) {
        self.next_nodes(node)
            .into_iter()
            .for_each(|it| out.add(Label::Graph, Kind::AutogradNode, it));
        let Some(&next_edges) = self.next_edges_offset.get() else { return };
        self.hook_references(node + next_edges, NODE_HOOKS, out);
        let Some(fields) = self.node_size(node).zip(class.size).map(|(start, end)| start..end)
        else {
            return;
        };
        self.saved_references(node, fields.clone(), out);
        if class.is("AccumulateGrad") {
            self.scan(node, fields.start..fields.start + 8, Label::Graph, out);
        } else if class.is("CopySlices") {
            // The node that it wraps is its last field.
            let last = fields.end.saturating_sub(8 * self.pointer_words(node));
            let inner = self.classes.field(node, last, Kind::AutogradNode);
            out.add(Label::Graph, Kind::AutogradNode, inner.unwrap_or(0));
        } else if class.is("PyNode") {
            // The `ctx` is in `Node::pyobj_slot_`, or is the first field of `PyNode`.
            let mut words =
                [next_edges + 24, fields.start].into_iter().map(|at| self.word(node, at));
            let is_context =
                |&it: &u64| self.tensors.python.shape_of(it) == Some(Shape::FunctionContext);
            out.python(Label::Graph, words.find(is_context).unwrap_or(0));
        }
        if !class.is("PyNode") && self.is_intrusive(node) && self.tensors.shares_wrapper(node) {
            out.python(Label::Wrapper, self.word(node, next_edges + 24));
        }
    }

    pub fn native_references(&self, object: u64, class: &Class, out: &mut References) {
        let fields = 8..class.size.unwrap_or(0);
        if class.name() == "Object" {
            // A TorchScript object ends in the vector of its attributes.
            let slots = self.vector(object + fields.end.saturating_sub(24));
            return self.scan(0, slots.unwrap_or_default(), Label::Hidden, out);
        }
        self.scan(object, fields.clone(), Label::Hidden, out);
        if class.name().contains("Py") {
            let words = fields.step_by(8).map(|offset| self.word(object, offset));
            words.for_each(|word| out.python(Label::Hidden, word));
        }
    }

    /// Adds the tensors and native objects that these fields point to.
    fn scan(&self, object: u64, fields: Range<u64>, label: Label, out: &mut References) {
        for target in fields.step_by(8).map(|offset| self.word(object, offset)) {
            if let Some(kind @ (Kind::Tensor | Kind::Native)) = self.classes.kind_of(target) {
                out.add(label, kind, target);
            }
        }
    }

    /// Adds what the `SavedVariable`s in these fields own, and those in the vectors among them.
    fn saved_references(&self, object: u64, fields: Range<u64>, out: &mut References) {
        let end = object + fields.end;
        let addresses = fields.step_by(8).map(|offset| object + offset);
        let vectors = addresses.clone().filter(|it| it + 24 <= end);
        let items = vectors.filter_map(|it| self.saved_variables(it)).flatten();
        for (kind, target) in addresses.chain(items).filter_map(|it| self.saved_variable(it)) {
            out.add(Label::Graph, kind, target);
        }
    }

    /// The addresses of the items in the vector at `address`, if each is a `SavedVariable`.
    fn saved_variables(&self, address: u64) -> Option<impl Iterator<Item = u64>> {
        let items = self.vector(address)?;
        let sizes = SAVED_BYTES.step_by(8).filter(|size| (items.end - items.start) % size == 0);
        sizes
            .map(|size| items.clone().step_by(size as usize))
            .find(|starts| starts.clone().all(|it| self.saved_data(it).is_some()))
    }

    /// The class of `data_`, if a `SavedVariable` may begin at `address` (`saved_variable.h`).
    fn saved_data(&self, address: u64) -> Option<Rc<Class>> {
        let [data, tangent, tangent_counts] = [0, 8, 16].map(|offset| self.word(address, offset));
        // `fw_grad_` is null, or comes from `make_shared`.
        ((tangent, tangent_counts) == (0, 0) || tangent == tangent_counts.wrapping_add(16))
            .then(|| self.classes.of(data).filter(|it| it.is("TensorImpl")))?
    }

    /// The tensor or the hooks of the `SavedVariable` at `address`.
    fn saved_variable(&self, address: u64) -> Option<(Kind, u64)> {
        let (class, data) = (self.saved_data(address)?, self.word(address, 0));
        SAVED_FLAGS.into_iter().find_map(|offset| {
            let [0, 0..=1, is_original @ 0..=1, 0..=1, is_output @ 0..=1, ..] =
                self.word(address, offset).to_le_bytes()
            else {
                return None;
            };
            let hooks = self.word(address, offset + 8);
            match class.kind {
                Some(kind) => (hooks == 0 && is_original | is_output == 1).then_some((kind, data)),
                // Hooks leave the undefined tensor in place of the one that they pack.
                None => self
                    .classes
                    .of(hooks)?
                    .is("SavedVariableHooks")
                    .then_some((Kind::Native, hooks)),
            }
        })
    }

    /// Adds the hooks in the vectors at these offsets.
    fn hook_references(&self, object: u64, offsets: Range<u64>, out: &mut References) {
        for hooks in offsets.step_by(8).filter_map(|offset| self.vector(object + offset)) {
            let hooks = hooks.step_by(8).map_while(|it| self.classes.field(it, 0, Kind::Native));
            hooks.for_each(|hook| out.add(Label::Graph, Kind::Native, hook));
        }
    }

    /// Where a `std::vector` at `address` would have its items. Any three pointers can lie in that
    /// order, so the caller must know of a vector there, or check the items.
    fn vector(&self, address: u64) -> Option<Range<u64>> {
        let [begin, end, capacity] = [0, 8, 16].map(|offset| self.word(address, offset));
        let is_vector = [begin, end, capacity].into_iter().all(is_pointer)
            && begin < end
            && end <= capacity
            && capacity - begin <= MAX_VECTOR_BYTES;
        is_vector.then_some(begin..end)
    }

    fn is_intrusive(&self, node: u64) -> bool {
        self.classes.of(node).is_some_and(|class| class.is("intrusive_ptr_target"))
    }

    /// The size of a strong pointer to a node, which is intrusive or shared.
    fn pointer_words(&self, node: u64) -> u64 {
        if self.is_intrusive(node) { 1 } else { 2 }
    }

    /// The nodes that `node`'s edges lead to.
    fn next_nodes(&self, node: u64) -> Vec<u64> {
        // An `Edge` is a pointer and a number.
        let edge_bytes = 8 * (self.pointer_words(node) + 1);
        let at = |offset| {
            let edges =
                self.vector(node + offset).filter(|it| (it.end - it.start) % edge_bytes == 0)?;
            let nodes = edges.step_by(edge_bytes as usize).map(|edge| self.word(edge, 0));
            let nodes: Vec<_> = nodes.filter(|&it| it != 0).collect();
            let is_node = |&it: &u64| self.classes.kind_of(it) == Some(Kind::AutogradNode);
            (!nodes.is_empty() && nodes.iter().all(is_node)).then_some(nodes)
        };
        let offset = self.next_edges_offset.get().copied();
        let offset = offset.or_else(|| NEXT_EDGES.step_by(8).find(|&it| at(it).is_some()));
        offset.and_then(|it| at(*self.next_edges_offset.get_or_init(|| it))).unwrap_or_default()
    }

    /// Every graph ends in an `AccumulateGrad`, whose first field is its leaf tensor.
    fn node_size(&self, start: u64) -> Option<u64> {
        let (mut pending, mut seen) = (vec![start], FxHashSet::default());
        while self.node_size.get().is_none() && self.searched_nodes.get() < MAX_SEARCHED_NODES {
            let node = pending.pop()?;
            self.searched_nodes.update(|count| count + 1);
            pending.extend(self.next_nodes(node).into_iter().filter(|&next| seen.insert(next)));
            let class = self.classes.of(node).filter(|class| class.is("AccumulateGrad"));
            let mut offsets =
                (0..class.and_then(|it| it.size).unwrap_or(0) / 8).rev().map(|it| it * 8);
            if let Some(offset) =
                offsets.find(|&at| self.classes.field(node, at, Kind::Tensor).is_some())
            {
                self.node_size.get_or_init(|| offset);
            }
        }
        self.node_size.get().copied()
    }
}
