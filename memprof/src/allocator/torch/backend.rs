//! Finds each device's allocator from the backend's global symbol, and reads its totals and blocks.

use std::time::{Duration, Instant};

use super::limit::LimitLayout;
use super::pools::Pools;
use super::stats::{self, Stats};
use super::table;
use crate::allocator::{MemoryReader, Totals, WORD, is_pointer};
use crate::model::{BlockTable, Device, PoolReadError};

/// `CUDACachingAllocator::allocator` (c10/cuda/CUDACachingAllocator.h) and its HIP twin. Each
/// points to the backend in use.
pub const BACKEND_SYMBOLS: [&str; 2] = [
    "_ZN3c104cuda20CUDACachingAllocator9allocatorE",
    "_ZN3c103hip19HIPCachingAllocator9allocatorE",
];

/// How much of the backend to search for `NativeCachingAllocator::device_allocator`, a vector with
/// a pointer for each device (c10/cuda/CUDACachingAllocator.cpp).
const BACKEND_WORDS: usize = 8192;
const MAX_DEVICES: u64 = 128;
/// A thread can be preempted between two of its updates to the stats.
const STATS_TIMEOUT: Duration = Duration::from_millis(10);

/// The native backend of the caching allocator, as found in one process.
#[derive(Debug)]
pub struct CachingAllocator {
    /// The address of each device's own allocator, by ordinal.
    devices: Vec<(u8, u64)>,
}

impl CachingAllocator {
    /// `symbol` is where one of [`BACKEND_SYMBOLS`] lies in the process.
    pub fn find(memory: &impl MemoryReader, symbol: u64) -> Result<Self, PoolReadError> {
        let backend = memory.word_at(symbol);
        match class_name(memory, backend) {
            name if name.contains("MallocAsync") => return Err(PoolReadError::AsyncBackend),
            name if name.contains("Pluggable") => return Err(PoolReadError::OtherBackend),
            _ => {}
        }
        let vectors = memory.words(backend, BACKEND_WORDS);
        // A `std::vector` is `_M_start`, `_M_finish` and `_M_end_of_storage` (bits/stl_vector.h).
        let devices = vectors.array_windows().find_map(|&[begin, end, capacity]| {
            let count = end.checked_sub(begin)? / WORD;
            let is_vector = [begin, end, capacity].into_iter().all(is_pointer)
                && (1..=MAX_DEVICES).contains(&count)
                && (end..=begin + 2 * MAX_DEVICES * WORD).contains(&capacity);
            let items = is_vector.then(|| memory.words(begin, count as usize))?;
            let devices: Vec<_> = (0..).zip(items).filter(|&(_, address)| address != 0).collect();
            let is_allocator = |&(_, address): &(u8, u64)| {
                is_pointer(address)
                    && Pools::are_in(memory, address)
                    && read_stats(memory, address).is_some()
            };
            (!devices.is_empty() && devices.iter().all(is_allocator)).then_some(devices)
        });
        devices.map(|devices| Self { devices }).ok_or(PoolReadError::NotFound)
    }

    /// The totals of each device that the allocator has been set up for.
    pub fn totals(&self, memory: &impl MemoryReader) -> Result<Vec<Totals>, PoolReadError> {
        let mut all = Vec::new();
        for &(ordinal, address) in &self.devices {
            let stats = read_stats(memory, address).ok_or(PoolReadError::Inconsistent)?;
            all.push(totals(ordinal, stats));
        }
        Ok(all)
    }

    /// The limit of each device that has one.
    pub(super) fn limits(
        &self,
        memory: &impl MemoryReader,
        layout: LimitLayout,
    ) -> Vec<(Device, u64)> {
        let read =
            |&(ordinal, address)| Some((Device::Gpu(ordinal), layout.read(memory, address)?));
        self.devices.iter().filter_map(read).collect()
    }

    /// A device's blocks, and the totals that they add up to. It tries until `deadline`.
    pub fn table(
        &self,
        memory: &impl MemoryReader,
        device: Device,
        deadline: Instant,
    ) -> Option<(Totals, BlockTable)> {
        let &(ordinal, address) =
            self.devices.iter().find(|&&(ordinal, _)| Device::Gpu(ordinal) == device)?;
        let (stats, table) = table::read(memory, address, ordinal, deadline)?;
        Some((totals(ordinal, stats), table))
    }
}

fn totals(ordinal: u8, Stats { allocated, reserved, counts, .. }: Stats) -> Totals {
    Totals { device: Device::Gpu(ordinal), allocated, reserved: Some(reserved), counts }
}

fn read_stats(memory: &impl MemoryReader, allocator: u64) -> Option<Stats> {
    let start = Instant::now();
    loop {
        // Unmapped memory reads as zeros, which are valid stats. In a live allocator, the block
        // sets that follow the stats are never all zeros.
        let words = memory.words(allocator, 2 * stats::WORDS);
        if words.iter().all(|&word| word == 0) {
            return None;
        }
        let stats = stats::parse(&words, || table::has_blocks(memory, allocator));
        if stats.is_some() || start.elapsed() > STATS_TIMEOUT {
            return stats;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
}

/// The mangled name of a C++ object's class. In the Itanium C++ ABI, the word before a vtable's
/// first method points to the `std::type_info`, whose second word is `__name` (<typeinfo>).
fn class_name(memory: &impl MemoryReader, object: u64) -> String {
    let type_info = memory.word_at(memory.word_at(object).wrapping_sub(WORD));
    memory.name_at(memory.word_at(type_info.wrapping_add(WORD)))
}
