//! The table that breaks a GPU's memory down by process, and each process's by owner.

use std::fmt::{self, Formatter};

use super::format::{self, bytes, plain, signed_bytes};
use crate::analysis::{
    Breakdown, DeviceName, GpuBreakdown, NodeDevice, ProcessSummary, RecordingSummary,
};

const BAR_WIDTH: usize = 20;

/// Writes a table for each GPU that one of `processes` uses.
pub fn write_gpu_breakdowns(
    out: &mut Formatter,
    recording: &RecordingSummary,
    processes: &[&ProcessSummary],
) -> fmt::Result {
    for NodeDevice { device, ledger, .. } in &recording.devices {
        let on_device = |pid| {
            let process = processes.iter().find(|process| process.pid == pid)?;
            process.devices.iter().find(|own| own.device == *device)
        };
        if let Some(gpu) =
            ledger.as_ref().filter(|it| it.processes.iter().any(|it| on_device(it.pid).is_some()))
        {
            write!(out, "\n{}", gpu_table(*device, gpu, |pid| on_device(pid)?.breakdown.as_ref()))?;
        }
    }
    Ok(())
}

/// `process_breakdown` gives a process's own breakdown by PID, where it is known.
pub fn gpu_table<'a>(
    device: DeviceName,
    gpu: &GpuBreakdown,
    process_breakdown: impl Fn(u32) -> Option<&'a Breakdown>,
) -> String {
    let row = |size: i64, label: String| {
        vec![
            signed_bytes(size),
            format::bar(size as f64 / gpu.total_bytes.max(1) as f64, BAR_WIDTH),
            label,
        ]
    };
    let mut rows = Vec::new();
    for process in &gpu.processes {
        let label =
            format!("process {}: {}", process.pid, format::shortened(&plain(&process.title), 40));
        let Some(used) = process.used_bytes else {
            rows.push(vec![bytes(None), String::new(), label]);
            continue;
        };
        rows.push(row(used as i64, label));
        let parts = process_breakdown(process.pid).map(parts).unwrap_or_default();
        // The parts date from the process's end, so they may not add up to this sample.
        if parts.len() > 1
            && parts.iter().map(|&(size, _)| i128::from(size)).sum::<i128>() == used.into()
        {
            rows.extend(parts.into_iter().map(|(size, label)| {
                vec![String::new(), String::new(), format!("{:>11}  {label}", signed_bytes(size))]
            }));
        }
    }
    let others = [
        (gpu.rest_bytes, "not listed by the driver"),
        (gpu.driver_reserved_bytes.unwrap_or(0) as i64, "reserved by the driver"),
    ];
    rows.extend(
        others
            .into_iter()
            .filter(|&(size, _)| size != 0)
            .map(|(size, label)| row(size, label.into())),
    );
    rows.push(row(gpu.free_bytes as i64, "free".into()));
    format::table(&[&bytes(Some(gpu.total_bytes)), &format!("on {device}"), ""], &[1, 2], rows)
}

fn parts(breakdown: &Breakdown) -> Vec<(i64, String)> {
    let pool =
        [(breakdown.tensors_bytes, "live tensors"), (breakdown.idle_cache_bytes, "idle cache")];
    let pool = pool.into_iter().filter_map(|(size, label)| Some((size? as i64, label.into())));
    let libraries = breakdown.libraries.iter().map(|it| (it.bytes as i64, plain(&it.name)));
    let managed = (breakdown.managed_bytes > 0).then(|| {
        (
            (breakdown.managed_bytes as i64).saturating_neg(),
            "managed memory, not counted as used".into(),
        )
    });
    let rest = (breakdown.rest_bytes, "context and unattributed".into());
    pool.chain(libraries).chain(managed).chain([rest]).collect()
}
