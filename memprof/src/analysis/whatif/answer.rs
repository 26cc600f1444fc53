//! The result of `memprof whatif`, which is its JSON.

use serde::Serialize;

use crate::analysis::device_name::DeviceName;
use crate::model::Frame;

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct WhatIf {
    pub schema_version: u32,
    /// `None` if the replay gets past the OOM that ends the trace, or the GPU's size is unknown.
    pub fits: Option<bool>,
    /// Whether replaying the recorded settings reproduced the recording.
    pub exact: bool,
    /// Why it did not.
    pub inexact_because: Option<String>,
    pub peak_allocated_bytes: u64,
    pub peak_reserved_bytes: u64,
    pub retries: u64,
    pub failure: Option<ReplayFailure>,
    pub largest_batch: Option<u64>,
    pub batch: Option<BatchSearch>,
    /// The smallest card for these settings, if it was searched for.
    pub smallest_capacity_bytes: Option<u64>,
    pub best_settings: Option<BestSettings>,
    /// Whether other settings were tried.
    pub tried_settings: bool,
    pub capacity_bytes: Option<u64>,
    /// What is taken off the card for the context, and for the driver itself.
    pub overhead_bytes: u64,
    /// What is taken off the recorded card for other processes.
    pub other_processes_bytes: u64,
    /// `None` if the recorded settings are replayed, and are unknown.
    pub alloc_conf: Option<String>,
    pub pid: u32,
    pub command: String,
    pub device: DeviceName,
    /// How many whole optimizer steps the answer covers.
    pub steps: u32,
    pub allocations: u64,
    /// The trace ends in an OOM, so a card's size is only a lower bound.
    pub ends_in_oom: bool,
    pub caveats: Vec<String>,
}

/// The first request that the replay could not grant.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct ReplayFailure {
    /// When the request came in the recording.
    pub seconds: f64,
    /// 0 is the setup.
    pub step: u32,
    /// The request's number among the job's, from 1. `None` for a library's driver call.
    pub allocation: Option<u64>,
    pub site: Option<Frame>,
    pub user_frame: Option<Frame>,
    pub requested_bytes: u64,
    /// How much more room the request needed.
    pub over_by_bytes: u64,
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct BatchSearch {
    pub basis: BatchBasis,
    /// The batch of the run that the other fields describe.
    pub recorded: u64,
    /// The peaks at the largest batch, if any fits.
    pub peak_allocated_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    /// Some batches just below the largest that do not fit.
    pub failing_below: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BatchBasis {
    TwoRuns,
    Estimate,
    UpperBound,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct BestSettings {
    pub alloc_conf: String,
    pub smallest_capacity_bytes: u64,
}
