//! Answers questions from a ledger, one file a question. The structures here are the public JSON.

mod calls;
mod devices;
mod holders;
mod node;
mod summary;
mod training;

pub use calls::{CallSummary, FailureSummary};
pub use devices::{Block, DeviceName, DeviceSummary, Point, summarize_devices};
pub use holders::{FunctionSummary, RangeSummary, SiteSummary, Turnover};
pub use node::{DeviceInfo, NodeInfo};
pub use summary::{Detail, NodeDevice, ProcessSummary, RecordingSummary, Summary};
pub use training::{StepSummary, TrainingSummary};

use crate::model::Nanos;

fn seconds(time: Nanos) -> f64 {
    time as f64 / 1e9
}

#[cfg(test)]
mod tests;
