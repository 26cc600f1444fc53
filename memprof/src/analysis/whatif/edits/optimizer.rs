//! Changes the optimizer's temporaries and its state.

use rustc_hash::FxHashMap;

use super::scene::Scene;
use crate::analysis::whatif::turn::{Allocation, Op, SPARE_ID};
use crate::ledger::{Phase, Stacks};
use crate::model::{Frame, StackId};

/// 8-bit optimizers keep the state of a parameter with fewer than 4,096 elements in float32.
const MIN_SHRUNK_BYTES: u64 = 4096 * 4;

/// The line in a function of `torch.optim` that updates all parameters at once, if the stack has one.
pub fn foreach_frame(stacks: &Stacks, stack: StackId) -> Option<&Frame> {
    let is_foreach = |name: &str| name.starts_with("_multi_tensor_");
    stacks.frames(stack).find(|it| it.function.as_deref().is_some_and(is_foreach))
}

/// A list with a temporary for each parameter becomes a loop. Adam's makes a square root and a
/// quotient, and keeps the quotient until the next parameter has made both.
pub fn without_foreach(Scene { turn, stacks, .. }: Scene) -> Vec<Op> {
    let (mut ops, mut is_foreach) = (Vec::new(), FxHashMap::default());
    let mut latest = FxHashMap::default();
    for op in &turn.ops {
        let temporary = op.request().filter(|block| {
            block.phase == Phase::Optimizer
                && *is_foreach
                    .entry(block.at.stack)
                    .or_insert_with(|| foreach_frame(stacks, block.at.stack).is_some())
        });
        match temporary {
            Some(block) => {
                let root = Op::Alloc(Allocation { id: SPARE_ID, ..*block });
                ops.extend([root, op.clone(), Op::Free(SPARE_ID)]);
                ops.extend(latest.insert(block.at.stack, block.id).map(Op::Free));
            }
            None => ops.push(op.clone()),
        }
    }
    ops
}

/// The temporaries shrink too, since they follow the state.
pub fn shrink_state(scene: Scene, divisor: u64, spares_embeddings: bool) -> Vec<Op> {
    let model = &scene.survey.model;
    let is_spared = |block: &Allocation| {
        let module = || model.tensor(block.id)?.module;
        block.size < MIN_SHRUNK_BYTES
            || spares_embeddings && module().is_some_and(|it| model.embeddings.contains(&it))
    };
    let size = |block: &Allocation| {
        let shrinks = block.phase == Phase::Optimizer && !is_spared(block);
        if shrinks { block.size.div_ceil(divisor) } else { block.size }
    };
    scene.turn.ops.iter().map(|op| op.resized(size)).collect()
}
