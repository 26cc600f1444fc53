//! Which other tool's file a trace was made from, since that decides what it can show.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Provenance {
    pub file: ImportedFile,
    /// If false, the events' times give only their order. Samples are then a second apart.
    pub has_times: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ImportedFile {
    Snapshot,
    SnapshotWithoutHistory,
    ProfilerTrace,
    MemoryTimeline,
    /// One of so few steps that their own rise would look like growth.
    ShortMemoryTimeline,
    /// From `nvidia-smi --query-gpu`.
    GpuLog,
    /// From `nvidia-smi --query-compute-apps`.
    ProcessLog,
    /// A job's output, with PyTorch's OOM message or `memory_summary()`.
    JobLog,
}

impl ImportedFile {
    /// The value of `imported_from`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Snapshot => "a PyTorch snapshot",
            Self::SnapshotWithoutHistory => "a PyTorch snapshot without history",
            Self::ProfilerTrace => "a PyTorch profiler trace",
            Self::MemoryTimeline | Self::ShortMemoryTimeline => {
                "a PyTorch profiler memory timeline"
            }
            Self::GpuLog => "an nvidia-smi log of GPUs",
            Self::ProcessLog => "an nvidia-smi log of processes",
            Self::JobLog => "a PyTorch job's log",
        }
    }
}
