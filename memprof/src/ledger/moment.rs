use super::stacks::Stacks;
use super::training::{Nest, Phase, Sequence, Training};
use crate::model::{Nanos, StackId};

/// The circumstances of one change to a process's memory.
#[derive(Clone, Copy)]
pub(super) struct Moment<'a> {
    pub time: Nanos,
    pub sequence: Sequence,
    /// These three are an allocation's.
    pub stack: StackId,
    pub phase: Phase,
    pub nest: Nest,
    pub stacks: &'a Stacks,
    pub training: &'a Training,
}
