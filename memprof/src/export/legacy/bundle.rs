//! The files of a `diagnose` bundle.

use std::time::Duration;

use serde_json::{Value, json};

use crate::analysis::{Finding, Kind, NodeInfo, Outline, Summary};
use crate::ledger::Ledger;
use crate::model::Vendor;

const MOST_POINTS: usize = 1000;

pub fn backend(ledger: &Ledger) -> &'static str {
    match ledger.gpus().first().map(|gpu| gpu.vendor) {
        Some(Vendor::Nvidia) => "cuda",
        Some(Vendor::Amd) => "rocm",
        None => "cpu",
    }
}

pub fn environment(node: &NodeInfo, outline: &Outline) -> Value {
    let now = outline.current();
    let device = node
        .devices
        .iter()
        .find(|device| device.device == outline.device && device.vendor.is_some());
    let gpu = device.map(|device| {
        json!({
            "device_name": device.name,
            "total_memory": device.total_bytes,
            "allocated_memory": now.allocated,
            "reserved_memory": now.reserved,
            "max_memory_allocated": outline.peak(),
        })
    });
    json!({
        "system": {
            "platform": "Linux",
            "architecture": node.host.architecture,
            "cpu_count": node.host.cpus,
            "cuda_available": !outline.ledger.gpus().is_empty(),
            "cuda_device_count": outline.ledger.gpus().len(),
            "detected_backend": backend(outline.ledger),
        },
        "gpu": gpu.unwrap_or_else(|| json!({ "error": "no GPU was measured" })),
        "fragmentation": { "allocated_memory": now.allocated, "reserved_memory": now.reserved },
        "node": node,
    })
}

pub fn timeline(outline: &Outline, duration: Duration, interval: Duration) -> Value {
    let count = (duration.div_duration_f64(interval).ceil() as usize).min(MOST_POINTS);
    let (ledger, history) = (outline.ledger, outline.history(count));
    let start = ledger.session.as_ref().map_or(0, |session| session.started) as f64;
    let time = |index| (start + ledger.duration as f64 * index as f64 / count as f64) / 1e9;
    json!({
        "timestamps": (0..count).map(time).collect::<Vec<_>>(),
        "allocated": history.iter().map(|it| it.allocated).collect::<Vec<_>>(),
        "reserved": history.iter().map(|it| it.reserved).collect::<Vec<_>>(),
        "used": history.iter().map(|it| it.used).collect::<Vec<_>>(),
    })
}

pub fn diagnostic_summary(outline: &Outline, summary: &Summary) -> Value {
    let (now, capacity) = (outline.current(), outline.capacity());
    let risks = || summary.findings.iter().filter(|finding| finding.is_risk());
    let has = |kind| risks().any(|finding| finding.kind == kind);
    let caches = summary
        .main_devices()
        .filter(|(_, it)| it.device == outline.device)
        .filter_map(|(_, it)| it.cache);
    json!({
        "backend": backend(outline.ledger),
        "allocated_bytes": now.allocated,
        "reserved_bytes": now.reserved,
        "peak_bytes": outline.peak(),
        "total_bytes": capacity,
        "utilization_ratio": capacity.map(|all| now.allocated as f64 / all.max(1) as f64),
        "fragmentation_ratio": caches.map(|cache| cache.fragmentation).fold(0.0, f64::max),
        "num_ooms": outline.failures(),
        "risk_flags": {
            "oom_occurred": has(Kind::OutOfMemory),
            "high_utilization": has(Kind::HighMemoryPressure),
            "fragmentation_warning": has(Kind::FragmentationDetected),
        },
        "suggestions": risks().map(|Finding { advice, .. }| advice).collect::<Vec<_>>(),
    })
}
