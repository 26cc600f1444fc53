use super::stacks::Stacks;
use super::training::{Nest, Phase, Sequence, Training};
use super::trend::Progress;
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

impl Moment<'_> {
    pub fn progress(&self, clock: u64) -> Progress {
        Progress { clock, time: self.time, step: self.training.step, passes: self.training.passes }
    }
}
