use super::time_series::TimeSeries;
use crate::model::Nanos;

/// Live bytes over time, with the number of allocations and frees.
#[derive(Clone, Debug, Default)]
pub struct AllocationCounter {
    pub bytes: TimeSeries,
    pub allocations: u64,
    pub frees: u64,
}

impl AllocationCounter {
    pub fn allocate(&mut self, time: Nanos, size: u64) {
        self.allocations += 1;
        self.bytes.add(time, size);
    }

    pub fn free(&mut self, time: Nanos, size: u64) {
        self.frees += 1;
        self.bytes.subtract(time, size);
    }

    pub fn is_used(&self) -> bool {
        self.allocations > 0 || self.frees > 0
    }
}
