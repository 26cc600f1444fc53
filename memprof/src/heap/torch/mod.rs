//! PyTorch's C++ objects: tensors, storages, autograd graphs and hooks.
//!
//! Nothing here knows a version. A field is found by what it points to, as RTTI names it, or by an
//! invariant that it must obey, and each read repeats that check.

mod autograd;
mod classes;
mod tensors;

pub use self::autograd::Autograd;
pub use self::classes::Classes;
pub use self::tensors::{StorageInfo, TensorInfo, Tensors};
