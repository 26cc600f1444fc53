//! Reads the files that a job has mapped: where functions are, where in them a probe may go, and how
//! to unwind through them.
//! The files are the job's, so every size in them is checked.

pub(crate) mod aarch64;
pub(crate) mod arch;
mod elf;
mod module;
mod optional_field;
mod unwind_rule;
pub mod x86_64;

#[doc(hidden)]
pub use crate::compat::binary::*;
pub use elf::{Elf, Symbol};
pub use module::{Module, Registers, UnwindContext};
pub(crate) use unwind_rule::{Caller, UnwindRule};
