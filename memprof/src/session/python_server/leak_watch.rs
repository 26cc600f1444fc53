//! Decides when a running job is told of a leak, and words the warning.

use std::collections::BTreeSet;

use crate::analysis::{self, Detail, DeviceName, Finding, Kind, Report, Summary};
use crate::ledger::{Ledger, Process};
use crate::view;

/// The job waits for each heap walk, so the next comes once the leaks are this many times as large.
const REPEAT_FACTOR: u64 = 4;

#[derive(Default)]
pub struct LeakWatch {
    last_bytes: Option<u64>,
    walked_bytes: u64,
    /// The holder or, failing that, the line of each leak that has been reported.
    reported: BTreeSet<Option<String>>,
}

impl LeakWatch {
    /// `bytes` is what the job's leaks have gained. They must gain more by a second check, unless
    /// there will be none, because a job that is warming up also grows.
    pub fn is_walk_due(&mut self, bytes: Option<u64>, is_last: bool) -> bool {
        let before = std::mem::replace(&mut self.last_bytes, bytes);
        let is_confirmed = is_last || before.is_some() && bytes > before;
        let due = bytes.filter(|it| is_confirmed && it / REPEAT_FACTOR >= self.walked_bytes);
        due.inspect(|&it| self.walked_bytes = it).is_some()
    }

    /// The findings of the leaks that have not been reported yet.
    pub fn take_new(&mut self, ledger: &Ledger) -> Option<String> {
        let mut report = Report::of(None, ledger, Detail::default());
        let heaps = std::mem::take(&mut report.heaps);
        let name = |it: &Finding| {
            let line = || it.site.as_ref().map(|site| site.location());
            heaps.held_by(it).map(str::to_owned).or_else(line)
        };
        report.findings.retain(|it| is_gpu_leak(it) && self.reported.insert(name(it)));
        report.recordings.iter_mut().for_each(|it| it.caveats.clear());
        let text = view::findings_with(&report, &heaps).to_string();
        // The first line is the heading of a report's section.
        let (_, findings) = text.split_once('\n').filter(|_| !report.findings.is_empty())?;
        Some(findings.trim_matches('\n').into())
    }
}

/// What the leaks on the GPUs have gained, if there are any.
pub fn leaked_bytes(ledger: &Ledger, process: &Process) -> Option<u64> {
    // This is far cheaper than a summary, and rules a healthy job out.
    analysis::growth_bytes(ledger, process)?;
    let findings = Summary::of(None, ledger, Detail::default()).findings;
    findings.into_iter().filter(is_gpu_leak).map(|it| it.wasted_bytes).reduce(u64::saturating_add)
}

/// On the host, a cache or a replay buffer that is still filling would be the usual finding.
fn is_gpu_leak(finding: &Finding) -> bool {
    matches!(finding.kind, Kind::LeakSuspected | Kind::HighMemoryGrowth)
        && finding.device != DeviceName::Cpu
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Device, Level};
    use crate::testing::scenarios::leaking_job;
    use crate::testing::{GIB, MIB, SECOND, Trace};

    #[test]
    fn growth_is_walked_once_it_goes_on_and_then_each_time_that_it_has_quadrupled() {
        let mut watch = LeakWatch::default();
        let checks = [0, 50, 0, 100, 100, 110, 120, 439, 440].map(|it| (it > 0).then_some(it));
        let walked = checks.into_iter().filter(|&bytes| watch.is_walk_due(bytes, false));
        assert_eq!(Vec::from_iter(walked.flatten()), [110, 440]);

        assert!(LeakWatch::default().is_walk_due(Some(1), true));
        assert!(!LeakWatch::default().is_walk_due(None, true));
    }

    #[test]
    fn growth_counts_only_on_a_gpu() {
        let bytes = |device| {
            let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
            trace.spawn(100, "python train.py").load_torch().on(device);
            for _ in 0..40 {
                trace.at(&[("train.py", 3, "main")]).temporary(MIB);
                trace.at(&[("train.py", 4, "main")]).alloc(20 * MIB);
                trace.advance(SECOND).sample();
            }
            let ledger = trace.ledger();
            let process = &ledger.processes()[0];
            (
                analysis::growth_bytes(&ledger, process).is_some(),
                leaked_bytes(&ledger, process).is_some(),
            )
        };
        assert_eq!([Device::Gpu(0), Device::Cpu].map(bytes), [(true, true), (true, false)]);
    }

    #[test]
    fn a_leak_is_reported_once() {
        let (mut watch, ledger) = (LeakWatch::default(), leaking_job().ledger());
        assert!(watch.take_new(&ledger).unwrap().starts_with("  WARNING leak_suspected"));
        assert_eq!(watch.take_new(&ledger), None);
    }
}
