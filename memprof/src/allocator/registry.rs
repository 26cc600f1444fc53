//! The one list of allocators. The probe table, the decoder and the pool readers are built from it.

use super::interface::Allocator;
use super::{bfc, torch};

/// Every supported allocator. Of several in one process, the first with a pool names the process's
/// framework.
pub static ALLOCATORS: &[&dyn Allocator] = &[&torch::PyTorch, &bfc::Bfc];
