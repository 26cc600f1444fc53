//! Infers what a tensor is for, from the phase in which it was made and how long it lived.

use serde::Serialize;

use super::training::{Phase, Sequence, Training};
use crate::model::Role;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Roles {
    pub parameters: u64,
    pub gradients: u64,
    pub optimizer_state: u64,
    pub activations: u64,
    pub other: u64,
    /// Blocks older than the trace, whose role cannot be inferred.
    pub before_tracing: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct BlockOrigin {
    pub phase: Phase,
    pub step: u32,
    pub sequence: Sequence,
}

impl BlockOrigin {
    pub fn outlived_its_backward_pass(self, training: &Training) -> bool {
        self.phase == Phase::Backward && self.sequence < training.backward_ended
    }

    /// The role of a block that is being freed or, if `is_live`, of one that never was.
    /// `renews_gradients` says that the job frees them after each step, as `zero_grad()` does by
    /// default. A block from before the trace has none.
    pub fn role(self, is_live: bool, renews_gradients: bool, training: &Training) -> Option<Role> {
        // A leak or cuBLAS's workspace outlives its step, and is no activation.
        let is_long_lived = training.step.saturating_sub(self.step) >= 2;
        Some(match self.phase {
            Phase::BeforeTracing => return None,
            Phase::Setup if is_live || training.backward_ended > 0 => Role::Parameter,
            Phase::Forward if !is_long_lived => Role::Activation,
            Phase::Optimizer if self.sequence < training.optimizer_ended => Role::OptimizerState,
            _ if self.outlived_its_backward_pass(training)
                && !(is_long_lived && renews_gradients) =>
            {
                Role::Gradient
            }
            _ => Role::Other,
        })
    }
}

impl Roles {
    pub(super) fn add(&mut self, role: Option<Role>, size: u64) {
        let sum = match role {
            None => &mut self.before_tracing,
            Some(Role::Parameter) => &mut self.parameters,
            Some(Role::Gradient) => &mut self.gradients,
            Some(Role::OptimizerState) => &mut self.optimizer_state,
            Some(Role::Activation) => &mut self.activations,
            Some(Role::Other) => &mut self.other,
        };
        *sum = sum.saturating_add(size);
    }
}
