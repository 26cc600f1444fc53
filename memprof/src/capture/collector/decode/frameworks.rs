//! The hooks in PyTorch's allocators, and in the BFC allocator of TensorFlow and JAX.

use memprof_common::{Hit, Name};
use rustc_hash::FxHashMap;

use crate::allocator::bfc;
use crate::capture::collector::probes::Hook;
use crate::model::{Device, EventKind, PoolTotals};

#[derive(Debug, Default)]
pub(super) struct Frameworks {
    pub has_gpu_api: bool,
    /// By the allocator's address.
    bfc_devices: FxHashMap<u64, Device>,
    /// For each thread, the size that it has asked BFC for.
    bfc_requests: FxHashMap<u32, u64>,
    /// The host tensor that each thread made last. While PyTorch's profiler runs, it is reported
    /// a second time.
    last_host_blocks: FxHashMap<u32, u64>,
}

impl Frameworks {
    pub fn decode(&mut self, hook: Hook, hit: &Hit) -> Option<EventKind> {
        let thread = hit.header.thread;
        let alloc = |device, address, size| {
            (address != 0).then_some(EventKind::Alloc { device, address, size, totals: None })
        };
        let free = |device, address, size| {
            (address != 0).then_some(EventKind::Free { device, address, size, totals: None })
        };
        match (hook, hit.arguments) {
            (Hook::TorchReport, [address, signed_size, allocated, reserved, device, _]) => {
                let (device, size) = (torch_device(device)?, (signed_size as i64).unsigned_abs());
                // On the host these are mapped files and shared memory, and the totals mean nothing.
                let totals = (device != Device::Cpu).then_some(PoolTotals { allocated, reserved });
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
            (Hook::TorchOutOfMemory, [size, allocated, reserved, device, ..]) => {
                let device = torch_device(device).filter(|&device| device != Device::Cpu)?;
                Some(EventKind::OutOfMemory {
                    device,
                    size,
                    totals: Some(PoolTotals { allocated, reserved }),
                })
            }
            (Hook::TorchHostAlloc, [_, address, size, ..]) => {
                self.last_host_blocks.insert(thread, address);
                alloc(Device::Cpu, address, size)
            }
            (Hook::TorchHostFree, [_, address, ..]) => {
                self.last_host_blocks.remove(&thread);
                free(Device::Cpu, address, 0)
            }
            (Hook::TorchHostOutOfMemory, [_, size, ..]) => {
                Some(EventKind::OutOfMemory { device: Device::Cpu, size, totals: None })
            }
            // libstdc++ puts the length of a string view before its pointer, and libc++ after.
            (Hook::BfcTrace, [this, first, second, address, _, size]) => {
                match first.min(second) as usize {
                    length if length == "MemoryAllocation".len() => {
                        alloc(self.bfc_device(this), address, size)
                    }
                    length if length == "MemoryDeallocation".len() => {
                        free(self.bfc_device(this), address, size)
                    }
                    _ => None,
                }
            }
            (Hook::BfcRequest, [_, _, size, ..]) => {
                self.bfc_requests.insert(thread, size);
                None
            }
            (Hook::BfcGrant, [this, _, _, address, ..]) => {
                let size =
                    self.bfc_requests.remove(&thread)?.checked_next_multiple_of(bfc::GRANULE)?;
                alloc(self.bfc_device(this), address, size)
            }
            (Hook::BfcFree, [this, address, ..]) => free(self.bfc_device(this), address, 0),
            (Hook::BfcOutOfMemory, [this, size, ..]) => {
                Some(EventKind::OutOfMemory { device: self.bfc_device(this), size, totals: None })
            }
            _ => None,
        }
    }

    pub fn name_allocator(&mut self, name: &Name) {
        let inline: [u8; 24] = bytemuck::cast(name.inline);
        let candidates = [&name.behind_first_word[..], &name.behind_third_word, &inline[1..]];
        if let Some(device) = candidates.into_iter().find_map(|text| {
            bfc::named_device(std::str::from_utf8(text.split(|&byte| byte == 0).next()?).ok()?)
        }) {
            self.bfc_devices.insert(name.object, device);
        }
    }

    pub fn forget_thread(&mut self, thread: u32) {
        self.bfc_requests.remove(&thread);
        self.last_host_blocks.remove(&thread);
    }

    fn bfc_device(&self, allocator: u64) -> Device {
        let unnamed = if self.has_gpu_api { Device::UnknownGpu } else { Device::Cpu };
        self.bfc_devices.get(&allocator).copied().unwrap_or(unnamed)
    }
}

/// A `c10::Device` is a type and an index; the rest of the register is noise.
fn torch_device(word: u64) -> Option<Device> {
    const CPU: u8 = 0;
    const CUDA: u8 = 1;
    const HIP: u8 = 6;
    match word.to_le_bytes() {
        [CPU, ..] => Some(Device::Cpu),
        [CUDA | HIP, index @ 0..=127, ..] => Some(Device::Gpu(index)),
        [CUDA | HIP, ..] => Some(Device::UnknownGpu),
        _ => None,
    }
}
