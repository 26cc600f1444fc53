//! Pools that sleep, as in vLLM and SGLang: a pluggable allocator unmaps a segment under its live
//! blocks and maps it again later, while PyTorch counts it as allocated and reserved throughout.

use super::{AllocationSite, Pool, TimeSeries};
use crate::model::Nanos;

/// The unmapped part of one device's pool.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sleep {
    pub unmapped: u64,
    /// What stayed on the device until the last time that the pool woke.
    pub last: Option<Residue>,
    pub(super) is_waking: bool,
    allocated: MappedPeak,
    reserved: MappedPeak,
}

/// The memory that a process kept through a sleep.
#[derive(Clone, Debug)]
pub(crate) struct Residue {
    pub woke: Nanos,
    pub unmapped: u64,
    pub allocated: Option<u64>,
    pub reserved: Option<u64>,
    pub libraries: Vec<(AllocationSite, u64)>,
    pub unattributed: u64,
}

/// The peak of one of the pool's totals, less what was unmapped at the time.
#[derive(Clone, Copy, Debug, Default)]
struct MappedPeak {
    mapped: u64,
    /// The total's own peak when it was last looked at.
    gross: u64,
}

impl MappedPeak {
    fn after(self, series: &TimeSeries, unmapped: u64) -> Self {
        let gross = series.peak().unwrap_or(0);
        let since = if gross > self.gross { gross } else { series.current().unwrap_or(0) };
        Self { mapped: self.mapped.max(since.saturating_sub(unmapped)), gross }
    }
}

impl Sleep {
    pub fn peak_allocated(&self, pool: &Pool) -> u64 {
        self.allocated.after(&pool.allocated.bytes, self.unmapped).mapped
    }

    pub fn peak_reserved(&self, pool: &Pool) -> u64 {
        self.reserved.after(&pool.reserved, self.unmapped).mapped
    }

    pub(super) fn update_peaks(&mut self, pool: &Pool) {
        self.allocated = self.allocated.after(&pool.allocated.bytes, self.unmapped);
        self.reserved = self.reserved.after(&pool.reserved, self.unmapped);
    }
}
