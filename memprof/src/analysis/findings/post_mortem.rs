//! What an OOM finding reports: its cause, and who held what.

use serde::{Deserialize, Serialize};

use crate::analysis::breakdown::ProcessShare;
use crate::model::Frame;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    LiveTensors,
    Fragmentation,
    CachedByFramework,
    OutsideFramework,
    OtherProcess,
    OversizedRequest,
    MemoryLimit,
}

/// The state of a device at the instant of one OOM.
#[derive(Clone, Debug, Default, Serialize)]
pub struct PostMortem {
    pub seconds: f64,
    /// "framework", the name of the call that failed, or "kernel" for the OOM killer.
    pub failed: String,
    /// The OOM was detected only afterwards, so `allocated_bytes` is the allocator's peak.
    pub is_from_peak: bool,
    pub requested_bytes: Option<u64>,
    pub requested_at: Option<Frame>,
    pub stack: Vec<Frame>,
    pub total_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub idle_cache_bytes: Option<u64>,
    pub largest_free_block_bytes: Option<u64>,
    pub unattributed_bytes: u64,
    /// This list and the next two have the largest few, largest first.
    pub sites: Vec<MemoryConsumer>,
    pub libraries: Vec<MemoryConsumer>,
    pub other_processes: Vec<ProcessShare>,
}

/// A change under which a replay gets past the OOM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Remedy {
    pub kind: String,
    pub action: String,
    /// How much lower the peak is: of reserved for a setting, and else of allocated.
    pub saves_bytes: u64,
    pub is_estimate: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct MemoryConsumer {
    pub site: Option<Frame>,
    pub owner: Option<String>,
    pub before_tracing: bool,
    pub bytes: u64,
}
