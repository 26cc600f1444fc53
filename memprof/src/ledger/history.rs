//! How allocations behave over a run: one site's growth and garbage, and all sizes and lifetimes.

use super::trend::Trend;

#[derive(Debug, Default)]
pub struct SiteHistory {
    /// Its live bytes at each of its allocations.
    pub trend: Trend,
    /// It allocates in a forward or backward pass or the optimizer, where one round can make
    /// hundreds of blocks.
    pub is_in_pass: bool,
    /// The last of its allocations was made during setup.
    pub is_setup: bool,
    pub garbage: GcStats,
}

/// What Python's garbage collector freed of a site.
#[derive(Clone, Copy, Debug, Default)]
pub struct GcStats {
    pub collections: u64,
    pub bytes: u64,
    /// The largest that the site went on allocating after.
    pub largest: GcRun,
    current: GcRun,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct GcRun {
    pub bytes: u64,
    pub blocks: u64,
    /// How many passes the oldest of them had outlived.
    pub passes: u32,
}

impl GcStats {
    pub(super) fn collect(&mut self, size: u64, passes: u32) {
        self.collections += u64::from(self.current.blocks == 0);
        self.bytes = self.bytes.saturating_add(size);
        let GcRun { bytes, blocks, passes: oldest } = self.current;
        self.current = GcRun {
            bytes: bytes.saturating_add(size),
            blocks: blocks + 1,
            passes: oldest.max(passes),
        };
    }

    pub(super) fn end_burst(&mut self) {
        let burst = std::mem::take(&mut self.current);
        if burst.bytes > self.largest.bytes {
            self.largest = burst;
        }
    }
}

/// Counts by power of two.
#[derive(Clone, Debug)]
pub struct Log2Histogram([u64; 65]);

impl Default for Log2Histogram {
    fn default() -> Self {
        Self([0; 65])
    }
}

impl Log2Histogram {
    pub(super) fn record(&mut self, value: u64) {
        self.0[(u64::BITS - value.saturating_sub(1).leading_zeros()) as usize] += 1;
    }

    /// The upper bound and the count of each class that has any.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        let bounds = (0..).map(|power| 1_u64.checked_shl(power).unwrap_or(u64::MAX));
        bounds.zip(self.0).filter(|&(_, count)| count > 0)
    }
}
