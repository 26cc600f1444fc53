//! Former names in [`crate::ledger`].

use crate::ledger::{
    AllocationSite, Attribution, AttributionKey, AttributionStats, Log2Histogram, Pool, Process,
    SegmentBlocker, SiteSnapshot, TimeSeries,
};
use crate::model::{BlockTable, Nanos};

#[deprecated = "renamed to `GpuSnapshots`"]
pub type Cards = crate::ledger::GpuSnapshots;

#[deprecated = "renamed to `TimeSeries`"]
pub type Gauge = TimeSeries;

#[deprecated = "renamed to `AttributionKey`"]
pub use crate::ledger::AttributionKey as Holder;

#[deprecated = "renamed to `OomEvent`"]
pub type Incident = crate::ledger::OomEvent;

#[deprecated = "renamed to `SegmentBlocker`"]
pub type Pin = SegmentBlocker;

#[deprecated = "renamed to `Log2Histogram`"]
pub type Spread = Log2Histogram;

#[deprecated = "renamed to `AllocationCounter`"]
pub type Tally = crate::ledger::AllocationCounter;

#[deprecated = "renamed to `AllocationSite`"]
pub type Site = AllocationSite;

#[deprecated = "renamed to `AttributionStats`"]
pub type Holding = AttributionStats;

#[deprecated = "renamed to `CallErrors`"]
pub type Failures = crate::ledger::CallErrors;

#[deprecated = "renamed to `OomKind`"]
pub use crate::ledger::OomKind as Failure;

#[deprecated = "renamed to `ThreadStack`"]
pub type Thread = crate::ledger::ThreadStack;

impl Attribution {
    #[deprecated = "renamed to `entries`"]
    pub fn holdings(&self) -> impl Iterator<Item = (&AttributionKey, AttributionStats)> {
        self.entries()
    }

    #[deprecated = "renamed to `stats`"]
    pub fn holding(&self, key: &AttributionKey) -> Option<AttributionStats> {
        self.stats(key)
    }

    #[deprecated = "renamed to `site_timeline`"]
    pub fn strata(&self, end: Nanos) -> Vec<SiteSnapshot> {
        self.site_timeline(end)
    }

    #[deprecated = "renamed to `site_by_index`"]
    pub fn site_numbered(&self, index: u32) -> Option<&AllocationSite> {
        self.site_by_index(index)
    }
}

impl Log2Histogram {
    #[deprecated = "renamed to `buckets`"]
    pub fn classes(&self) -> impl Iterator<Item = (u64, u64)> {
        self.buckets()
    }
}

impl Process {
    #[deprecated = "renamed to `oom_count`"]
    pub fn failures(&self) -> u64 {
        self.oom_count()
    }
}

impl TimeSeries {
    #[deprecated = "renamed to `record_earlier_peak`"]
    pub fn recall_peak(&mut self, peak: Option<u64>) {
        self.record_earlier_peak(peak);
    }
}

impl Pool {
    #[deprecated = "renamed to `worst_segment_blocker`"]
    pub fn worst_pin(&self, table: &BlockTable) -> Option<SegmentBlocker> {
        self.worst_segment_blocker(table)
    }
}
