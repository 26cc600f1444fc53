//! A model of PyTorch's CUDA caching allocator on one device. `docs/whatif.md` states its rules.

mod blocks;
mod caching;
mod free_set;

pub use self::blocks::Slot;
pub use self::caching::{CachingAllocator, Placement, SegmentOrder, Shortfall};
pub(crate) use crate::model::AllocatorSettings as Settings;
