//! Infers what a tensor is for, from the phase in which it was made and how long it lived.

use serde::Serialize;

use super::training::{Phase, Sequence, Training};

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
}

impl Roles {
    /// Counts a block that is being freed or, if `is_live`, one that never was. `renews_gradients`
    /// says that the job frees them after each step, as `zero_grad()` does by default.
    pub(super) fn add(
        &mut self,
        size: u64,
        origin: BlockOrigin,
        is_live: bool,
        renews_gradients: bool,
        training: &Training,
    ) {
        // A leak or cuBLAS's workspace outlives its step, and is no activation.
        let is_long_lived = training.step.saturating_sub(origin.step) >= 2;
        let role = match origin.phase {
            Phase::BeforeTracing => &mut self.before_tracing,
            Phase::Setup if is_live || training.backward_ended > 0 => &mut self.parameters,
            Phase::Forward if !is_long_lived => &mut self.activations,
            Phase::Optimizer if origin.sequence < training.optimizer_ended => {
                &mut self.optimizer_state
            }
            _ if origin.outlived_its_backward_pass(training)
                && !(is_long_lived && renews_gradients) =>
            {
                &mut self.gradients
            }
            _ => &mut self.other,
        };
        *role = role.saturating_add(size);
    }
}
