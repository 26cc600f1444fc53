//! CPython's objects: their types, their contents and the references that they own.

mod containers;
mod frames;
mod offsets;
mod reader;
mod references;
mod roots;
mod types;

pub use self::reader::{Interpreter, Python};
pub use self::types::{Shape, Type};
