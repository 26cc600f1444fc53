//! Which CUDA and HIP calls a process made, how long they took and how they failed.

use serde::Serialize;

use super::attribution::{frames, site};
use crate::ledger::{Ledger, Process};
use crate::model::Frame;

#[derive(Debug, Serialize)]
pub struct CallSummary {
    pub function: String,
    /// The number of calls, including failed ones.
    pub count: u64,
    pub median_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
    pub failures: Vec<FailureSummary>,
}

#[derive(Debug, Serialize)]
pub struct FailureSummary {
    pub code: u32,
    pub meaning: Option<&'static str>,
    pub count: u64,
    /// The size that the last failed call requested.
    pub last_bytes: Option<u64>,
    pub last_stack: Vec<Frame>,
    pub last_site: Option<Frame>,
}

pub fn summarize_calls(ledger: &Ledger, process: &Process) -> Vec<CallSummary> {
    let mut summaries: Vec<_> = process
        .calls
        .iter()
        .map(|(id, calls)| CallSummary {
            function: ledger.functions.get(id).cloned().unwrap_or_else(|| format!("function {id}")),
            count: calls.latency.len(),
            median_ns: calls.latency.value_at_quantile(0.5),
            p99_ns: calls.latency.value_at_quantile(0.99),
            max_ns: calls.latency.max(),
            failures: calls
                .failures
                .iter()
                .map(|(&code, failures)| FailureSummary {
                    code,
                    meaning: meaning(code),
                    count: failures.count,
                    last_bytes: Some(failures.last_size).filter(|&size| size > 0),
                    last_stack: frames(&ledger.stacks, failures.last_stack),
                    last_site: site(&ledger.stacks, failures.last_stack),
                })
                .collect(),
        })
        .collect();
    summaries.sort_by(|a, b| b.count.cmp(&a.count).then_with(|| a.function.cmp(&b.function)));
    summaries
}

/// Describes the error codes that CUDA's driver API, its runtime API and HIP share.
fn meaning(code: u32) -> Option<&'static str> {
    Some(match code {
        1 => "invalid value",
        2 => "out of memory",
        3 => "not initialized",
        4 => "shutting down",
        35 => "driver missing or too old",
        46 => "device busy or unavailable",
        100 => "no device",
        101 => "invalid device",
        201 => "invalid context",
        700 => "illegal address",
        712 => "already registered",
        713 => "not registered",
        800 => "not permitted",
        801 => "not supported",
        _ => return None,
    })
}
