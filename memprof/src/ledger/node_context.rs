use super::{GpuSnapshots, Stacks};
use crate::model::Gpu;

/// The node's state, which is needed to interpret a process's events.
#[derive(Clone, Copy)]
pub(super) struct NodeContext<'a> {
    pub gpus: &'a [Gpu],
    /// No probe reports an OOM, so only the allocators' counters can.
    pub is_unprobed: bool,
    pub is_imported: bool,
    pub stacks: &'a Stacks,
    pub gpu_snapshots: &'a GpuSnapshots,
}
