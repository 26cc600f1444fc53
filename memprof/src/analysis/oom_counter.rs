//! Tells a live consumer which OOMs it has not yet acted on.

use std::collections::BTreeMap;

use crate::ledger::{Ledger, Process};
use crate::model::ProcessId;

/// Alerts, the flight recorder, the agent and the Python server each keep one.
#[derive(Debug, Default)]
pub struct OomCounter {
    acknowledged: BTreeMap<ProcessId, u64>,
}

impl OomCounter {
    /// The number of OOMs that `process` has had since the last [`Self::take_new`].
    pub fn count_new(&self, process: &Process) -> u64 {
        process.failures().saturating_sub(self.acknowledged.get(&process.id).copied().unwrap_or(0))
    }

    /// Returns [`Self::count_new`], and acknowledges those OOMs.
    pub fn take_new(&mut self, process: &Process) -> u64 {
        let new = self.count_new(process);
        if new > 0 {
            self.acknowledged.insert(process.id, process.failures());
        }
        new
    }

    /// Drops the processes that `ledger` has forgotten, so that a long trace does not grow.
    pub fn prune(&mut self, ledger: &Ledger) {
        self.acknowledged.retain(|&id, _| ledger.process(id).is_some());
    }
}
