//! Counts OOMs by cause, and remembers the last one of each process after it has exited.

use std::collections::{BTreeSet, VecDeque};

use serde_json::Value;

use crate::analysis::{Cause, Finding, Kind, OomCounter, Summary};
use crate::export::metrics::public_finding;
use crate::ledger::Ledger;
use crate::model::ProcessId;

const MAX_REMEMBERED: usize = 64;

#[derive(Default)]
pub struct OomHistory {
    counter: OomCounter,
    /// The running processes whose new OOMs were first seen at the previous update.
    deferred: BTreeSet<ProcessId>,
    /// A PID and its last OOM finding, oldest first.
    findings: VecDeque<(u32, Value)>,
}

impl OomHistory {
    /// Returns the new OOMs by cause. One of a running process is reported an update late, when the
    /// readings that tell its cause have arrived.
    pub fn update(&mut self, ledger: &Ledger, summary: &Summary) -> Vec<(Cause, u64)> {
        self.counter.prune(ledger);
        let deferred = std::mem::take(&mut self.deferred);
        let mut counts = Vec::new();
        for process in ledger.processes() {
            if self.counter.count_new(process) == 0 {
                continue;
            }
            if process.exited.is_none() && !deferred.contains(&process.id) {
                self.deferred.insert(process.id);
                continue;
            }
            let (pid, count) = (process.id.pid(), self.counter.take_new(process));
            let ooms =
                summary.findings.iter().filter(|it| (it.kind, it.pid) == (Kind::OutOfMemory, pid));
            if let Some(last @ Finding { cause: Some(cause), .. }) =
                ooms.max_by(|a, b| a.seconds().total_cmp(&b.seconds()))
            {
                counts.push((*cause, count));
                self.findings.retain(|it| it.0 != pid);
                self.findings.push_back((pid, public_finding(last, ledger)));
                self.findings.drain(..self.findings.len().saturating_sub(MAX_REMEMBERED));
            }
        }
        counts
    }

    /// Each PID with its last OOM finding, newest first.
    pub fn latest(&self) -> impl Iterator<Item = &(u32, Value)> {
        self.findings.iter().rev()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Level;
    use crate::testing::{GIB, SECOND, Trace};

    fn update(history: &mut OomHistory, trace: &Trace) -> Vec<(Cause, u64)> {
        history.update(&trace.ledger(), &trace.summary())
    }

    #[test]
    fn the_ooms_of_a_running_process_are_counted_once_and_one_update_late() {
        let (mut history, mut trace) = (OomHistory::default(), Trace::new(Level::Tensor, 1, GIB));
        trace.spawn(7, "job").load_torch().oom(9 * GIB).advance(SECOND).oom(9 * GIB).sample();
        assert_eq!(update(&mut history, &trace), []);
        assert_eq!(update(&mut history, &trace), [(Cause::OversizedRequest, 2)]);
        assert_eq!(update(&mut history, &trace), []);
        assert_eq!(update(&mut history, &trace), []);
    }

    #[test]
    fn the_latest_ooms_outlive_their_processes_up_to_a_limit() {
        let (mut history, mut trace) = (OomHistory::default(), Trace::new(Level::Tensor, 1, GIB));
        for pid in 1..=70 {
            trace.advance(SECOND).spawn(pid, "job").load_torch().oom(9 * GIB).exit();
        }
        assert_eq!(update(&mut history, &trace).len(), 70);
        history.update(&Ledger::default(), &Summary::default());

        assert!(history.latest().map(|it| it.0).eq((7..=70).rev()));
        assert_eq!(history.latest().next().unwrap().1["cause"], "oversized_request");
    }
}
