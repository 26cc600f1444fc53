//! Answers questions from a ledger, one file a question. The structures here are the public JSON.

mod blocks;
mod breakdown;
mod calls;
mod devices;
mod holders;
mod node;
mod rows;
mod summary;
mod training;

pub use blocks::{BlockSummary, CacheSummary, SegmentSummary};
pub use breakdown::{Breakdown, CardLedger};
pub use calls::{CallSummary, FailureSummary};
pub use devices::{DeviceName, DeviceSummary, Point, summarize_devices};
pub use holders::{FunctionSummary, RangeSummary, SiteSummary, Turnover};
pub use node::{DeviceInfo, NodeInfo};
pub use summary::{Detail, NodeDevice, ProcessSummary, RecordingSummary, Summary, ThreadSummary};
pub use training::{StepSummary, TrainingSummary};

use crate::model::Nanos;

fn seconds(time: Nanos) -> f64 {
    time as f64 / 1e9
}

#[cfg(test)]
mod tests;
