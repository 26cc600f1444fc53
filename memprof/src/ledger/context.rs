use super::{GpuSnapshots, Stacks};
use crate::model::{Gpu, Level};

/// What a process's events are read against.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub gpus: &'a [Gpu],
    pub level: Level,
    pub stacks: &'a Stacks,
    pub cards: &'a GpuSnapshots,
}
