//! Walks the heaps of live processes, in the collector or in memprof itself.

mod read;
mod walker;

pub use self::read::{interpreter, read_heaps};
pub use self::walker::{HeapWalker, WalkRequest, WalkScope};
