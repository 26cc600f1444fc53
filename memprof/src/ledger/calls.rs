//! How often a CUDA or HIP function was called, how long it took and how it failed.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;

use crate::model::{Nanos, StackId};

#[derive(Debug)]
pub struct Calls {
    /// The latency in nanoseconds, to two significant digits.
    pub latency: Histogram<u64>,
    /// The failed calls, by error code.
    pub failures: BTreeMap<u32, CallErrors>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CallErrors {
    pub count: u64,
    pub last_size: u64,
    pub last_stack: StackId,
}

impl Default for Calls {
    fn default() -> Self {
        let latency = Histogram::new(2).expect("two significant digits are in range");
        Self { latency, failures: BTreeMap::new() }
    }
}

impl Calls {
    pub(super) fn record(&mut self, latency: Nanos, status: u32, size: u64, stack: StackId) {
        if self.latency.record(latency).is_err() {
            self.latency.saturating_record(latency);
        }
        if status != 0 {
            let failures = self.failures.entry(status).or_default();
            *failures =
                CallErrors { count: failures.count + 1, last_size: size, last_stack: stack };
        }
    }
}
