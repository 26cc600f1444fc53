//! Finds the caching allocator through its global symbol, and reads it from then on.

use std::time::Instant;

use super::backend::{BACKEND_SYMBOLS, CachingAllocator};
use super::limit::{LimitLayout, SETTER_SYMBOLS};
use crate::allocator::{PoolReader, Totals};
use crate::host::ProcessMemory;
use crate::model::{BlockTable, Device, PoolReadError};

pub struct TorchReader {
    symbol: Option<u64>,
    /// The allocator has no devices until PyTorch initializes CUDA, so an error is retried.
    allocator: Result<CachingAllocator, PoolReadError>,
    limit_setters: Vec<u64>,
    limit_layout: Option<LimitLayout>,
}

impl TorchReader {
    pub fn new() -> Self {
        Self {
            symbol: None,
            allocator: Err(PoolReadError::NotFound),
            limit_setters: Vec::new(),
            limit_layout: None,
        }
    }
}

impl PoolReader for TorchReader {
    fn add_library(&mut self, resolve: &mut dyn FnMut(&[&str]) -> Vec<u64>) {
        if self.symbol.is_none() {
            (self.symbol, self.limit_setters) =
                (resolve(&BACKEND_SYMBOLS).pop(), resolve(&SETTER_SYMBOLS));
        }
    }

    fn has_symbols(&self) -> bool {
        self.symbol.is_some()
    }

    fn find_pools(&mut self, memory: &ProcessMemory, _deadline: Instant) {
        if let Some(symbol) = self.symbol.filter(|_| self.allocator.is_err()) {
            self.allocator = CachingAllocator::find(memory, symbol);
            if self.allocator.is_ok() {
                self.limit_layout = LimitLayout::find(memory, &self.limit_setters);
            }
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

    fn limits(&self, memory: &ProcessMemory) -> Vec<(Device, u64)> {
        let found = self.allocator.as_ref().ok().zip(self.limit_layout);
        found.map_or(Vec::new(), |(allocator, layout)| allocator.limits(memory, layout))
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
