//! Devices as a process numbers them, and the GPUs of the node.

use serde::{Deserialize, Serialize};

/// A device as one process numbers it. `Visibility` maps it to one of the node's GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Device {
    Gpu(u8),
    /// The thread chose its GPU before tracing began.
    UnknownGpu,
    Cpu,
}

/// A GPU's index in the node's list: NVIDIA's in NVML's order, their MIG instances, then AMD's
/// in the kernel's.
pub type GpuIndex = u16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Vendor {
    Nvidia,
    Amd,
}

/// The fixed properties of one of the node's GPUs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub vendor: Vendor,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub pci_address: Option<String>,
    /// The number in `/dev/nvidiaN` or `/dev/dri/renderDN`.
    pub minor: Option<u32>,
    pub total_bytes: Option<u64>,
}

impl Gpu {
    pub(crate) fn is_mig_instance(&self) -> bool {
        self.uuid.as_deref().is_some_and(|uuid| uuid.starts_with("MIG-"))
    }

    /// The indices of this GPU's MIG instances, which have its minor number.
    pub(crate) fn mig_instances(&self, node: &[Self]) -> impl Iterator<Item = GpuIndex> {
        let is_own = |other: &Self| {
            other.is_mig_instance()
                && !self.is_mig_instance()
                && (other.vendor, other.minor) == (self.vendor, self.minor)
        };
        (0..).zip(node).filter(move |(_, other)| is_own(other)).map(|(index, _)| index)
    }

    /// A GPU with no memory of its own is given the host's total, to the byte.
    pub(crate) fn shares_memory_with(&self, host_bytes: Option<u64>) -> bool {
        host_bytes.is_some() && self.total_bytes == host_bytes
    }
}

/// All processes on one GPU at one moment, traced or not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuSnapshot {
    pub gpu: GpuIndex,
    pub used: Option<u64>,
    /// What the driver keeps for itself; not part of `used`.
    pub reserved: Option<u64>,
    pub tenants: Vec<GpuProcess>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    /// The process's program and script, without arguments.
    pub title: String,
    pub used: Option<u64>,
}
