//! The node's own counters, read at one moment.

use serde::Serialize;

use super::Gpu;

pub struct NodeReadings {
    pub host: HostInfo,
    pub host_memory: Option<HostMemory>,
    pub sources: Vec<CounterSource>,
    pub gpus: Vec<(Gpu, GpuMemory)>,
}

/// The machine and its operating system.
#[derive(Debug, Serialize)]
pub struct HostInfo {
    pub hostname: Option<String>,
    pub os: Option<String>,
    pub kernel: Option<String>,
    pub architecture: String,
    pub cpus: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct HostMemory {
    pub total: u64,
    pub used: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuMemory {
    pub used: Option<u64>,
    pub free: Option<u64>,
    /// The driver keeps these bytes for itself; they are not part of `used`.
    pub reserved: Option<u64>,
}

/// One vendor's counters, such as NVML, and whether they work here.
#[derive(Clone, Debug, Serialize)]
pub struct CounterSource {
    pub name: &'static str,
    pub available: bool,
    pub version: Option<String>,
    pub reason: Option<String>,
}
