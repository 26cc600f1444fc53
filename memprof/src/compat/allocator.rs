//! Former names in [`crate::allocator`].

#[deprecated = "renamed to `MemoryReader`"]
pub use crate::allocator::MemoryReader as Peek;
