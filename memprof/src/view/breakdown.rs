//! The table that breaks a GPU's memory down by process, and each process's by owner.

use std::fmt::{self, Formatter};

use super::format::{self, bytes, location, plain, signed_bytes};
use crate::analysis::{
    Breakdown, DeviceName, GpuBreakdown, NodeDevice, PrivatePool, ProcessSummary, RecordingSummary,
    Report,
};
use crate::model::total;

const BAR_WIDTH: usize = 20;
const MAX_NAMED_POOLS: usize = 4;

/// Writes a table for each GPU that one of `processes` uses.
pub fn write_gpu_breakdowns(
    out: &mut Formatter,
    recording: &RecordingSummary,
    processes: &[&ProcessSummary],
    report: &Report,
) -> fmt::Result {
    for NodeDevice { device, ledger, .. } in &recording.devices {
        let process = |pid| processes.iter().find(|process| process.pid == pid);
        let on_device = |pid| process(pid)?.devices.iter().find(|own| own.device == *device);
        let parts_of = |pid| {
            let pools = report.private_pools(process(pid)?, *device);
            let pools = pools.and_then(|it| it.private_pools.as_deref()).unwrap_or_default();
            Some(parts(on_device(pid)?.breakdown.as_ref()?, pools))
        };
        if let Some(gpu) =
            ledger.as_ref().filter(|it| it.processes.iter().any(|it| on_device(it.pid).is_some()))
        {
            write!(out, "\n{}", table(*device, gpu, parts_of))?;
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
    table(device, gpu, |pid| Some(parts(process_breakdown(pid)?, &[])))
}

fn table(
    device: DeviceName,
    gpu: &GpuBreakdown,
    parts_of: impl Fn(u32) -> Option<Vec<(i64, String)>>,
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
        let parts = parts_of(process.pid).unwrap_or_default();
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

/// The pool's rows: its common part, and then the private pools that are on the device.
fn pool_parts(breakdown: &Breakdown, private: &[PrivatePool]) -> Vec<(i64, String)> {
    let mapped = |it: &PrivatePool| it.reserved_bytes.saturating_sub(it.unmapped_bytes);
    let live = |it: &PrivatePool| it.allocated_bytes.saturating_sub(it.unmapped_tensor_bytes);
    let (all, tensors) = (total(private.iter().map(mapped)), total(private.iter().map(live)));
    let common = [
        (breakdown.tensors_bytes, tensors, "live tensors"),
        (breakdown.idle_cache_bytes, all.saturating_sub(tensors), "idle cache"),
    ];
    // The pools come from a block table, which may be older than the totals.
    if common.iter().any(|&(whole, part, _)| whole.unwrap_or(0) < part) {
        return pool_parts(breakdown, &[]);
    }
    let mut rows = Vec::from_iter(
        common.into_iter().filter_map(|(whole, part, label)| Some((whole? - part, label.into()))),
    );
    let private: Vec<_> = private.iter().filter(|it| mapped(it) > 0).collect();
    let (named, others) = private.split_at(private.len().min(MAX_NAMED_POOLS));
    rows.extend(named.iter().map(|pool| {
        let site = pool.site.as_ref().map(|site| format!(", from {}", location(site)));
        (mapped(pool), pool.name() + &site.unwrap_or_default())
    }));
    if !others.is_empty() {
        let label = format::counted(others.len() as u64, "more private pool", "more private pools");
        rows.push((total(others.iter().copied().map(mapped)), label));
    }
    rows.into_iter().map(|(size, label)| (size as i64, label)).collect()
}

fn parts(breakdown: &Breakdown, private_pools: &[PrivatePool]) -> Vec<(i64, String)> {
    let pool = pool_parts(breakdown, private_pools).into_iter();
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
