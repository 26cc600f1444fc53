//! The BFC (best fit with coalescing) allocator of TensorFlow and JAX: `tsl::BFCAllocator` in
//! xla/tsl/framework/bfc_allocator.h.

mod hooks;
mod object;
mod reader;

pub use self::object::{BfcAllocator, GRANULE, named_device, search};
pub use self::reader::{VTABLE_HEADER, VTABLE_SYMBOLS};
use super::interface::{self, AllocatorHook, HookDecoder, PoolReader, shared_library_stem};
#[doc(hidden)]
pub use crate::compat::allocator::bfc::*;
use crate::model::{Library, Vendor};

const LIBRARIES: &[&str] = &["libtensorflow_framework", "xla_cuda_plugin", "xla_rocm_plugin"];

pub(super) struct Bfc;

impl interface::Allocator for Bfc {
    fn library(&self) -> Library {
        Library::Xla
    }

    fn hooked_libraries(&self) -> &'static [&'static str] {
        LIBRARIES
    }

    fn hooks(&self) -> Vec<&'static AllocatorHook> {
        hooks::HOOKS.iter().map(|(_, hook)| hook).collect()
    }

    fn name_getter(&self) -> Option<&'static str> {
        Some("_ZN3tsl12BFCAllocator4Name*Ev")
    }

    fn new_decoder(&self) -> Box<dyn HookDecoder> {
        Box::<hooks::BfcDecoder>::default()
    }

    fn pool_library_vendor(&self, path: &str) -> Option<Vendor> {
        LIBRARIES
            .contains(&shared_library_stem(path)?)
            .then(|| if path.contains("/xla_rocm") { Vendor::Amd } else { Vendor::Nvidia })
    }

    fn new_reader(&self, pid: u32) -> Box<dyn PoolReader> {
        Box::new(reader::BfcReader::new(pid))
    }
}

#[cfg(test)]
mod tests;
