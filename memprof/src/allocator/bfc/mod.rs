//! The BFC allocator of TensorFlow and JAX. No symbol leads to one, so the heap is searched for
//! objects of its class.

use std::ops::Range;
use std::time::Instant;

use super::{MemoryReader, Totals, WORD, is_pointer};
use crate::model::{Counts, Device, PeakStat};

pub const VTABLE_SYMBOLS: [&str; 2] =
    ["_ZTVN3tsl12BFCAllocatorE", "_ZTVN10tensorflow15GPUBFCAllocatorE"];
/// How far into its class's table an object points.
pub const VTABLE_HEADER: u64 = 2 * WORD;

const OBJECT_WORDS: usize = 256;
const STATS_WORDS: usize = 16;
const SEARCH_WORDS: u64 = 1 << 15;
const MOST_ALLOCATORS: usize = 256;
/// Chunks are multiples of this.
pub const GRANULE: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocator {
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
    found: &mut Vec<Allocator>,
) {
    while let Some(range) = ranges.last_mut().filter(|_| Instant::now() < deadline) {
        let start = range.end.saturating_sub(SEARCH_WORDS * WORD).max(range.start);
        let words = memory.words(start, ((range.end - start) / WORD) as usize);
        range.end = start;
        ranges.pop_if(|range| range.is_empty());
        for &vtable in vtables.iter().filter(|vtable| words.contains(vtable)) {
            let places = (start..).step_by(WORD as usize).zip(&words);
            for (address, _) in places.filter(|&(_, &word)| word == vtable).take(MOST_ALLOCATORS) {
                let is_new = !found.iter().any(|known| known.address == address);
                if is_new && found.len() < MOST_ALLOCATORS {
                    found.extend(Allocator::at(memory, address));
                }
            }
        }
    }
}

impl Allocator {
    fn at(memory: &impl MemoryReader, address: u64) -> Option<Self> {
        let words = memory.words(address, OBJECT_WORDS);
        // The first, since what follows the object may be another one.
        let stats =
            (1..OBJECT_WORDS - STATS_WORDS).find(|&index| parse(&words, index).is_some())?;
        let device = (1..stats).find_map(|index| device_in_string(memory, &words[index..]))?;
        Some(Self { address, vtable: words[0], device, stats })
    }

    pub fn is_alive(&self, memory: &impl MemoryReader) -> bool {
        memory.word_at(self.address) == self.vtable
    }

    /// `None` if every reading was torn.
    pub fn totals(&self, memory: &impl MemoryReader) -> Option<Totals> {
        let read = || parse(&memory.words(self.address, self.stats + STATS_WORDS), self.stats);
        let (allocations, allocated, reserved) = (0..100).find_map(|_| read())?;
        let counts = Counts { allocations, ..Counts::default() };
        Some(Totals { device: self.device, allocated, reserved, counts })
    }
}

/// The count, the bytes in use and the pool's, if `object` has its stats at `index`.
fn parse(object: &[u64], index: usize) -> Option<(u64, PeakStat, Option<PeakStat>)> {
    let stats: &[u64; STATS_WORDS] = object.get(index..)?.first_chunk()?;
    let [count, current, peak, largest, limit, has_limit, ..] = *stats;
    let is_set = |flag: u64| flag as u8 == 1;
    // The object keeps its limit in a field of its own as well.
    let fits = is_set(has_limit)
        && limit >= 1 << 20
        && object[..index].contains(&limit)
        && [current, peak, largest].iter().all(|bytes| bytes.is_multiple_of(GRANULE))
        && current.max(largest) <= peak
        && peak <= limit
        && count < 1 << 44
        && stats[6..8] == [0, 0];
    // Two optional numbers, which some versions lack and some keep a word later.
    let pool = stats[11..].array_windows().find_map(|&[pool, has_pool, peak_pool, has_peak]| {
        (is_set(has_pool) && is_set(has_peak) && [current, pool, peak_pool].is_sorted())
            .then_some(PeakStat { current: pool, peak: peak_pool })
    });
    fits.then_some((count, PeakStat { current, peak }, pool))
}

/// The device that a `std::string` at the start of `words` names, in libstdc++'s layout or in
/// either of libc++'s.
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

/// Names are like `GPU_1_bfc`, `gpu_host_bfc` and `bfc_cpu_allocator_for_gpu`.
pub fn named_device(name: &str) -> Option<Device> {
    let name = name.to_ascii_lowercase();
    if ["host", "cpu", "pinned"].iter().any(|word| name.contains(word)) {
        return Some(Device::Cpu);
    }
    name.strip_prefix("gpu_")?.split('_').find_map(|part| part.parse().ok()).map(Device::Gpu)
}
