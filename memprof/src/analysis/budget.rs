//! Budgets: limits that a run must stay within, as in CI.

use anyhow::{Result, bail};

use super::compare::Comparison;
use super::findings::{Kind, Severity};
use super::summary::Summary;
use crate::model::words::{percent, size};

#[derive(Clone, Debug, Default)]
pub struct Budget {
    pub max_peak: Option<u64>,
    pub fail_on: Vec<Trigger>,
    pub max_increase: Option<Increase>,
}

/// A value of `--fail-on`.
#[derive(Clone, Copy, Debug)]
pub enum Trigger {
    /// A finding of this kind that is a warning or worse.
    Kind(Kind),
    /// A finding of this severity or worse.
    Severity(Severity),
}

/// How much the peak may rise.
#[derive(Clone, Copy, Debug)]
pub enum Increase {
    /// A fraction of the earlier peak.
    Share(f64),
    Bytes(u64),
}

impl Budget {
    /// A message for each exceeded limit. A limit that cannot be checked is an error, never a pass.
    pub fn breaches(&self, summary: &Summary) -> Result<Vec<String>> {
        let mut breaches = Vec::new();
        if let Some(limit) = self.max_peak {
            let peaks = summary
                .main_devices()
                .filter_map(|(process, device)| Some((device.peak()?, process.pid, device.device)));
            match peaks.max() {
                None => bail!(
                    "--max-peak cannot be checked, as no peak was measured. `memprof info` says which levels work here"
                ),
                Some((peak, pid, device)) if peak > limit => {
                    breaches.push(format!(
                        "process {pid} peaked at {} on {device}, exceeding --max-peak {}",
                        size(peak),
                        size(limit)
                    ));
                }
                Some(_) => {}
            }
        }
        if !self.fail_on.is_empty()
            && summary.main_devices().all(|(_, device)| device.peak().is_none())
        {
            bail!(
                "--fail-on cannot be checked, as no process's memory was measured. `memprof info` says which levels work here"
            );
        }
        for finding in &summary.findings {
            let matches = |trigger: &Trigger| match *trigger {
                // A leak with no known call site is reported as growth.
                Trigger::Kind(Kind::LeakSuspected) if finding.kind == Kind::HighMemoryGrowth => {
                    finding.is_risk()
                }
                Trigger::Kind(kind) => finding.kind == kind && finding.is_risk(),
                Trigger::Severity(minimum) => finding.severity >= minimum,
            };
            if self.fail_on.iter().any(matches) {
                breaches.push(format!(
                    "--fail-on matches {} in process {}",
                    finding.kind.name(),
                    finding.pid
                ));
            }
        }
        Ok(breaches)
    }

    /// A message if the peak rose by more than `max_increase`.
    pub fn increase_breach(&self, comparison: &Comparison) -> Result<Option<String>> {
        let Some(allowed) = self.max_increase else { return Ok(None) };
        let Some((before, after)) = comparison.peak.before_bytes.zip(comparison.peak.after_bytes)
        else {
            bail!(
                "--max-increase cannot be checked, as one of the recordings has no peak. Record it again"
            );
        };
        let (limit, limit_text) = match allowed {
            Increase::Share(share) => ((before as f64 * share) as u64, percent(share)),
            Increase::Bytes(bytes) => (bytes, size(bytes)),
        };
        let is_exceeded = after.saturating_sub(before) > limit;
        Ok(is_exceeded.then(|| {
            format!(
                "the peak rose from {} to {}, exceeding --max-increase {limit_text}",
                size(before),
                size(after)
            )
        }))
    }
}
