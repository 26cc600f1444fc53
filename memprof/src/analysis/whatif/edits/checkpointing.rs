//! Checkpoints each layer: frees what it saved for the backward pass, and makes that again there.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::scene::Scene;
use crate::analysis::whatif::sizing::Sizing;
use crate::analysis::whatif::turn::{Allocation, BlockId, Fate, Op, Turn};
use crate::ledger::{Phase, Stacks};
use crate::model::{Frame, FrameId, Origin, StackId};

/// A layer's output is at least its largest lasting block divided by this. A norm's statistics,
/// which come after it, are far smaller.
const OUTPUT_DIVISOR: u64 = 16;

/// The calls that one loop makes to its layers.
struct LayerLoop<'a> {
    calls: Vec<Range<usize>>,
    /// The frames that all the calls share, innermost first.
    frames: &'a [FrameId],
}

/// The line that calls the turn's first repeated layers, outside any wrapper around them.
pub fn layer_loop(turn: &Turn, stacks: &Stacks) -> Option<FrameId> {
    let ids = layer_loops(turn, stacks).first()?.frames;
    let is_named = |frame: &Frame, name| frame.function.as_deref() == Some(name);
    let frames = ids.iter().filter_map(|&id| Some((id, stacks.frame(id)?)));
    let callers = frames.skip_while(|it| !is_named(it.1, "_call_impl"));
    let mut callers = callers.filter(|it| it.1.origin() >= Origin::Package);
    callers.clone().find(|it| is_named(it.1, "forward")).or(callers.next()).map(|it| it.0)
}

pub fn checkpoint(scene: Scene) -> Vec<Op> {
    let Scene { turn, stacks, .. } = scene;
    let mut rewrite = Rewrite::default();
    for layers in layer_loops(turn, stacks) {
        let mut input = None;
        for call in layers.calls {
            input = rewrite.checkpoint_call(scene, call, input);
        }
    }
    let mut ops = Vec::with_capacity(turn.ops.len());
    for (index, op) in turn.ops.iter().enumerate() {
        ops.extend(rewrite.before.remove(&index).into_iter().flatten());
        ops.extend((!rewrite.dropped.contains(&index)).then(|| op.clone()));
    }
    ops.extend(rewrite.before.into_values().flatten());
    ops
}

#[derive(Default)]
struct Rewrite {
    /// The ops to insert before each index.
    before: BTreeMap<usize, Vec<Op>>,
    dropped: FxHashSet<usize>,
}

impl Rewrite {
    /// Returns the call's output, which is the next one's input.
    fn checkpoint_call(
        &mut self,
        scene: Scene,
        call: Range<usize>,
        input: Option<Allocation>,
    ) -> Option<Allocation> {
        let Scene { turn, sizings, survey, .. } = scene;
        let granted = |index: usize| match &turn.ops[index] {
            Op::Alloc(block) => Some((sizings[index] == Sizing::Cast, block)),
            _ => None,
        };
        let lasting = call.clone().filter_map(granted).filter(|it| it.1.freed_at() >= call.end);
        let results = lasting.clone().filter(|it| !it.0).map(|it| it.1);
        let largest = results.clone().map(|it| it.size).max()?;
        let output = *results.rev().find(|it| it.size >= largest / OUTPUT_DIVISOR)?;
        let is_saved = |block: &Allocation| {
            block.id != output.id
                && (turn.is_freed_by_backward(block)
                    || scene.is_fatal() && block.fate == Fate::Later)
        };
        let saved: Vec<_> = lasting.filter(|it| is_saved(it.1)).collect();
        let forward_end = turn.backward.as_ref().map_or(turn.ops.len(), |it| it.start);
        for &(is_cast, block) in &saved {
            // Autocast caches its copies of the trained weights until the forward pass ends.
            let gradients = &survey.model.gradients;
            let is_cached =
                is_cast && (gradients.is_empty() || gradients.contains_key(&(2 * block.size)));
            self.insert(if is_cached { forward_end } else { call.end }, [Op::Free(block.id)]);
        }
        let frees = saved.iter().map(|it| it.1.freed_at());
        let (Some(first), Some(last)) = (frees.clone().min(), frees.max()) else {
            return Some(output);
        };
        if first < turn.ops.len() {
            let is_free = |op: &Op| matches!(op, Op::Free(_));
            let start = turn.ops[..first].iter().rposition(is_free).map_or(0, |it| it + 1);
            self.insert(start.max(forward_end), recomputed(&turn.ops[call], forward_end, is_saved));
        }
        if let Some(input) = input.filter(|it| it.freed_at() < last) {
            self.dropped.insert(input.freed_at());
            self.insert(last.saturating_add(1), [Op::Free(input.id)]);
        }
        Some(output)
    }

    fn insert(&mut self, index: usize, ops: impl IntoIterator<Item = Op>) {
        self.before.entry(index).or_default().extend(ops);
    }
}

/// The call's ops once more. What it saves is then freed by the recorded backward pass.
fn recomputed(call: &[Op], forward_end: usize, is_saved: impl Fn(&Allocation) -> bool) -> Vec<Op> {
    let (mut ops, mut temporaries) = (Vec::new(), Vec::<BlockId>::new());
    // A temporary gets another id, since the call's output may be among them and still alive.
    let twin = |id: BlockId| !id;
    for op in call {
        match op {
            Op::Alloc(block) if is_saved(block) => ops.push(op.clone()),
            Op::Alloc(block) if block.freed_at() < forward_end => {
                temporaries.push(block.id);
                ops.push(Op::Alloc(Allocation { id: twin(block.id), ..*block }));
            }
            Op::Free(id) => ops.push(Op::Free(twin(*id))),
            _ => {}
        }
    }
    ops.extend(temporaries.into_iter().map(|id| Op::Free(twin(id))));
    ops
}

/// A layer's call begins where the same frames recur in another module.
fn layer_loops<'a>(turn: &Turn, stacks: &'a Stacks) -> Vec<LayerLoop<'a>> {
    let mut requests: Vec<(usize, StackId)> = turn
        .requests()
        .filter(|it| it.1.phase == Phase::Forward)
        .map(|it| (it.0, it.1.at.stack))
        .collect();
    let end = requests.last().map_or(0, |it| it.0 + 1);
    requests.dedup_by_key(|it| it.1);
    let plain = |stack| stacks.stack(stack).module.map(|it| it.1);
    // The position of each request's next one with the same frames.
    let (mut next, mut seen) = (vec![None; requests.len()], FxHashMap::default());
    for (position, &(_, stack)) in requests.iter().enumerate().rev() {
        next[position] = plain(stack).and_then(|it| seen.insert(it, position));
    }
    let (mut loops, mut position) = (Vec::new(), 0);
    while let Some(&(_, first)) = requests.get(position) {
        let Some(second) = next[position].filter(|&it| requests[it].1 != first) else {
            position += 1;
            continue;
        };
        let frames = &stacks.stack(first).stack.frames;
        let shared = |&(_, stack): &(usize, StackId)| {
            let other = stacks.stack(stack).stack.frames.iter().rev();
            frames.iter().rev().zip(other).take_while(|(a, b)| a == b).count()
        };
        let depth = requests[position..second].iter().map(shared).min().unwrap_or(0);
        let length = requests[position..].iter().take_while(|it| shared(it) >= depth).count();
        let inside = requests[position..][..length].iter();
        let mut bounds: Vec<_> =
            inside.filter(|it| plain(it.1) == plain(first)).map(|it| it.0).collect();
        position += length;
        bounds.push(requests.get(position).map_or(end, |it| it.0));
        let calls = bounds.array_windows().map(|&[start, end]| start..end).collect();
        loops.push(LayerLoop { calls, frames: &frames[frames.len() - depth..] });
    }
    loops
}
