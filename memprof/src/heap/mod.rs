//! Finds which variable keeps each tensor alive, by reading a job's Python and C++ heaps.
//!
//! The walk runs no code in the job, writes nothing and pauses nothing. `python` and `torch` list
//! an object's references, `crawl` makes a graph of them, `naming` gives each object a path, and
//! `holders` groups the blocks by those. The job's memory may hold anything, so every length and
//! the whole walk are bounded.

mod blocks;
mod crawl;
mod graph;
mod holders;
mod inventory;
mod modules;
mod naming;
pub mod notebook;
mod objects;
mod owners;
mod pages;
mod python;
mod reference;
mod retention;
mod roles;
mod torch;
mod walk;

pub use self::python::Interpreter;
pub use self::walk::{Limits, walk};

#[cfg(test)]
mod tests;
