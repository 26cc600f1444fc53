//! Recognizes a `BFCAllocator` in memory and reads its `stats_`. No symbol leads to one, so the
//! heap is searched for pointers to its vtable.

use std::ops::Range;
use std::time::Instant;

use crate::allocator::{MemoryReader, Totals, WORD, is_pointer};
use crate::model::{Counts, Device, PeakStat};

/// `BFCAllocator::kMinAllocationSize` (bfc_allocator.h). Every chunk's size is a multiple of it.
pub const GRANULE: u64 = 256;
/// How much of an object to read. Its fields `memory_limit_` and `name_` come before `stats_`
/// (xla/tsl/framework/bfc_allocator.h), at offsets that vary with the version.
const OBJECT_WORDS: usize = 256;
/// The largest size of `tsl::AllocatorStats` (xla/tsl/framework/allocator.h). Each `std::optional`
/// in it is two words: the value, then a flag in the low byte.
const STATS_WORDS: usize = 16;
/// `AllocatorStats::bytes_reserved` and `peak_bytes_reserved`, which BFC leaves at zero.
const RESERVED_FIELDS: Range<usize> = 6..8;
/// `AllocatorStats::pool_bytes`, which `peak_pool_bytes` follows. Versions that have
/// `peak_allocated_bytes` keep the two a word later, and old ones lack them.
const POOL_BYTES_FIELD: usize = 11;
const SEARCH_CHUNK_WORDS: u64 = 1 << 15;
const MAX_ALLOCATORS: usize = 256;

/// One `BFCAllocator` object in a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BfcAllocator {
    address: u64,
    vtable: u64,
    device: Device,
    /// The index of the first word of its `AllocatorStats`.
    stats: usize,
}

/// Searches the end of `ranges` and shortens them, until none is left or `deadline` has come.
pub fn search(
    memory: &impl MemoryReader,
    vtables: &[u64],
    ranges: &mut Vec<Range<u64>>,
    deadline: Instant,
    found: &mut Vec<BfcAllocator>,
) {
    while let Some(range) = ranges.last_mut().filter(|_| Instant::now() < deadline) {
        let start = range.end.saturating_sub(SEARCH_CHUNK_WORDS * WORD).max(range.start);
        let words = memory.words(start, ((range.end - start) / WORD) as usize);
        range.end = start;
        ranges.pop_if(|range| range.is_empty());
        for &vtable in vtables.iter().filter(|vtable| words.contains(vtable)) {
            let addressed = (start..).step_by(WORD as usize).zip(&words);
            for (address, _) in addressed.filter(|&(_, &word)| word == vtable).take(MAX_ALLOCATORS)
            {
                let is_new = !found.iter().any(|known| known.address == address);
                if is_new && found.len() < MAX_ALLOCATORS {
                    found.extend(BfcAllocator::at(memory, address));
                }
            }
        }
    }
}

impl BfcAllocator {
    fn at(memory: &impl MemoryReader, address: u64) -> Option<Self> {
        let words = memory.words(address, OBJECT_WORDS);
        // The first match wins, because another allocator may follow this one in memory.
        let stats =
            (1..OBJECT_WORDS - STATS_WORDS).find(|&index| parse_stats(&words, index).is_some())?;
        let device = (1..stats).find_map(|index| device_in_string(memory, &words[index..]))?;
        Some(Self { address, vtable: words[0], device, stats })
    }

    pub fn is_alive(&self, memory: &impl MemoryReader) -> bool {
        memory.word_at(self.address) == self.vtable
    }

    /// `None` if every reading was torn.
    pub fn totals(&self, memory: &impl MemoryReader) -> Option<Totals> {
        let read =
            || parse_stats(&memory.words(self.address, self.stats + STATS_WORDS), self.stats);
        let (allocations, allocated, reserved) = (0..100).find_map(|_| read())?;
        let counts = Counts { allocations, ..Counts::default() };
        Some(Totals { device: self.device, allocated, reserved, counts })
    }
}

/// The number of allocations, the bytes in use and the pool's size, if `object` has its
/// `AllocatorStats` at `index`.
fn parse_stats(object: &[u64], index: usize) -> Option<(u64, PeakStat, Option<PeakStat>)> {
    let stats: &[u64; STATS_WORDS] = object.get(index..)?.first_chunk()?;
    // `num_allocs`, `bytes_in_use`, `peak_bytes_in_use`, `largest_alloc_size` and `bytes_limit`.
    let [count, current, peak, largest, limit, has_limit, ..] = *stats;
    let is_set = |flag: u64| flag as u8 == 1;
    // The object has the same limit in `memory_limit_`.
    let fits = is_set(has_limit)
        && limit >= 1 << 20
        && object[..index].contains(&limit)
        && [current, peak, largest].iter().all(|bytes| bytes.is_multiple_of(GRANULE))
        && current.max(largest) <= peak
        && peak <= limit
        && count < 1 << 44
        && stats[RESERVED_FIELDS] == [0, 0];
    let pool = stats[POOL_BYTES_FIELD..].array_windows().find_map(
        |&[pool, has_pool, peak_pool, has_peak]| {
            (is_set(has_pool) && is_set(has_peak) && [current, pool, peak_pool].is_sorted())
                .then_some(PeakStat { current: pool, peak: peak_pool })
        },
    );
    fits.then_some((count, PeakStat { current, peak }, pool))
}

/// The device that a `std::string` at the start of `words` names. libstdc++ keeps `_M_p` and then
/// `_M_string_length` (bits/basic_string.h). libc++ keeps `__cap_`, `__size_` and `__data_`, or for
/// short text a byte of twice the length and then the text (<string>).
fn device_in_string(memory: &impl MemoryReader, words: &[u64]) -> Option<Device> {
    let &[first, length, third] = words.first_chunk()?;
    let behind = |pointer: u64| {
        let text = (is_pointer(pointer) && length < 128).then(|| memory.name_at(pointer))?;
        Some(text).filter(|text| text.len() as u64 == length)
    };
    let inline = || {
        let (&doubled, rest) = bytemuck::cast_slice::<u64, u8>(&words[..3]).split_first()?;
        String::from_utf8(rest.get(..usize::from(doubled / 2))?.to_vec()).ok()
    };
    [behind(first), behind(third), inline()]
        .into_iter()
        .flatten()
        .find_map(|name| named_device(&name))
}

/// The device that an allocator serves, from its name. Names are like `GPU_1_bfc`,
/// `gpu_host_bfc` and `bfc_cpu_allocator_for_gpu`.
pub fn named_device(name: &str) -> Option<Device> {
    let name = name.to_ascii_lowercase();
    if ["host", "cpu", "pinned"].iter().any(|word| name.contains(word)) {
        return Some(Device::Cpu);
    }
    name.strip_prefix("gpu_")?.split('_').find_map(|part| part.parse().ok()).map(Device::Gpu)
}
