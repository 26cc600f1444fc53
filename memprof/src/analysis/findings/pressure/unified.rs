//! A GPU that shares the host's memory. No request fails there, so no cache is ever given back.

use super::super::finding::{Finding, Kind, Severity};
use crate::analysis::device_view::DeviceView;
use crate::ledger::TimeSeries;
use crate::model::Thresholds;
use crate::model::words::{percent, size};

const ADVICE: &str = "Cap the job, so that it gets an OOM error before the host stalls: \
    torch.cuda.set_per_process_memory_fraction(), or vLLM's gpu_memory_utilization. A cgroup's \
    limit does not count GPU memory.";

/// `view` is the GPU's largest process, and `peak` the most that the host had in use.
pub(super) fn check(view: &DeviceView, peak: u64, thresholds: Thresholds) -> Option<Finding> {
    let capacity = view.capacity()?;
    let reaches = |thousandths: u16| peak >= capacity / 1000 * u64::from(thousandths);
    let severity = match (reaches(thresholds.warning), reaches(thresholds.critical)) {
        (_, true) => Severity::Critical,
        (true, _) => Severity::Warning,
        _ => return None,
    };
    let own = view.used().value(TimeSeries::peak).map(size);
    let pid = view.process.id.pid();
    let summary = format!(
        "{} shares the host's memory, and {} of that was in use ({} of {}){}. When it is full, the \
         host can hang instead of failing a request.",
        view.name,
        percent(view.share(peak)),
        size(peak),
        size(capacity),
        own.map(|own| format!(", up to {own} by process {pid} on the GPU")).unwrap_or_default(),
    );
    let finding = Finding::new(Kind::HighMemoryPressure, severity, view, 0)
        .with_text(summary, ADVICE)
        .with_evidence("in_use_bytes", peak)
        .with_evidence("total_bytes", capacity);
    Some(finding)
}
