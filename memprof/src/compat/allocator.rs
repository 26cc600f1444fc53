//! Former names in [`crate::allocator`].

#[deprecated = "renamed to `MemoryReader`"]
pub use crate::allocator::MemoryReader as Peek;

pub(crate) mod bfc {
    #[deprecated = "renamed to `BfcAllocator`"]
    pub type Allocator = crate::allocator::bfc::BfcAllocator;
}

pub(crate) mod torch {
    #[deprecated = "renamed to `CachingAllocator`"]
    pub type Allocator = crate::allocator::torch::CachingAllocator;
}
