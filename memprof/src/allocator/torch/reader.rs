//! Finds the caching allocator through its global symbol, and reads it from then on.

use std::time::Instant;

use super::backend::{BACKEND_SYMBOLS, CachingAllocator};
use crate::allocator::{PoolReader, Totals};
use crate::host::ProcessMemory;
use crate::model::{BlockTable, Device, PoolReadError};

pub struct TorchReader {
    symbol: Option<u64>,
    /// The allocator has no devices until PyTorch initializes CUDA, so an error is retried.
    allocator: Result<CachingAllocator, PoolReadError>,
}

impl TorchReader {
    pub fn new() -> Self {
        Self { symbol: None, allocator: Err(PoolReadError::NotFound) }
    }
}

impl PoolReader for TorchReader {
    fn add_library(&mut self, resolve: &mut dyn FnMut(&[&str]) -> Vec<u64>) {
        self.symbol = self.symbol.or_else(|| resolve(&BACKEND_SYMBOLS).pop());
    }

    fn has_symbols(&self) -> bool {
        self.symbol.is_some()
    }

    fn find_pools(&mut self, memory: &ProcessMemory, _deadline: Instant) {
        if let Some(symbol) = self.symbol.filter(|_| self.allocator.is_err()) {
            self.allocator = CachingAllocator::find(memory, symbol);
        }
    }

    fn needs_libraries(&self) -> bool {
        self.allocator.is_err()
    }

    fn error(&self) -> Option<PoolReadError> {
        self.allocator.as_ref().err().copied()
    }

    fn totals(&self, memory: &ProcessMemory) -> Option<Vec<Totals>> {
        self.allocator.as_ref().map_or(Some(Vec::new()), |found| found.totals(memory).ok())
    }

    fn is_used(&self, totals: &Totals) -> bool {
        totals.reserved.is_some_and(|reserved| reserved.peak > 0)
            || totals.counts.out_of_memory > Some(0)
    }

    fn has_block_tables(&self) -> bool {
        true
    }

    fn block_table(
        &self,
        memory: &ProcessMemory,
        device: Device,
        deadline: Instant,
    ) -> Option<(Totals, BlockTable)> {
        self.allocator.as_ref().ok()?.table(memory, device, deadline)
    }
}
