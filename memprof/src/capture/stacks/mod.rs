//! Turns Python stacks into numbered frames with their source lines, for both the collector and
//! `snapshot`. What only probes can supply is in the collector's own `stacks` module.

mod catalog;
mod cells;
mod python;
mod sources;

pub use self::catalog::Catalog;
pub use self::python::PythonStacks;
pub use self::sources::SourceCache;
