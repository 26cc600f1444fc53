//! Answers questions from a ledger, one file a question. The structures here are the public JSON.

mod alerts;
mod blocks;
mod breakdown;
mod budget;
mod calls;
mod caveats;
mod compare;
mod devices;
mod findings;
mod holders;
mod jobs;
mod node;
mod optimize;
mod outline;
mod replay;
mod rows;
mod story;
mod summary;
mod training;

pub use alerts::{AlertSummary, Alerts};
pub use blocks::{BlockSummary, CacheSummary, SegmentSummary};
pub use breakdown::{Breakdown, CardLedger};
pub use budget::{Budget, Increase, Trigger};
pub use calls::{CallSummary, FailureSummary};
pub use compare::{Change, Comparison, compare};
pub use devices::{DeviceName, DeviceSummary, Point, Spread, summarize_devices};
pub use findings::{Cause, Finding, Kind, PostMortem, Severity};
pub use holders::{FunctionSummary, RangeSummary, SiteSummary, Turnover, live_blocks};
pub use jobs::JobSummary;
pub use node::{DeviceInfo, NodeInfo};
pub use optimize::{Optimization, optimize};
pub use outline::{Outline, Sums};
pub use replay::{Highs, Replay, SampleRow};
pub use rows::{block_sets, device_names};
pub use story::{FunctionRow, Story, Track};
pub use summary::{Detail, NodeDevice, ProcessSummary, RecordingSummary, Summary, ThreadSummary};
pub use training::{StepSummary, TrainingSummary};

use crate::model::Nanos;

pub fn seconds(time: Nanos) -> f64 {
    time as f64 / 1e9
}

#[cfg(test)]
mod tests;
