//! The functions through which PyTorch's allocators report to its profiler. They are called
//! whether or not the profiler runs.

use memprof_common::block::BlockRequest;
use memprof_common::{Flags, Hit};
use rustc_hash::FxHashMap;

use crate::allocator::{AllocatorHook, HookDecoder};
use crate::model::{Device, EventKind, PoolTotals, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TorchFunction {
    /// `reportMemoryUsageToProfiler(ptr, alloc_size, total_allocated, total_reserved, device)`
    /// (c10/core/Allocator.h). The size of a free is negative.
    ReportUsage,
    /// `reportOutOfMemoryToProfiler(alloc_size, total_allocated, total_reserved, device)`
    ReportOom,
    /// `ProfiledCPUMemoryReporter::New(this, ptr, nbytes)` (c10/core/CPUAllocator.h)
    HostAlloc,
    /// `ProfiledCPUMemoryReporter::Delete(this, ptr)`
    HostFree,
    /// `ProfiledCPUMemoryReporter::OutOfMemory(this, nbytes)`
    HostOom,
}

#[rustfmt::skip]
pub static HOOKS: [(TorchFunction, AllocatorHook); 5] = [
    (TorchFunction::ReportUsage, AllocatorHook::per_block("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", Flags::PYTHON_STACK.with(Flags::BLOCK_REQUEST))),
    (TorchFunction::ReportOom, urgent(AllocatorHook::oom("_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE"))),
    (TorchFunction::HostAlloc, AllocatorHook::per_block("_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm", Flags::PYTHON_STACK)),
    (TorchFunction::HostFree, AllocatorHook::per_block("_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv", Flags::NONE)),
    (TorchFunction::HostOom, AllocatorHook::oom("_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm")),
];

/// Has the block table read at once, as it was when the request failed.
const fn urgent(hook: AllocatorHook) -> AllocatorHook {
    AllocatorHook { flags: hook.flags.with(Flags::WAKE), ..hook }
}

#[derive(Debug, Default)]
pub struct TorchDecoder {
    /// The host block that each thread allocated last. While PyTorch's profiler runs, that block
    /// is reported a second time.
    last_host_blocks: FxHashMap<u32, u64>,
    /// A request has been sent, which tells a reader that the implied ones are known too.
    has_sent_request: bool,
}

impl HookDecoder for TorchDecoder {
    fn decode(&mut self, hook: usize, hit: &Hit) -> Option<EventKind> {
        let (thread, cpu) = (hit.header.thread, Device::Cpu);
        match (HOOKS.get(hook)?.0, hit.arguments) {
            (
                TorchFunction::ReportUsage,
                [address, signed_size, allocated, reserved, device, _],
            ) => {
                let (device, size) = (decode_device(device)?, (signed_size as i64).unsigned_abs());
                // On the host these are mapped files and shared memory, and the totals mean
                // nothing.
                let totals = (device != cpu).then_some(PoolTotals { allocated, reserved });
                if (signed_size as i64) < 0 {
                    return Some(EventKind::Free { device, address, size, totals });
                }
                let is_repeat =
                    totals.is_none() && self.last_host_blocks.remove(&thread) == Some(address);
                (!is_repeat && size != 0).then_some(EventKind::Alloc {
                    device,
                    address,
                    size,
                    totals,
                })
            }
            (TorchFunction::ReportOom, [size, allocated, reserved, device, ..]) => {
                let device = decode_device(device).filter(|&device| device != cpu)?;
                let totals = Some(PoolTotals { allocated, reserved });
                Some(EventKind::OutOfMemory { device, size, totals })
            }
            (TorchFunction::HostAlloc, [_, address, size, ..]) => {
                self.last_host_blocks.insert(thread, address);
                (address != 0).then_some(EventKind::Alloc {
                    device: cpu,
                    address,
                    size,
                    totals: None,
                })
            }
            (TorchFunction::HostFree, [_, address, ..]) => {
                self.last_host_blocks.remove(&thread);
                (address != 0).then_some(EventKind::Free {
                    device: cpu,
                    address,
                    size: 0,
                    totals: None,
                })
            }
            (TorchFunction::HostOom, [_, size, ..]) => {
                Some(EventKind::OutOfMemory { device: cpu, size, totals: None })
            }
        }
    }

    fn request(&mut self, hit: &Hit, decoded: &EventKind) -> Option<EventKind> {
        let &EventKind::Alloc { device, size, totals: Some(_), .. } = decoded else { return None };
        let request = BlockRequest::load(&hit.arguments)
            .map(|BlockRequest { size, stream }| Request { size, stream });
        let is_first = !std::mem::replace(&mut self.has_sent_request, true);
        (is_first || request != Some(Request::implied_by(size)))
            .then(|| Request::encode(request, device))
    }

    fn on_thread_exit(&mut self, thread: u32) {
        self.last_host_blocks.remove(&thread);
    }
}

/// A `c10::Device` is `type_` and `index_`, one signed byte each (c10/core/Device.h). The rest of
/// its register is undefined.
fn decode_device(register: u64) -> Option<Device> {
    // Values of `c10::DeviceType` (torch/headeronly/core/DeviceType.h).
    const CPU: u8 = 0;
    const CUDA: u8 = 1;
    const HIP: u8 = 6;
    match register.to_le_bytes() {
        [CPU, ..] => Some(Device::Cpu),
        [CUDA | HIP, index @ 0..=127, ..] => Some(Device::Gpu(index)),
        [CUDA | HIP, ..] => Some(Device::UnknownGpu),
        _ => None,
    }
}

#[cfg(test)]
mod tests;
