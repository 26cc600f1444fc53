//! Limits that a run must keep to, as in CI.

use anyhow::{Result, bail};

use super::{Comparison, Kind, Severity, Summary};
use crate::model::words::{percent, size};

#[derive(Clone, Debug, Default)]
pub struct Budget {
    pub max_peak: Option<u64>,
    pub fail_on: Vec<Trigger>,
    pub max_increase: Option<Increase>,
}

#[derive(Clone, Copy, Debug)]
pub enum Trigger {
    /// As a warning or worse.
    Kind(Kind),
    /// Or worse.
    Severity(Severity),
}

#[derive(Clone, Copy, Debug)]
pub enum Increase {
    Share(f64),
    Bytes(u64),
}

impl Budget {
    /// What is past it. A figure that is needed and not known is an error, never a pass.
    pub fn breaches(&self, summary: &Summary) -> Result<Vec<String>> {
        let mut breaches = Vec::new();
        if let Some(most) = self.max_peak {
            let peaks = summary
                .main_devices()
                .filter_map(|(process, device)| Some((device.peak()?, process.pid, device.device)));
            match peaks.max() {
                None => bail!(
                    "--max-peak cannot be checked, as no peak was measured. `memprof info` says which levels work here"
                ),
                Some((peak, pid, device)) if peak > most => {
                    breaches.push(format!(
                        "process {pid} peaked at {} on {device}, past --max-peak {}",
                        size(peak),
                        size(most)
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
            let fires = |trigger: &Trigger| match *trigger {
                // With no line to name, a leak has the other kind.
                Trigger::Kind(Kind::LeakSuspected) if finding.kind == Kind::HighMemoryGrowth => {
                    finding.is_risk()
                }
                Trigger::Kind(kind) => finding.kind == kind && finding.is_risk(),
                Trigger::Severity(least) => finding.severity >= least,
            };
            if self.fail_on.iter().any(fires) {
                breaches.push(format!(
                    "--fail-on matches {} in process {}",
                    finding.kind.name(),
                    finding.pid
                ));
            }
        }
        Ok(breaches)
    }

    pub fn increase_breach(&self, comparison: &Comparison) -> Result<Option<String>> {
        let Some(allowed) = self.max_increase else { return Ok(None) };
        let Some((before, after)) = comparison.peak.before_bytes.zip(comparison.peak.after_bytes)
        else {
            bail!(
                "--max-increase cannot be checked, as one of the recordings has no peak. Record it again"
            );
        };
        let (most, words) = match allowed {
            Increase::Share(share) => ((before as f64 * share) as u64, percent(share)),
            Increase::Bytes(bytes) => (bytes, size(bytes)),
        };
        let is_past = after.saturating_sub(before) > most;
        Ok(is_past.then(|| {
            format!(
                "the peak rose from {} to {}, past --max-increase {words}",
                size(before),
                size(after)
            )
        }))
    }
}
