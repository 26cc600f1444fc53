//! Hand-made heap walks of GPU 0, for a [`Trace`].

use super::Trace;
use crate::model::{
    Device, DeviceHeap, Extension, Fact, HeapHolder, HeapPath, HeapTensor, HeapWalk, ModuleGroup,
    Role, WalkReason,
};

pub struct Walk(pub HeapWalk);

/// A path with a dict key that a bundle must not have.
pub fn secret_path() -> HeapPath {
    HeapPath::new("users['a secret']".into(), "users[*]".into())
}

impl Walk {
    pub fn new(trace: &Trace, reason: WalkReason) -> Self {
        let heap = DeviceHeap { has_all_roles: true, ..DeviceHeap::empty(Device::Gpu(0)) };
        Self(HeapWalk { reason, started: trace.now(), devices: vec![heap], ..HeapWalk::default() })
    }

    /// Adds a holder of float32 vectors, each given by its block's address and size.
    pub fn holder(mut self, path: impl Into<HeapPath>, blocks: &[(u64, u64)]) -> Self {
        let (path, heap) = (path.into(), &mut self.0.devices[0]);
        let (dtype, shape) = (Some("float32".to_owned()), Some(vec![blocks[0].1 / 4]));
        let (holder, name) = (Some(heap.holders.len() as u32), Some(path.clone()));
        let tensor = HeapTensor {
            holder,
            name,
            dtype: dtype.clone(),
            shape: shape.clone(),
            ..<_>::default()
        };
        heap.tensors.extend(blocks.iter().map(|&(address, bytes)| HeapTensor {
            address,
            bytes,
            ..tensor.clone()
        }));
        let (bytes, tensors) = (blocks.iter().map(|it| it.1).sum(), blocks.len() as u64);
        let (owner, freed_bytes) = (Some(path.clone()), Some(bytes));
        heap.holders.push(HeapHolder {
            path,
            bytes,
            tensors,
            dtype,
            shape,
            owner,
            freed_bytes,
            ..<_>::default()
        });
        self
    }

    /// Changes the last holder.
    pub fn with(mut self, change: impl FnOnce(&mut HeapHolder)) -> Self {
        change(self.0.devices[0].holders.last_mut().unwrap());
        self
    }

    /// Gives the last block a role.
    pub fn role(mut self, role: Role) -> Self {
        self.0.devices[0].tensors.last_mut().unwrap().role = Some(role);
        self
    }

    /// Adds a group of `count` modules under the last one, and makes the last block theirs.
    pub fn module(mut self, name: impl Into<HeapPath>, class: &str, count: u64) -> Self {
        let first = 1000 * (self.0.modules.len() as u64 + 1);
        let (parent, addresses) =
            ((self.0.modules.len() as u32).checked_sub(1), (first..first + count).collect());
        self.0.modules.push(ModuleGroup {
            name: name.into(),
            class: class.into(),
            parent,
            addresses,
        });
        self.0.devices[0].tensors.last_mut().unwrap().module = Some(first);
        self
    }

    /// Ends the walk, in the trace's current process.
    pub fn add_to(self, trace: &mut Trace) {
        trace.event(Fact::from(Extension::Heap(Box::new(self.0))));
    }
}
