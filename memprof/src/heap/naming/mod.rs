//! Gives each object one path: the one that its owner would call it by.

mod cycles;
mod paths;
mod steps;
mod tree;

pub use self::paths::FoldedPath;
pub use self::steps::Namer;
pub use self::tree::{Owner, Place, Tree};
