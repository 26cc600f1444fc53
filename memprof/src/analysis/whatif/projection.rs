//! Guesses the rest of the turn that an OOM cut short, from the turn before it. A change that gets
//! past the failed request by a little often fails at the next.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::sizing::{Sizer, Sizing};
use super::turn::{Allocation, BlockId, Fate, Op, Turn};
use super::turn_builder::MAX_REQUEST_BYTES;
use crate::ledger::Phase;
use crate::model::StackId;

/// Projected blocks have the ids of their models plus this.
const FIRST_ID: BlockId = 1 << 62;
/// Two turns are alike if this share of the requests pair up, with sizes that are equal or in one ratio.
const MIN_PAIRED_SHARE: f64 = 0.75;
const MAX_RATIO_ERROR: f64 = 0.01;

/// `cut` with the `refused` request granted, and the rest of `previous` after it, scaled to this
/// turn's input. `None` if the two are not alike.
pub(super) fn completed(
    previous: &Turn,
    cut: &Turn,
    refused: BlockId,
    sizer: &Sizer,
) -> Option<Turn> {
    let backward = previous.backward.clone().filter(|_| previous.is_whole)?;
    let sizings = sizer.sizings(previous);
    // The first step also makes workspaces and the optimizer's state.
    let recurs = |index: usize, block: &Allocation| {
        let is_lasting = block.fate == Fate::Later && sizings[index] == Sizing::Fixed;
        !is_lasting || sizer.is_gradient(previous, block)
    };
    let models =
        previous.requests().filter(|&(index, it)| recurs(index, it) && !previous.is_scratch(index));
    let mut by_stack: FxHashMap<StackId, VecDeque<_>> = FxHashMap::default();
    models.clone().for_each(|it| by_stack.entry(it.1.at.stack).or_default().push_back(it));

    let (end, failed) = cut.requests().find(|it| it.1.id == refused)?;
    let granted = cut.requests().filter(|it| it.0 < end && !cut.is_scratch(it.0));
    let partner = |(_, block): (usize, &Allocation)| {
        Some((by_stack.get_mut(&block.at.stack)?.pop_front()?, *block))
    };
    let mut pairs: Vec<_> = granted.clone().filter_map(partner).collect();
    let last = pairs.last()?.0.0;
    let next @ (resume, _) = models.clone().find(|it| it.0 > last)?;
    pairs.push((next, *failed));

    let ratio_of = |((_, model), block): &((usize, &Allocation), Allocation)| {
        block.size as f64 / model.size as f64
    };
    let mut ratios: Vec<_> =
        pairs.iter().filter(|it| sizings[it.0.0] == Sizing::PerSample).map(ratio_of).collect();
    ratios.sort_by(f64::total_cmp);
    let ratio = ratios.get(ratios.len() / 2).copied().unwrap_or(1.0);
    let is_alike = |it: &f64| *it == 1.0 || (it / ratio - 1.0).abs() <= MAX_RATIO_ERROR;
    let alike = pairs.iter().map(ratio_of).filter(is_alike).count();
    if (alike as f64) < MIN_PAIRED_SHARE * (granted.count() + 1) as f64 {
        return None;
    }

    let ids: FxHashMap<_, _> = pairs.iter().map(|it| (it.0.1.id, it.1.id)).collect();
    let mut ops = [&cut.ops[..end], &[Op::Alloc(*failed)]].concat();
    let mut range = cut.backward.as_ref().map_or(0..0, |it| it.start..it.end.min(ops.len()));
    for (index, op) in previous.ops.iter().enumerate().skip(resume + 1) {
        if index == backward.start {
            // The last step's gradients go by now at the latest.
            let old = previous
                .requests()
                .filter(|it| previous.ends_step && sizer.is_gradient(previous, it.1));
            ops.extend(old.map(|it| Op::Free(it.1.id)));
            range.start = ops.len();
        }
        match op {
            Op::Alloc(model) if recurs(index, model) => {
                let scale = if sizings[index] == Sizing::PerSample { ratio } else { 1.0 };
                let size = ((model.size as f64 * scale) as u64).clamp(1, MAX_REQUEST_BYTES);
                ops.push(Op::Alloc(Allocation { id: FIRST_ID + model.id, size, ..*model }));
                // What outlives its turn replaces its model, unless that has gone.
                let outlives = model.freed_at() == usize::MAX && model.phase != Phase::Optimizer;
                ops.extend(outlives.then_some(Op::Free(model.id)));
            }
            Op::Free(id) => ops.push(Op::Free(ids.get(id).copied().unwrap_or(FIRST_ID + id))),
            _ => {}
        }
        range.end = if backward.contains(&index) { ops.len() } else { range.end };
    }
    set_fates(&mut ops);
    Some(Turn { number: cut.number + 1, ops, backward: Some(range), is_whole: true, ..*cut })
}

fn set_fates(ops: &mut [Op]) {
    let mut frees = FxHashMap::default();
    for (index, op) in ops.iter_mut().enumerate().rev() {
        match op {
            Op::Free(id) => drop(frees.insert(*id, Fate::InTurn(index as u32))),
            Op::Alloc(block) => {
                block.fate =
                    frees.remove(&block.id).unwrap_or(Fate::InNextTurn { before_backward: true })
            }
            _ => {}
        }
    }
}
