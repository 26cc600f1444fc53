//! Answers questions from a ledger, one file a question. The structures here are the public JSON.

mod alerts;
mod blocks;
mod breakdown;
mod budget;
mod calls;
mod caveats;
mod compare;
mod device_totals;
mod devices;
mod findings;
mod holders;
mod jobs;
mod node;
mod oom_counter;
mod optimize;
mod plot_data;
mod replay;
mod rows;
mod summary;
mod training;

pub use alerts::{AlertSummary, Alerts};
pub use blocks::{BlockSummary, CacheSummary, SegmentSummary};
pub use breakdown::{Breakdown, GpuBreakdown};
pub use budget::{Budget, Increase, Trigger};
pub use calls::{CallSummary, FailureSummary};
pub use compare::{Change, Comparison, compare};
pub use device_totals::{DeviceTotals, Sums};
pub use devices::{DeviceName, DeviceSummary, Distribution, Point, summarize_devices};
pub use findings::{Cause, Finding, Kind, PostMortem, Severity};
pub use holders::{AllocationStats, FunctionSummary, RangeSummary, SiteSummary, live_blocks};
pub use jobs::JobSummary;
pub use node::{DeviceInfo, NodeInfo};
pub(crate) use oom_counter::OomCounter;
pub use optimize::{Optimization, optimize};
pub use plot_data::{FunctionRow, PlotData, Track};
pub use replay::{HighWaterMarks, Replay, SampleRow};
pub use rows::{block_sets, device_names};
pub use summary::{Detail, NodeDevice, ProcessSummary, RecordingSummary, Summary, ThreadSummary};
pub use training::{StepSummary, TrainingSummary};

#[doc(hidden)]
pub use crate::compat::analysis::*;
use crate::model::Nanos;

pub fn seconds(time: Nanos) -> f64 {
    time as f64 / 1e9
}

#[cfg(test)]
mod tests;
