//! Finds what a GPU charges a process beyond its traced calls, and whether that can be trusted.

use super::state::Process;
use crate::ledger::time_series::TimeSeries;
use crate::model::{Device, Gpu, Nanos};

/// A driver call brings a new reading well within this time, and a slower reading times out.
const SETTLING_NS: Nanos = 2_000_000_000;

impl Process {
    pub(super) fn apply_used(&mut self, time: Nanos, node: &[Gpu]) {
        // Teardown defers every sample that follows one of its own driver calls.
        let can_race = !self.has_torn_down();
        for (ordinal, gpu) in self.gpus(node) {
            let device = Device::Gpu(ordinal);
            let unmapped = self.memory.unmapped(device);
            if let Some(used) = self.usage.gpus.get(&gpu).and_then(TimeSeries::current)
                && let Some(account) = self.memory.accounts.get_mut(&device)
            {
                let before = account.unattributed;
                account.apply_used(used.saturating_add(unmapped));
                self.incidents.apply_used(time, device, account.unattributed);

                let Some(last_call) = account.driver.bytes.last_set() else { continue };
                let is_busy = can_race && time.saturating_sub(last_call) < SETTLING_NS;
                // Two samples that both fall short of the traced total agree on nothing.
                let has_changed = account.unattributed != before || before == 0;
                // Only agreement at another total confirms, since a kill can cut a call short.
                let is_new_total = self.raced_samples.get(&device) < Some(&last_call);
                if is_busy && has_changed {
                    self.raced_samples.insert(device, time);
                } else if !is_busy || is_new_total {
                    self.raced_samples.remove(&device);
                }
            }
        }
    }

    /// Whether the samples end too soon to confirm one that a driver call may have raced with.
    pub(crate) fn is_unattributed_in_doubt(&self, device: Device, end: Nanos) -> bool {
        let is_unanswered = self.usage.gpus.values().any(|used| used.current().is_none());
        let age = self.raced_samples.get(&device).and_then(|&time| end.checked_sub(time));
        age.is_some_and(|age| age < SETTLING_NS || is_unanswered)
    }
}
