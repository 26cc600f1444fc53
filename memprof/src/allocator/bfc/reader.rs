//! Searches a process's heap for BFC allocators, a slice of time at each poll.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::object::{BfcAllocator, search};
use crate::allocator::{PoolReader, Totals, WORD};
use crate::host::{self, ProcessMemory};
use crate::model::PoolReadError;

/// The vtables of `tsl::BFCAllocator` and of its subclass `tensorflow::GPUBFCAllocator`.
pub const VTABLE_SYMBOLS: [&str; 2] =
    ["_ZTVN3tsl12BFCAllocatorE", "_ZTVN10tensorflow15GPUBFCAllocatorE"];
/// How far into its vtable an object points: past the offset-to-top and the `std::type_info`
/// pointer of the Itanium C++ ABI.
pub const VTABLE_HEADER: u64 = 2 * WORD;
/// A larger mapping is mostly data, so only this much of its end is searched.
const MAX_SEARCH_BYTES: u64 = 1 << 30;
/// After a search, the next waits this many times as long as it took, which bounds the overhead.
const BACKOFF_UNTIL_FOUND: u32 = 10;
const BACKOFF_ONCE_FOUND: u32 = 300;

pub struct BfcReader {
    pid: u32,
    vtables: Vec<u64>,
    found: Vec<BfcAllocator>,
    /// What is left of this search: whole mappings, and the resident parts of the current one.
    mappings: Vec<Range<u64>>,
    parts: Vec<Range<u64>>,
    search_time: Duration,
    next_search: Instant,
}

impl BfcReader {
    pub fn new(pid: u32) -> Self {
        let (vtables, found, mappings, parts, search_time) = Default::default();
        Self { pid, vtables, found, mappings, parts, search_time, next_search: Instant::now() }
    }
}

impl PoolReader for BfcReader {
    fn add_library(&mut self, resolve: &mut dyn FnMut(&[&str]) -> Vec<u64>) {
        let vtables = resolve(&VTABLE_SYMBOLS).into_iter();
        self.vtables.extend(vtables.map(|vtable| vtable.wrapping_add(VTABLE_HEADER)));
    }

    fn has_symbols(&self) -> bool {
        !self.vtables.is_empty()
    }

    fn find_pools(&mut self, memory: &ProcessMemory, deadline: Instant) {
        let start = Instant::now();
        self.found.retain(|allocator| allocator.is_alive(memory));
        if !self.is_searching() {
            if start < self.next_search || self.vtables.is_empty() {
                return;
            }
            self.mappings = host::heaps(self.pid);
        }
        while Instant::now() < deadline {
            if self.parts.is_empty() {
                let Some(Range { start, end }) = self.mappings.pop() else { break };
                self.parts = memory.resident(start.max(end.saturating_sub(MAX_SEARCH_BYTES))..end);
            }
            search(memory, &self.vtables, &mut self.parts, deadline, &mut self.found);
        }
        self.search_time += start.elapsed();
        if !self.is_searching() {
            let backoff =
                if self.found.is_empty() { BACKOFF_UNTIL_FOUND } else { BACKOFF_ONCE_FOUND };
            self.next_search = Instant::now() + std::mem::take(&mut self.search_time) * backoff;
        }
    }

    fn is_searching(&self) -> bool {
        !self.mappings.is_empty() || !self.parts.is_empty()
    }

    /// TensorFlow and each JAX plugin have their own copy of the class.
    fn needs_libraries(&self) -> bool {
        true
    }

    fn error(&self) -> Option<PoolReadError> {
        self.found.is_empty().then_some(PoolReadError::NotFound)
    }

    fn totals(&self, memory: &ProcessMemory) -> Option<Vec<Totals>> {
        self.found.iter().map(|allocator| allocator.totals(memory)).collect()
    }
}
