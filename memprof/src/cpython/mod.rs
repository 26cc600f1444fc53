//! CPython 3.9 to 3.15 from outside: which build a file is, and what a frame's numbers mean.
//! The walk itself is in `memprof_common::python`, where both captures share it.

mod build;
mod code;
pub(crate) mod line_table;
mod runtime;

#[doc(hidden)]
pub use crate::compat::cpython::*;
pub use build::{Build, TYPE_SYMBOL};
pub use code::Function;
pub use runtime::{Runtime, ThreadState};

#[cfg(test)]
mod tests;
