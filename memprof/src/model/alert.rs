//! Alerts, and the thresholds that raise them.

use serde::{Deserialize, Serialize};

use super::GpuIndex;

/// The levels of memory use at which alerts are raised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thresholds {
    /// `warning` and `critical` are in thousandths of a GPU's capacity.
    pub warning: u16,
    pub critical: u16,
    /// The limit for one process on one device.
    pub bytes: Option<u64>,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { warning: 800, critical: 950, bytes: None }
    }
}

/// A change in a device's or a process's alert state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alert {
    pub kind: AlertKind,
    /// `None` is the host.
    pub gpu: Option<GpuIndex>,
    /// The process, or the one that holds the most.
    pub pid: Option<u32>,
    pub bytes: u64,
    pub limit: Option<u64>,
    /// The idle caches of the traced processes on the device.
    pub reclaimable: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlertKind {
    /// Memory use is back under the level that raised the last alert.
    Cleared,
    /// Only idle caches take the GPU past the warning level.
    Reclaimable,
    Warning,
    Critical,
    Threshold,
    OutOfMemory,
    /// The job collected its garbage and emptied its cache, as the watchdog asked.
    Cleanup,
}
