use super::{GpuSnapshots, Stacks};
use crate::model::{Gpu, Level};

/// The node's state, which is needed to interpret a process's events.
#[derive(Clone, Copy)]
pub(super) struct NodeContext<'a> {
    pub gpus: &'a [Gpu],
    pub level: Level,
    pub stacks: &'a Stacks,
    pub gpu_snapshots: &'a GpuSnapshots,
}
