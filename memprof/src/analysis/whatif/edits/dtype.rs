//! Keeps a float32 model in bfloat16. A trace has no dtypes, so this is an estimate.

use super::scene::Scene;
use crate::analysis::whatif::sizing::Sizing;
use crate::analysis::whatif::turn::{Allocation, Op};
use crate::ledger::Phase;

pub fn narrow(Scene { turn, sizings, survey, .. }: Scene) -> Vec<Op> {
    let model = &survey.model;
    // Under autocast, most activations have 16 bits already.
    let has_autocast = sizings.contains(&Sizing::Cast);
    let is_float32 = |block: &Allocation, sizing| match model
        .tensor(block.id)
        .and_then(|it| it.dtype.as_deref())
    {
        Some(dtype) => dtype == "float32",
        None if sizing == Sizing::PerSample => !has_autocast,
        None => block.phase == Phase::Setup || model.setup_sizes.contains(&block.size),
    };
    let narrowed = |(op, &sizing): (&Op, &Sizing)| match (op, sizing) {
        (Op::Alloc(_), Sizing::Cast) => None,
        _ => Some(
            op.resized(|it| if is_float32(it, sizing) { it.size.div_ceil(2) } else { it.size }),
        ),
    };
    turn.ops.iter().zip(sizings).filter_map(narrowed).collect()
}
