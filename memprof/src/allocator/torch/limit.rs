//! Reads the limit that `torch.cuda.set_per_process_memory_fraction()` sets on a device's pool.
//!
//! The fraction is passed in a register that eBPF cannot read, and no invariant marks the fields
//! that keep the limit. The setter's code shows where they are.

use crate::allocator::MemoryReader;
use crate::binary::arch::{self, OptionalField};

/// `setMemoryFraction` (c10/cuda/CUDACachingAllocator.cpp). The backend's may inline the device's.
#[rustfmt::skip]
pub const SETTER_SYMBOLS: [&str; 6] = [
    "_ZN3c104cuda20CUDACachingAllocator6Native22DeviceCachingAllocator17setMemoryFractionEd",
    "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator17setMemoryFractionEda",
    "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator17setMemoryFractionEdi",
    "_ZN3c103hip19HIPCachingAllocator6Native22DeviceCachingAllocator17setMemoryFractionEd",
    "_ZN3c103hip19HIPCachingAllocator6Native22NativeCachingAllocator17setMemoryFractionEda",
    "_ZN3c103hip19HIPCachingAllocator6Native22NativeCachingAllocator17setMemoryFractionEdi",
];

/// How much of a setter is searched.
const SETTER_WORDS: usize = 64;

/// Where a `DeviceCachingAllocator` has `allowed_memory_maximum`, and the flag that says it is set.
#[derive(Clone, Copy, Debug)]
pub struct LimitLayout(OptionalField);

impl LimitLayout {
    /// `setters` are where some of [`SETTER_SYMBOLS`] lie in the process.
    pub fn find(memory: &impl MemoryReader, setters: &[u64]) -> Option<Self> {
        setters.iter().find_map(|&setter| {
            let code = memory.words(setter, SETTER_WORDS);
            arch::truncated_double_field(bytemuck::cast_slice(&code)).map(Self)
        })
    }

    /// `None` if the device's `allocator` has no limit.
    pub fn read(self, memory: &impl MemoryReader, allocator: u64) -> Option<u64> {
        // The setter writes the flag last, so it is read first.
        let spans = [self.0.flag, self.0.value].map(|offset| (allocator.wrapping_add(offset), 1));
        let words = memory.gather(&spans);
        (words[0] as u8 == 1).then_some(words[1])
    }
}
