//! The methods of `BFCAllocator` that are probed (xla/tsl/framework/bfc_allocator.h).

use memprof_common::{Flags, Hit, Name};
use rustc_hash::FxHashMap;

use super::object::{GRANULE, named_device};
use crate::allocator::{AllocatorHook, HookDecoder};
use crate::model::{Device, EventKind};

/// `traceme_name` is a string view, which takes two registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BfcMethod {
    /// `AddTraceMe(this, traceme_name, chunk_ptr, req_bytes, alloc_bytes)`
    Trace,
    /// `AllocateRaw(this, alignment, num_bytes, allocation_attr)`. This and the next two stand in
    /// where `Trace` is inlined.
    Request,
    /// `AddTraceMe(this, traceme_name, ptr)`
    Grant,
    /// `DeallocateRaw(this, ptr)`
    Free,
    /// `DumpMemoryLog(this, num_bytes, ...)`
    Oom,
}

/// The `*` is the string view, which libstdc++ and libc++ mangle differently.
const TRACE_SYMBOL: &str = "_ZN3tsl12BFCAllocator10AddTraceMeE*PKvll";

/// The lengths of the two values of `traceme_name` (bfc_allocator.cc). A probe sees only the
/// registers, not the text.
const ALLOCATION_LABEL_BYTES: u64 = "MemoryAllocation".len() as u64;
const DEALLOCATION_LABEL_BYTES: u64 = "MemoryDeallocation".len() as u64;

#[rustfmt::skip]
pub static HOOKS: [(BfcMethod, AllocatorHook); 5] = [
    (BfcMethod::Trace, AllocatorHook::per_block(TRACE_SYMBOL, Flags::PYTHON_STACK)),
    (BfcMethod::Request, fallback("_ZN3tsl12BFCAllocator11AllocateRawEmmRKNS_20AllocationAttributesE", Flags::NONE)),
    (BfcMethod::Grant, fallback("_ZN3tsl12BFCAllocator10AddTraceMeE*PKv", Flags::PYTHON_STACK)),
    (BfcMethod::Free, fallback("_ZN3tsl12BFCAllocator13DeallocateRawEPv", Flags::NONE)),
    (BfcMethod::Oom, AllocatorHook::oom("_ZN3tsl12BFCAllocator13DumpMemoryLogEm*")),
];

const fn fallback(symbol: &'static str, flags: Flags) -> AllocatorHook {
    AllocatorHook { fallback_for: Some(TRACE_SYMBOL), ..AllocatorHook::per_block(symbol, flags) }
}

#[derive(Debug, Default)]
pub struct BfcDecoder {
    has_gpu_api: bool,
    /// Each allocator's device, by the allocator's address.
    devices: FxHashMap<u64, Device>,
    /// The size that each thread has requested and not yet been granted.
    requests: FxHashMap<u32, u64>,
}

impl BfcDecoder {
    fn device(&self, allocator: u64) -> Device {
        let unnamed = if self.has_gpu_api { Device::UnknownGpu } else { Device::Cpu };
        self.devices.get(&allocator).copied().unwrap_or(unnamed)
    }

    fn alloc(&self, allocator: u64, address: u64, size: u64) -> Option<EventKind> {
        let device = self.device(allocator);
        (address != 0).then_some(EventKind::Alloc { device, address, size, totals: None })
    }

    fn free(&self, allocator: u64, address: u64, size: u64) -> Option<EventKind> {
        let device = self.device(allocator);
        (address != 0).then_some(EventKind::Free { device, address, size, totals: None })
    }
}

impl HookDecoder for BfcDecoder {
    fn decode(&mut self, hook: usize, hit: &Hit) -> Option<EventKind> {
        let thread = hit.header.thread;
        match (HOOKS.get(hook)?.0, hit.arguments) {
            // libstdc++ puts a string view's length before its pointer, and libc++ after.
            (BfcMethod::Trace, [this, first, second, address, _, size]) => {
                match first.min(second) {
                    ALLOCATION_LABEL_BYTES => self.alloc(this, address, size),
                    DEALLOCATION_LABEL_BYTES => self.free(this, address, size),
                    _ => None,
                }
            }
            (BfcMethod::Request, [_, _, size, ..]) => {
                self.requests.insert(thread, size);
                None
            }
            (BfcMethod::Grant, [this, _, _, address, ..]) => {
                let size = self.requests.remove(&thread)?.checked_next_multiple_of(GRANULE)?;
                self.alloc(this, address, size)
            }
            (BfcMethod::Free, [this, address, ..]) => self.free(this, address, 0),
            (BfcMethod::Oom, [this, size, ..]) => {
                Some(EventKind::OutOfMemory { device: self.device(this), size, totals: None })
            }
        }
    }

    fn on_thread_exit(&mut self, thread: u32) {
        self.requests.remove(&thread);
    }

    fn on_name(&mut self, name: &Name) {
        let inline: [u8; 24] = bytemuck::cast(name.inline);
        // libc++ keeps short text after a byte for its length.
        let candidates = [&name.behind_first_word[..], &name.behind_third_word, &inline[1..]];
        if let Some(device) = candidates.into_iter().find_map(|text| {
            named_device(std::str::from_utf8(text.split(|&byte| byte == 0).next()?).ok()?)
        }) {
            self.devices.insert(name.object, device);
        }
    }

    fn on_gpu_api_loaded(&mut self) {
        self.has_gpu_api = true;
    }
}
