//! Former names in [`crate::ledger`].

#[deprecated = "renamed to `GpuSnapshots`"]
pub type Cards = crate::ledger::GpuSnapshots;

#[deprecated = "renamed to `TimeSeries`"]
pub type Gauge = crate::ledger::TimeSeries;

#[deprecated = "renamed to `AttributionKey`"]
pub use crate::ledger::AttributionKey as Holder;

#[deprecated = "renamed to `OomEvent`"]
pub type Incident = crate::ledger::OomEvent;

#[deprecated = "renamed to `SegmentBlocker`"]
pub type Pin = crate::ledger::SegmentBlocker;

#[deprecated = "renamed to `Log2Histogram`"]
pub type Spread = crate::ledger::Log2Histogram;

#[deprecated = "renamed to `AllocationCounter`"]
pub type Tally = crate::ledger::AllocationCounter;
