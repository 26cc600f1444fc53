//! The result of `info`: the node's devices and processes, and which levels work on it.

use serde::Serialize;

use super::breakdown::{Breakdown, GpuBreakdown, gpu_breakdown};
use super::detail::Detail;
use super::device_name::DeviceName;
use super::device_view::device_views;
use super::devices::{Measure, summarize_devices};
use super::node_notes::node_notes;
use crate::ledger::Ledger;
use crate::model::{
    CounterSource, GpuProcess, GpuSnapshot, HostInfo, Identity, Level, NodeReadings, Vendor,
};

#[derive(Debug, Serialize)]
pub struct NodeInfo {
    pub schema_version: u32,
    pub memprof_version: &'static str,
    pub host: HostInfo,
    pub counters: Vec<CounterSource>,
    pub devices: Vec<DeviceInfo>,
    pub levels: Vec<LevelInfo>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct DeviceInfo {
    pub device: DeviceName,
    pub vendor: Option<Vendor>,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub pci_address: Option<String>,
    pub total_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub driver_reserved_bytes: Option<u64>,
    /// The list is null for the host, and where the driver gives none.
    pub processes: Option<Vec<GpuProcessInfo>>,
    /// The GPU's memory breakdown.
    pub ledger: Option<GpuBreakdown>,
}

#[derive(Debug, Serialize)]
pub struct GpuProcessInfo {
    pub pid: u32,
    #[serde(flatten)]
    pub identity: Identity,
    pub command: Option<String>,
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub breakdown: Option<Breakdown>,
    /// The reason that `allocated_bytes` is null.
    pub unknown: Option<&'static str>,
}

#[derive(Debug, Serialize)]
pub struct LevelInfo {
    pub level: Level,
    pub available: bool,
    pub reason: Option<String>,
}

impl NodeInfo {
    /// `now` is a snapshot of the node. `probes` says whether they work here, and if not, why.
    pub fn new(readings: NodeReadings, now: &Ledger, probes: &anyhow::Result<()>) -> Self {
        let mut devices = Vec::new();
        for (index, (gpu, memory)) in (0..).zip(readings.gpus) {
            let snapshot = now.cards.latest(index);
            devices.push(DeviceInfo {
                device: DeviceName::Gpu(index),
                vendor: Some(gpu.vendor),
                name: gpu.name,
                uuid: gpu.uuid,
                pci_address: gpu.pci_address,
                total_bytes: gpu.total_bytes,
                used_bytes: memory.used,
                free_bytes: memory.free,
                driver_reserved_bytes: memory.reserved,
                processes: snapshot.map(|snapshot| processes(now, snapshot)),
                ledger: snapshot.and_then(|snapshot| gpu_breakdown(now, 0, snapshot)),
            });
        }
        let memory = readings.host_memory;
        devices.push(DeviceInfo {
            device: DeviceName::Cpu,
            vendor: None,
            name: None,
            uuid: None,
            pci_address: None,
            total_bytes: memory.map(|memory| memory.total),
            used_bytes: memory.map(|memory| memory.used),
            free_bytes: memory.map(|memory| memory.total.saturating_sub(memory.used)),
            driver_reserved_bytes: None,
            processes: None,
            ledger: None,
        });
        let levels = Level::ALL.map(|level| {
            let reason =
                probes.as_ref().err().filter(|_| level > Level::Counters).map(ToString::to_string);
            LevelInfo { level, available: reason.is_none(), reason }
        });
        let memprof_version = env!("CARGO_PKG_VERSION");
        Self {
            schema_version: 1,
            memprof_version,
            host: readings.host,
            counters: readings.sources,
            devices,
            levels: levels.into(),
            notes: node_notes(now).into_iter().chain(sleep_notes(now)).collect(),
        }
    }
}

fn sleep_notes(now: &Ledger) -> impl Iterator<Item = String> {
    let views = now.processes().iter().flat_map(|process| device_views(now, process));
    views
        .filter_map(|it| Some(format!("Process {}: {}", it.process.id.pid(), it.sleep_note(None)?)))
}

/// The processes on a GPU, largest first.
fn processes(now: &Ledger, snapshot: &GpuSnapshot) -> Vec<GpuProcessInfo> {
    let describe = |process: &GpuProcess| {
        let found = now.process_with_pid(process.pid);
        let devices =
            found.into_iter().flat_map(|it| summarize_devices(now, it, Detail::default()));
        let device =
            devices.into_iter().find(|device| device.device == DeviceName::Gpu(snapshot.gpu));
        let device = device.as_ref();
        GpuProcessInfo {
            pid: process.pid,
            identity: found.map(|it| it.identity.clone()).unwrap_or_default(),
            command: found.map(|it| it.command.join(" ")).filter(|command| !command.is_empty()),
            allocated_bytes: device.and_then(|device| device.allocated_bytes),
            reserved_bytes: device.and_then(|device| device.reserved_bytes),
            used_bytes: process.used,
            breakdown: device.and_then(|device| device.breakdown.clone()),
            unknown: device.map_or(Some("the process is not in memprof's PID namespace"), |it| {
                it.unknown_reason(Measure::Allocated)
            }),
        }
    };
    let mut processes: Vec<_> = snapshot.tenants.iter().map(describe).collect();
    processes.sort_by_key(|process| std::cmp::Reverse(process.used_bytes));
    processes
}
