//! Reads the files that a job has mapped: where functions are, and where in them a probe may go.
//! The files are the job's, so every size in them is checked.

mod elf;
pub mod x86_64;

pub use elf::{Elf, Symbol};
