//! Processes that hold a GPU's memory and do nothing with it.

use std::collections::BTreeMap;

use super::finding::{Finding, Kind, MIN_WARNING_SHARE, Severity};
use crate::analysis::device_name::DeviceName;
use crate::analysis::device_view::{DeviceView, device_views};
use crate::analysis::units::seconds;
use crate::ledger::TimeSeries;
use crate::model::words::{counted, size};
use crate::model::{Nanos, title, total};

/// Up to this much is no real use, as when a stray `torch.zeros(1, device="cuda")` opens a context.
const MAX_STRAY_BYTES: u64 = 64 << 10;
/// Without probes a library's memory is not seen, but a process that holds more than this has some.
const MAX_IDLE_CONTEXT_BYTES: u64 = 1 << 30;
/// A child that exits sooner than this after its parent was only shutting down.
const MIN_ORPHAN_IDLE_NS: Nanos = 1_000_000_000;
const MIN_ORPHAN_WARNING_BYTES: u64 = 1 << 30;

pub fn find(views: &[DeviceView]) -> Vec<Finding> {
    let on_gpus = || views.iter().filter(|view| view.gpu().is_some() && used_bytes(view) > 0);
    let mut idle: BTreeMap<DeviceName, Vec<&DeviceView>> = BTreeMap::new();
    for view in on_gpus().filter(|view| has_only_a_context(view)) {
        idle.entry(view.name).or_default().push(view);
    }
    idle.values().map(|views| idle_contexts(views)).chain(on_gpus().filter_map(orphan)).collect()
}

fn used_bytes(view: &DeviceView) -> u64 {
    view.used().value(TimeSeries::current).unwrap_or(0)
}

/// The peak of the tensors or of the libraries' allocations, whichever is larger.
fn peak_allocated(view: &DeviceView) -> Option<u64> {
    let libraries = view.account.library_calls.sites().map(|(_, stats)| stats.peak);
    Some(view.allocated_bytes().value(TimeSeries::peak)?.max(total(libraries)))
}

fn uses_another_gpu(view: &DeviceView) -> bool {
    device_views(view.ledger, view.process).any(|other| {
        other.gpu().is_some()
            && other.name != view.name
            && peak_allocated(&other) > Some(MAX_STRAY_BYTES)
    })
}

fn has_only_a_context(view: &DeviceView) -> bool {
    used_bytes(view) <= MAX_IDLE_CONTEXT_BYTES
        && peak_allocated(view)
            .is_some_and(|peak| peak == 0 || (peak <= MAX_STRAY_BYTES && uses_another_gpu(view)))
}

fn idle_contexts(views: &[&DeviceView]) -> Finding {
    let (first, bytes) = (views[0], total(views.iter().map(|view| used_bytes(view))));
    let (hold, use_) = if views.len() == 1 { ("holds", "uses") } else { ("hold", "use") };
    let summary = format!(
        "{} {hold} {} on {} for a context, and {use_} none of it.",
        counted(views.len() as u64, "process", "processes"),
        size(bytes),
        first.name,
    );
    let advice = "Call torch.cuda.set_device(local_rank) before any other CUDA call, and load \
                  checkpoints with map_location. Or give each process its own CUDA_VISIBLE_DEVICES.";
    let site = first.account.opened_by.map(|stack| &first.ledger.stacks.stack(stack).site);
    let severity = Severity::warning_if(views.len() > 1 || uses_another_gpu(first));
    let finding = Finding::new(Kind::IdleContext, severity, first, bytes)
        .with_site(first.ledger, site)
        .with_text(summary, advice);
    Finding { pids: views.iter().map(|view| view.process.id.pid()).collect(), ..finding }
}

fn orphan(view: &DeviceView) -> Option<Finding> {
    let process = view.process;
    let idle_since = process.orphan.flatten().filter(|&since| {
        process.exited.is_none_or(|end| end.saturating_sub(since) >= MIN_ORPHAN_IDLE_NS)
    })?;
    let (pid, bytes) = (process.id.pid(), used_bytes(view));
    let summary = format!(
        "Process {pid} ({}) holds {} on {}, and is idle now that its parent has died.",
        title(&process.command),
        size(bytes),
        view.name
    );
    let advice = format!(
        "If nothing needs it, stop it with `kill {pid}`. Have the launcher kill its whole process \
         group when it exits."
    );
    let sites = view.block_sets().into_iter().flat_map(|set| set.attribution.live_sites());
    let largest = sites.max_by_key(|&(_, live)| live).map(|(site, _)| site);
    let is_large = view.share(bytes) >= MIN_WARNING_SHARE || bytes >= MIN_ORPHAN_WARNING_BYTES;
    let idle_time = view.ledger.end_of(process).saturating_sub(idle_since);
    let finding = Finding::new(Kind::OrphanedProcess, Severity::warning_if(is_large), view, bytes)
        .with_site(view.ledger, largest.as_ref())
        .with_text(summary, advice)
        .with_evidence("idle_seconds", seconds(idle_time));
    Some(finding)
}
