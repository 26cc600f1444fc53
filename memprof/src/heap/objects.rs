//! One way to recognize an object and list its references, whether it is Python's or C++'s.

use std::num::NonZeroU32;

use super::graph::Node;
use super::python::{Python, Shape};
use super::reference::{Kind, References};
use super::torch::{Autograd, Classes, Tensors};

pub struct Objects<'a> {
    pub python: &'a Python<'a>,
    pub classes: &'a Classes<'a>,
    pub tensors: &'a Tensors<'a>,
    pub autograd: Autograd<'a>,
    /// `sys.modules`.
    pub modules: u64,
}

impl Objects<'_> {
    /// `None` unless there is a live object of `kind` at `address` that can lead to a tensor.
    pub fn identify(&self, kind: Kind, address: u64) -> Option<Node> {
        let (class, reference_count) = match kind {
            Kind::Root => (None, None),
            Kind::Python => {
                let class = self.python.type_of(address).filter(|class| !class.is_leaf())?;
                if class.shape == Shape::Type && !self.python.is_heap_type(address) {
                    return None;
                }
                // References to these come from places that are not read.
                let is_provable = !matches!(class.shape, Shape::Type | Shape::LruLink);
                (Some(class), self.python.reference_count(address).filter(|_| is_provable))
            }
            _ if self.classes.kind_of(address) != Some(kind) => return None,
            Kind::Tensor | Kind::Storage => {
                (None, Some(NonZeroU32::new(self.tensors.reference_count(address))?))
            }
            Kind::AutogradNode | Kind::Native => (None, None),
        };
        Some(Node { address, kind, class, reference_count, has_unknown_holder: false })
    }

    /// Replaces the list in `out` with the references of `node`.
    pub fn references(&self, node: &Node, out: &mut References) {
        out.list.clear();
        let address = node.address;
        if let Some(class) = &node.class {
            self.python.references(address, class, out);
            return self.autograd.python_references(address, class, out);
        }
        match (node.kind, self.classes.of(address)) {
            (Kind::Root, _) => self.python.root_references(self.modules, out),
            (Kind::Storage, _) => self.tensors.back_reference(address, Kind::Storage, out),
            (Kind::Tensor, Some(class)) => self.autograd.tensor_references(address, &class, out),
            (Kind::AutogradNode, Some(class)) => {
                self.autograd.node_references(address, &class, out)
            }
            (Kind::Native, Some(class)) => self.autograd.native_references(address, &class, out),
            _ => {}
        }
    }
}
