//! What is on this node now, and what memprof can do here.

use serde::Serialize;

use super::DeviceName;
use crate::host::{Gpus, HostMemory, Source, System, process};
use crate::model::{Level, Vendor};

#[derive(Debug, Serialize)]
pub struct NodeInfo {
    pub schema_version: u32,
    pub memprof_version: &'static str,
    pub host: System,
    pub counters: Vec<Source>,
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
    /// Null for the host, and where the driver has no list.
    pub processes: Option<Vec<Tenant>>,
}

#[derive(Debug, Serialize)]
pub struct Tenant {
    pub pid: u32,
    pub user: Option<String>,
    pub command: Option<String>,
    pub used_bytes: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct LevelInfo {
    pub level: Level,
    pub available: bool,
    pub reason: Option<String>,
}

impl NodeInfo {
    /// `probes` says whether they work here, and if not, why.
    pub fn gather(mut gpus: Gpus, probes: &anyhow::Result<()>) -> Self {
        let mut notes = Vec::new();
        let mut devices = Vec::new();
        for (index, gpu) in gpus.indices().zip(gpus.list.clone()) {
            let memory = gpus.memory(index);
            let charges = gpus
                .charges(index)
                .map_err(|reason| notes.push(format!("gpu:{index}: {reason}.")))
                .ok();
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
                processes: charges.map(tenants),
            });
        }
        let memory = HostMemory::read();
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
            host: System::describe(),
            counters: gpus.sources,
            devices,
            levels: levels.into(),
            notes,
        }
    }
}

/// Largest first.
fn tenants(charges: crate::host::Charges) -> Vec<Tenant> {
    let mut tenants: Vec<_> = charges
        .into_iter()
        .map(|(pid, used_bytes)| {
            let command =
                Some(process::command(pid).join(" ")).filter(|command| !command.is_empty());
            Tenant { pid, user: process::user_name(pid), command, used_bytes }
        })
        .collect();
    tenants.sort_by_key(|tenant| std::cmp::Reverse(tenant.used_bytes));
    tenants
}
