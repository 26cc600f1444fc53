//! What is wrong, and what to change. One file for each kind of evidence.

mod cache;
mod garbage;
mod growth;
mod host;
mod idlers;
mod leaks;
mod oom;
mod pressure;
mod ranks;

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

pub use self::oom::{Cause, PostMortem};
pub(super) use self::pressure::peak_in_use;
pub(super) use self::ranks::imbalances;
use super::DeviceName;
use super::device_view::{DeviceView, device_views};
use crate::ledger::{Ledger, Site};
use crate::model::{Frame, FrameId, Thresholds};

/// A fault that wastes this share of a device is a warning.
const REAL_SHARE: f64 = 0.02;

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    pub pid: u32,
    /// All the processes that it is about.
    pub pids: Vec<u32>,
    /// An index into `recordings`.
    pub recording: usize,
    pub device: DeviceName,
    pub cause: Option<Cause>,
    pub site: Option<Frame>,
    pub user_frame: Option<Frame>,
    pub summary: String,
    pub advice: String,
    /// What following the advice would save.
    pub wasted_bytes: u64,
    pub evidence: BTreeMap<&'static str, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub post_mortem: Option<PostMortem>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    OutOfMemory,
    LeakSuspected,
    HighMemoryGrowth,
    DelayedRelease,
    FragmentationDetected,
    StrandedCache,
    IdleContext,
    OrphanedProcess,
    RankImbalance,
    HostMemoryGrowth,
    UnusedPreallocation,
    HighMemoryPressure,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    Info,
    Warning,
    Critical,
}

impl Kind {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn is_growth(self) -> bool {
        matches!(self, Self::LeakSuspected | Self::HighMemoryGrowth | Self::HostMemoryGrowth)
    }
}

impl Severity {
    pub fn name(self) -> &'static str {
        self.into()
    }

    fn warning_if(is_real: bool) -> Self {
        if is_real { Self::Warning } else { Self::Info }
    }
}

impl Finding {
    fn new(kind: Kind, severity: Severity, row: &DeviceView, wasted_bytes: u64) -> Self {
        Self::about(kind, severity, row.process.id.pid(), row.name, wasted_bytes)
    }

    fn about(
        kind: Kind,
        severity: Severity,
        pid: u32,
        device: DeviceName,
        wasted_bytes: u64,
    ) -> Self {
        let (cause, site, user_frame, summary, advice, evidence, post_mortem) = Default::default();
        let (pids, recording) = (vec![pid], 0);
        Self {
            kind,
            severity,
            pid,
            pids,
            recording,
            device,
            cause,
            site,
            user_frame,
            summary,
            advice,
            wasted_bytes,
            evidence,
            post_mortem,
        }
    }

    fn at(mut self, ledger: &Ledger, site: Option<&Site>) -> Self {
        self.site = frame(ledger, site.and_then(|site| site.frame));
        self.user_frame = frame(ledger, site.and_then(|site| site.user_frame));
        self
    }

    fn saying(self, summary: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { summary: summary.into(), advice: advice.into(), ..self }
    }

    fn with(mut self, name: &'static str, value: impl Into<Value>) -> Self {
        self.evidence.insert(name, value.into());
        self
    }

    /// When it happened, for a failure.
    pub fn seconds(&self) -> f64 {
        self.post_mortem.as_ref().map_or(0.0, |facts| facts.seconds)
    }

    pub fn is_risk(&self) -> bool {
        self.severity >= Severity::Warning
    }
}

fn frame(ledger: &Ledger, id: Option<FrameId>) -> Option<Frame> {
    let frame = ledger.stacks.frame(id?)?.clone();
    Some(Frame { file: frame.file.or(frame.library.clone()), ..frame })
}

pub(super) fn find(ledger: &Ledger, thresholds: Thresholds) -> Vec<Finding> {
    let all: Vec<DeviceView> =
        ledger.processes().iter().flat_map(|process| device_views(ledger, process)).collect();
    let mut findings = Vec::new();
    for row in &all {
        let failures = oom::find(row);
        let garbage = garbage::find(row);
        let mut growth = leaks::find(row);
        growth.retain(|leak| garbage.iter().all(|late| late.site != leak.site));
        if row.name == DeviceName::Cpu && growth.is_empty() {
            growth.extend(host::growth(row));
        }
        let cache = cache::find(row, &failures);
        findings.extend([failures, garbage, growth, cache].into_iter().flatten());
    }
    findings.extend(host::copied_pages(&all));
    findings.extend(idlers::find(&all));
    let has_failed =
        |device| findings.iter().any(|it| (it.kind, it.device) == (Kind::OutOfMemory, device));
    let pressure: Vec<_> =
        pressure::find(&all, thresholds).filter(|it| !has_failed(it.device)).collect();
    findings.extend(pressure);
    findings
}

/// Worst first.
pub(super) fn sort(findings: &mut [Finding]) {
    use std::cmp::Reverse;
    findings.sort_by_key(|it| {
        (Reverse(it.severity), it.kind != Kind::OutOfMemory, Reverse(it.wasted_bytes))
    });
}

#[cfg(test)]
mod tests;
