//! PyTorch's caching allocator, for CUDA and for ROCm.

mod backend;
mod block;
mod chase;
mod containers;
mod hooks;
mod limit;
mod pools;
mod reader;
mod stats;
mod table;

pub use self::backend::{BACKEND_SYMBOLS, CachingAllocator};
use super::interface::{self, AllocatorHook, HookDecoder, PoolReader};
#[doc(hidden)]
pub use crate::compat::allocator::torch::*;
use crate::model::{Library, Vendor};

pub(super) struct PyTorch;

impl interface::Allocator for PyTorch {
    fn library(&self) -> Library {
        Library::Torch
    }

    fn hooked_libraries(&self) -> &'static [&'static str] {
        &["libc10", "libc10_cuda", "libc10_hip"]
    }

    fn hooks(&self) -> Vec<&'static AllocatorHook> {
        hooks::HOOKS.iter().map(|(_, hook)| hook).collect()
    }

    fn new_decoder(&self) -> Box<dyn HookDecoder> {
        Box::<hooks::TorchDecoder>::default()
    }

    fn pool_library_vendor(&self, path: &str) -> Option<Vendor> {
        is_in_library(path)
            .then(|| if path.contains("/libc10_hip") { Vendor::Amd } else { Vendor::Nvidia })
    }

    fn new_reader(&self, _pid: u32) -> Box<dyn PoolReader> {
        Box::new(reader::TorchReader::new())
    }
}

/// Whether the file at `path` is the one that defines [`BACKEND_SYMBOLS`].
pub fn is_in_library(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default();
    matches!(name.split(['.', '-']).next(), Some("libc10_cuda" | "libc10_hip"))
}

#[cfg(test)]
mod tests;
