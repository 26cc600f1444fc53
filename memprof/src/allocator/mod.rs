//! The frameworks' allocators: one `Allocator` trait, and a directory for each implementation.
//! To add one, write its directory, give it a [`Library`](crate::model::Library) variant for which
//! `is_framework` holds, and list it in `registry.rs`.
//!
//! The pool readers know no framework version. They find a structure by the invariants that it must
//! obey, and accept a reading only if it obeys them, so the answer is right or there is none. The
//! job's memory may hold anything, so every walk is bounded.

pub mod bfc;
mod interface;
mod memory;
mod registry;
pub mod torch;

pub use self::interface::Totals;
pub(crate) use self::interface::{AllocatorHook, HookDecoder, PoolReader, shared_library_stem};
pub use self::memory::MemoryReader;
use self::memory::WORD;
pub(crate) use self::memory::is_pointer;
pub(crate) use self::registry::ALLOCATORS;
#[doc(hidden)]
pub use crate::compat::allocator::*;
