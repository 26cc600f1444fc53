//! How one site's allocations behave over a run: their growth, and what only Python's GC frees.

use super::trend::Trend;

#[derive(Debug, Default)]
pub struct SiteHistory {
    /// The site's live bytes at each of its allocations.
    pub trend: Trend,
    /// The site allocates in a forward or backward pass or the optimizer, where one iteration can
    /// make hundreds of blocks.
    pub is_in_pass: bool,
    /// The site's last allocation was made during setup.
    pub is_setup: bool,
    pub garbage: GcStats,
}

/// The blocks of a site that Python's garbage collector freed.
#[derive(Clone, Copy, Debug, Default)]
pub struct GcStats {
    pub collections: u64,
    pub bytes: u64,
    /// The largest collection that the site went on allocating after.
    pub largest: GcRun,
    current: GcRun,
}

/// What the garbage collector freed of a site between two of its allocations.
#[derive(Clone, Copy, Debug, Default)]
pub struct GcRun {
    pub bytes: u64,
    pub blocks: u64,
    /// How many passes the oldest of the blocks had outlived.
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

    pub(super) fn end_run(&mut self) {
        let run = std::mem::take(&mut self.current);
        if run.bytes > self.largest.bytes {
            self.largest = run;
        }
    }
}
