//! The running figures that gpu-memory-profiler prints, in its own words, which scripts may match.

use crate::export::legacy::{Telemetry, TelemetrySample};

const MIB: f64 = 1_048_576.0;
const GIB: f64 = 1024.0 * MIB;

/// The host's memory is given in MB.
fn amount(bytes: u64, now: &TelemetrySample) -> String {
    let (unit, name) = if now.device_id < 0 { (MIB, "MB") } else { (GIB, "GB") };
    format!("{:.2} {name}", bytes as f64 / unit)
}

pub fn gpumemprof_monitor(telemetry: &Telemetry, now: &TelemetrySample) -> String {
    format!(
        "Elapsed: {:.1}s, Current Memory: {}",
        telemetry.duration(),
        amount(now.now.allocated, now)
    )
}

pub fn gpumemprof_track(telemetry: &Telemetry, now: &TelemetrySample) -> String {
    let bytes = now.now.allocated;
    let percent = now
        .capacity
        .filter(|&it| it > 0)
        .map(|it| format!(" ({:.1}%)", bytes as f64 / it as f64 * 100.0));
    format!(
        "Elapsed: {:.1}s, Memory: {}{}, Peak: {}",
        telemetry.duration(),
        amount(bytes, now),
        percent.unwrap_or_default(),
        amount(telemetry.peak(), now)
    )
}

pub fn tfmemprof_monitor(_: &Telemetry, now: &TelemetrySample) -> String {
    format!("Current memory usage: {:.1} MB", now.now.allocated as f64 / MIB)
}

pub fn tfmemprof_track(_: &Telemetry, now: &TelemetrySample) -> String {
    format!("Current memory: {:.1} MB", now.now.allocated as f64 / MIB)
}
