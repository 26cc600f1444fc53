//! An object in a job's heap, and the ways in which one refers to another.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Refers to the modules and to what the threads hold.
    Root,
    Python,
    /// A `c10::TensorImpl`.
    Tensor,
    /// A `c10::StorageImpl`.
    Storage,
    /// A `torch::autograd::Node`.
    AutogradNode,
    /// Any other C++ object that is known to own what it points to, such as a hook.
    Native,
}

/// A number in a label is the address of a name or a key, which is read only if a path needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Label {
    /// To a module's dict. The number is its name.
    Module(u64),
    /// To globals that are not those of an imported module.
    Namespace,
    /// To a part of a thread's state.
    Thread(&'static &'static str),
    /// To a function's tuple of cells.
    Closure {
        code: u64,
    },
    /// To a frame's local. `depth` counts a running frame's callers.
    Variable {
        code: u64,
        slot: u16,
        depth: u8,
        is_borrowed: bool,
    },
    /// To the dict of `locals()`.
    Locals {
        code: u64,
    },
    /// To what may be on a frame's value stack, whose top is unknown.
    Temporary {
        code: u64,
    },
    /// To an instance's `__dict__`.
    Attributes,
    /// An attribute with a Python string for a name.
    Attribute(u64),
    /// A slot with a C string for a name.
    Member(u64),
    Field(&'static &'static str),
    Index(u32),
    /// To a dict's value. The number is its key.
    Value(u64),
    Key,
    /// To an item that has no index, as in a set.
    Item,
    /// To a cell's contents.
    Contents,
    /// To the dict of an `lru_cache`.
    Cache,
    /// To the dict that has a `threading.local`'s attributes for each thread.
    ThreadLocals,
    /// To a `ContextVar`'s value. The number is its name.
    ContextValue(u64),
    /// To a traceback's or a frame's neighbor.
    NextFrame,
    /// A reference that a path leaves out.
    Hidden,
    /// A field of a C type that has no name.
    Unnamed,
    Class,
    /// From a C++ object to the Python object that stands for it.
    Wrapper,
    Gradient,
    ViewBase,
    /// To a node of an autograd graph.
    Graph,
}

impl Label {
    /// Whether the target's reference count includes this reference.
    pub fn is_counted(self) -> bool {
        !matches!(self, Self::Temporary { .. } | Self::Variable { is_borrowed: true, .. })
    }

    /// The part that stays the same while a container keeps an item.
    pub fn without_position(self) -> Self {
        if let Self::Index(_) = self { Self::Item } else { self }
    }
}

/// A reference to what should be an object of `kind`.
#[derive(Clone, Copy, Debug)]
pub struct Reference {
    pub label: Label,
    pub kind: Kind,
    pub address: u64,
}

/// The references of one object.
#[derive(Default)]
pub struct References {
    pub list: Vec<Reference>,
    /// A container had more items than the limit.
    pub is_cut: bool,
}

impl References {
    pub fn add(&mut self, label: Label, kind: Kind, address: u64) {
        if address != 0 {
            self.list.push(Reference { label, kind, address });
        }
    }

    pub fn python(&mut self, label: Label, address: u64) {
        self.add(label, Kind::Python, address);
    }
}
