//! The files of a `diagnose` bundle, and of the flight recorder's.

use std::time::Duration;

use serde_json::{Value, json};

use super::versions::InstalledVersions;
use crate::analysis::{DeviceName, DeviceTotals, Finding, Kind, NodeInfo, Summary};
use crate::ledger::{Ledger, Process};
use crate::model::Vendor;
use crate::model::words::size;

const MAX_TIMELINE_POINTS: usize = 1000;
pub const FAILURE_EVENTS: usize = 200;

pub fn backend(ledger: &Ledger) -> &'static str {
    backend_of(vendor(ledger))
}

/// gpu-memory-profiler's name for a vendor's GPUs, or for having none.
pub(crate) fn backend_of(vendor: Option<Vendor>) -> &'static str {
    match vendor {
        Some(Vendor::Nvidia) => "cuda",
        Some(Vendor::Amd) => "rocm",
        None => "cpu",
    }
}

fn vendor(ledger: &Ledger) -> Option<Vendor> {
    ledger.gpus().first().map(|gpu| gpu.vendor)
}

/// `environment.json`. `versions` is `None` if nobody asked Python for them.
pub(crate) fn environment_file(
    node: &NodeInfo,
    totals: &DeviceTotals,
    versions: Option<&InstalledVersions>,
) -> Value {
    let (gpus, used) = (totals.ledger.gpus(), totals.ledger.node.resident.current());
    let host = totals.ledger.session.as_ref().and_then(|it| it.host_total_bytes).zip(used);
    let now = totals.current();
    let device = node
        .devices
        .iter()
        .find(|device| device.device == totals.device && device.vendor.is_some());
    let gpu = device.map(|device| {
        json!({
            "device_name": device.name,
            "total_memory": device.total_bytes,
            "allocated_memory": now.allocated,
            "reserved_memory": now.reserved,
            "max_memory_allocated": totals.peak(),
        })
    });
    let mut gpu = gpu.unwrap_or_else(|| json!({ "error": "no GPU was measured" }));
    (gpu["available"], gpu["count"]) = ((!gpus.is_empty()).into(), gpus.len().into());
    json!({
        "system": {
            "platform": "Linux",
            "architecture": node.host.architecture,
            "cpu_count": node.host.cpus,
            "cpu_count_logical": node.host.cpus,
            "memory_total": totals.ledger.session.as_ref().and_then(|session| session.host_total_bytes),
            "memory_available": host.map(|(all, used)| all.saturating_sub(used)),
            "memory_percent": host.map(|(all, used)| 100.0 * used as f64 / all.max(1) as f64),
            "python_version": versions.and_then(|it| it.python.as_ref()),
            "torch_available": versions.map(|it| it.torch.is_some()),
            "tensorflow_version": versions.and_then(|it| Some(&it.tensorflow.as_ref()?.version)),
            "cuda_available": !gpus.is_empty(),
            "rocm_available": vendor(totals.ledger) == Some(Vendor::Amd),
            "mps_available": false,
            "cuda_device_count": gpus.len(),
            "detected_backend": backend(totals.ledger),
        },
        "gpu": gpu,
        "fragmentation": { "allocated_memory": now.allocated, "reserved_memory": now.reserved },
        "node": node,
    })
}

pub fn timeline(totals: &DeviceTotals, duration: Duration, interval: Duration) -> Value {
    let count = (duration.div_duration_f64(interval).ceil() as usize).min(MAX_TIMELINE_POINTS);
    let (ledger, history) = (totals.ledger, totals.history(count));
    let start = ledger.session.as_ref().map_or(0, |session| session.started) as f64;
    let time = |index| (start + ledger.duration as f64 * index as f64 / count as f64) / 1e9;
    json!({
        "timestamps": (0..count).map(time).collect::<Vec<_>>(),
        "allocated": history.iter().map(|it| it.allocated).collect::<Vec<_>>(),
        "reserved": history.iter().map(|it| it.reserved).collect::<Vec<_>>(),
        "used": history.iter().map(|it| it.used).collect::<Vec<_>>(),
    })
}

pub fn diagnostic_summary(totals: &DeviceTotals, summary: &Summary) -> Value {
    let (now, capacity) = (totals.current(), totals.capacity());
    let risks = || summary.findings.iter().filter(|finding| finding.is_risk());
    let has = |kind| risks().any(|finding| finding.kind == kind);
    let caches = summary
        .main_devices()
        .filter(|(_, it)| it.device == totals.device)
        .filter_map(|(_, it)| it.cache);
    json!({
        "backend": backend(totals.ledger),
        "allocated_bytes": now.allocated,
        "reserved_bytes": now.reserved,
        "peak_bytes": totals.peak(),
        "total_bytes": capacity.unwrap_or(0),
        "utilization_ratio": capacity.map_or(0.0, |all| now.allocated as f64 / all.max(1) as f64),
        "fragmentation_ratio": caches.map(|cache| cache.fragmentation).fold(0.0, f64::max),
        "num_ooms": totals.oom_count(),
        "risk_flags": {
            "oom_occurred": has(Kind::OutOfMemory),
            "high_utilization": has(Kind::HighMemoryPressure),
            "fragmentation_warning": has(Kind::FragmentationDetected),
        },
        "suggestions": risks().map(|Finding { advice, .. }| advice).collect::<Vec<_>>(),
    })
}

/// The legacy files of an OOM bundle, by name. The events sample the trace, and end in the OOM.
pub fn failure_files(
    ledger: &Ledger,
    process: &Process,
    failure: Option<&Finding>,
) -> [(&'static str, Value); 3] {
    let totals = DeviceTotals::new(ledger, failure.map(|failure| failure.device), true);
    let post_mortem = failure.and_then(|failure| failure.post_mortem.as_ref());
    let start = ledger.session.as_ref().map_or(0, |session| session.started) as f64;
    let mut previous = 0;
    let mut event = |share: f64,
                     kind: &str,
                     context: &str,
                     [allocated, reserved, used]: [u64; 3]| {
        json!({
            "timestamp": (start + ledger.duration as f64 * share) / 1e9,
            "event_type": kind,
            "memory_allocated": allocated,
            "memory_reserved": reserved,
            "memory_change": allocated.checked_signed_diff(std::mem::replace(&mut previous, allocated)),
            "device_id": if let DeviceName::Gpu(gpu) = totals.device { i32::from(gpu) } else { -1 },
            "context": context,
            "metadata": {},
            "active_memory": allocated,
            "inactive_memory": reserved.saturating_sub(allocated),
            "device_used": used,
            "device_free": totals.capacity().map(|all| all.saturating_sub(used)),
            "device_total": totals.capacity(),
            "backend": backend(ledger),
        })
    };
    let history = totals.history(FAILURE_EVENTS).into_iter().enumerate();
    let mut events: Vec<_> = history
        .map(|(index, it)| {
            event(
                index as f64 / FAILURE_EVENTS as f64,
                "sample",
                "",
                [it.allocated, it.reserved, it.used],
            )
        })
        .collect();
    let now = totals.current();
    events.push(event(
        1.0,
        "error",
        "OOM detected",
        [
            post_mortem.and_then(|it| it.allocated_bytes).unwrap_or(now.allocated),
            now.reserved,
            now.used,
        ],
    ));
    let request = post_mortem
        .and_then(|post_mortem| post_mortem.requested_bytes)
        .map(|bytes| format!(" Tried to allocate {}.", size(bytes)));
    let metadata = json!({
        "reason": failure.map(|failure| failure.cause),
        "exception_type": "OutOfMemoryError",
        "exception_module": null,
        "exception_message": format!("Out of memory.{}", request.unwrap_or_default()),
        "context": post_mortem.and_then(|post_mortem| post_mortem.requested_at.as_ref()).map(|frame| frame.location()),
        "backend": backend(ledger),
        "captured_event_count": events.len(),
        "custom_metadata": {},
    });
    let environment = json!({ "pid": process.id.pid(), "cwd": null, "system": { "platform": "Linux", "detected_backend": backend(ledger) } });
    [("events.json", events.into()), ("metadata.json", metadata), ("environment.json", environment)]
}
