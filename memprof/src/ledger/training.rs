//! Follows a process's training loop by PyTorch's ranges and backward passes: its step, the phase
//! of each allocation, and the ranges around it.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::evaluation::{Evaluation, Stretch};
use super::stacks::{KnownStack, Stacks};
use crate::model::{Event, FrameId, Mark, Nanos, RangeId, StackId};

const MAX_RANGE_DEPTH: usize = 64;
const MAX_SPANS: usize = 600;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    BeforeTracing,
    /// Before the first sign of a training or inference loop.
    Setup,
    DataLoading,
    Forward,
    Backward,
    Optimizer,
    /// Between a backward pass and the optimizer, as when gradients are clipped.
    Other,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::BeforeTracing => "before tracing",
            Self::Setup => "setup",
            Self::DataLoading => "data loading",
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Optimizer => "optimizer",
            Self::Other => "other",
        }
    }
}

/// Identifies a path of nested ranges. 0 is the empty path.
pub(super) type RangePathId = u32;

/// Events are numbered within their process, so that any two have an order.
pub(super) type Sequence = u64;

#[derive(Clone, Copy, Debug, Default)]
pub struct RangeTimes {
    pub calls: u64,
    /// The total duration of the calls that have ended.
    pub time: Nanos,
}

#[derive(Debug, Default)]
pub struct Training {
    /// The current step, which is 0 during setup. A step ends when `Optimizer.step` does.
    pub step: u32,
    /// There has been a sign of a training or inference loop.
    pub has_loop: bool,
    /// The number of passes. A pass begins when a model call or a backward pass repeats, so a loop
    /// needs no optimizer to be counted.
    pub passes: u32,
    /// The pass in which the last backward pass began.
    last_backward: u32,
    /// For each line that calls a model: the stack of a call's first allocation, and the last
    /// call's pass.
    forward_passes: FxHashMap<FrameId, (StackId, u32)>,
    pub ranges: BTreeMap<RangeId, RangeTimes>,
    /// The longest calls of the ranges, each with when it began and ended.
    pub spans: Vec<(RangeId, Nanos, Nanos)>,
    min_span_ns: Nanos,
    /// When the last backward pass and the last optimizer step ended, or 0 if none has.
    pub(super) backward_ended: Sequence,
    pub(super) optimizer_ended: Sequence,
    is_after_backward: bool,
    is_in_backward: bool,
    backward_thread: u32,
    /// The last step that had a backward pass or an optimizer's step.
    last_trained_step: u32,
    evaluation: Evaluation,
    /// Each thread's open ranges, outermost first.
    open: FxHashMap<u32, Vec<OpenRange>>,
    /// Each path's innermost range, and the path around that range.
    range_paths: Vec<(RangeId, RangePathId)>,
    range_path_ids: FxHashMap<(RangeId, RangePathId), RangePathId>,
}

#[derive(Clone, Copy, Debug)]
struct OpenRange {
    name: RangeId,
    began: Nanos,
    range_path: RangePathId,
    /// The range's own phase, or that of a range around it.
    phase: Option<Phase>,
    in_optimizer_step: bool,
}

impl Training {
    /// A job that is attached to late is past its setup.
    pub(crate) fn skip_setup(&mut self) {
        self.step = self.step.max(1);
    }

    pub(crate) fn has_backward(&self) -> bool {
        self.backward_thread != 0
    }

    /// Whether the last allocation was an evaluation's, by what is known so far. Its [`Phase`] does
    /// not say.
    pub(crate) fn is_evaluating(&self) -> bool {
        self.is_evaluation(self.stretch())
    }

    pub(super) fn backward_passes(&self) -> u64 {
        self.evaluation.backward_passes()
    }

    pub(super) fn stretch(&self) -> Stretch {
        self.evaluation.stretch()
    }

    pub(super) fn is_evaluation(&self, stretch: Stretch) -> bool {
        self.evaluation.is_evaluation(stretch)
    }

    /// The last step of a job that trains. What follows its last optimizer step is none, unless the
    /// trace `is_cut_short` in a forward pass.
    pub(crate) fn last_step(&self, is_cut_short: bool) -> Option<u32> {
        let is_under_way = is_cut_short && self.evaluation.awaits_backward();
        self.has_backward().then_some(if is_under_way { self.step } else { self.last_trained_step })
    }

    /// Whether a free at this moment is worth a call of [`Self::on_backward_free`].
    pub(super) fn watches_frees(&self) -> bool {
        self.is_in_backward && self.evaluation.has_untrained_calls()
    }

    pub(super) fn on_backward_free(&mut self, allocated_by: &KnownStack) {
        self.evaluation.on_backward_free(allocated_by);
    }

    fn end_setup(&mut self) {
        self.has_loop = true;
        self.skip_setup();
    }

    pub(crate) fn mark(&mut self, mark: Mark, event: &Event, sequence: Sequence, stacks: &Stacks) {
        match mark {
            Mark::RangeEntered(name) => self.enter(name, event, stacks.range_name(name)),
            Mark::RangeLeft => self.leave(event, sequence),
            Mark::BackwardBegan => {
                self.end_setup();
                self.backward_thread = event.thread;
                count_repeat(&mut self.last_backward, &mut self.passes);
                self.is_in_backward = true;
                self.evaluation.on_backward(self.step);
                if !self.is_evaluating() {
                    self.last_trained_step = self.step;
                }
            }
            Mark::BackwardEnded => {
                (self.backward_ended, self.is_after_backward) = (sequence, true);
                self.is_in_backward = false;
            }
        }
    }

    /// The phase and the ranges of an allocation.
    #[inline]
    pub(crate) fn classify(
        &mut self,
        thread: u32,
        id: StackId,
        stack: &KnownStack,
    ) -> (Phase, RangePathId) {
        if let Some(caller) = stack.module_call {
            // A model that is built anew has other modules, and is called in the same way.
            let id = stack.module.map_or(id, |(_, plain)| plain);
            let (first, last) = self.forward_passes.entry(caller).or_insert((id, 0));
            if *first == id {
                count_repeat(last, &mut self.passes);
            }
        }
        self.evaluation.on_allocation(thread, id, stack, self.passes);
        let thread = if stack.stack.in_backward { self.backward_thread } else { thread };
        let range = self.open.get(&thread).and_then(|open| open.last()).copied();
        let phase = match range.and_then(|range| range.phase) {
            _ if stack.stack.in_backward => Phase::Backward,
            Some(Phase::DataLoading) => Phase::DataLoading,
            // A module call wins over the optimizer's range, whose closure may run the forward
            // pass.
            _ if stack.module_call.is_some() => {
                self.end_setup();
                Phase::Forward
            }
            Some(phase) => phase,
            // A batch is often fetched, for its shape, before the model is built.
            None if self.step == 0 || (self.passes == 0 && stack.is_loading) => Phase::Setup,
            None if self.is_after_backward => Phase::Other,
            None => Phase::Forward,
        };
        (phase, range.map_or(0, |range| range.range_path))
    }

    pub(super) fn ranges_in(&self, range_path: RangePathId) -> impl Iterator<Item = RangeId> {
        let get =
            |range_path: RangePathId| self.range_paths.get((range_path as usize).checked_sub(1)?);
        std::iter::successors(get(range_path), move |&&(_, outer)| get(outer))
            .map(|&(name, _)| name)
    }

    fn enter(&mut self, name: RangeId, event: &Event, text: &str) {
        let own_phase =
            [("Optimizer.", Phase::Optimizer), ("enumerate(DataLoader)", Phase::DataLoading)]
                .into_iter()
                .find_map(|(prefix, phase)| text.starts_with(prefix).then_some(phase));
        if own_phase.is_some() {
            self.end_setup();
        }
        if own_phase == Some(Phase::Optimizer) {
            self.evaluation.on_optimizer();
        }
        self.ranges.entry(name).or_default().calls += 1;

        let open = self.open.entry(event.thread).or_default();
        if open.len() == MAX_RANGE_DEPTH {
            // The events that ended these ranges must have been lost.
            open.clear();
        }
        let outer = open.last();
        let key = (name, outer.map_or(0, |outer| outer.range_path));
        let range_path = *self.range_path_ids.entry(key).or_insert_with(|| {
            self.range_paths.push(key);
            self.range_paths.len() as RangePathId
        });
        let phase = own_phase.or(outer.and_then(|outer| outer.phase));
        let in_optimizer_step = text.starts_with("Optimizer.step")
            || outer.is_some_and(|outer| outer.in_optimizer_step);
        open.push(OpenRange { name, began: event.time, range_path, phase, in_optimizer_step });
    }

    fn leave(&mut self, event: &Event, sequence: Sequence) {
        let Some(open) = self.open.get_mut(&event.thread) else { return };
        let Some(range) = open.pop() else { return };
        if !open.iter().any(|outer| outer.name == range.name) {
            let times = self.ranges.entry(range.name).or_default();
            times.time = times.time.saturating_add(event.time.saturating_sub(range.began));
        }
        if event.time.saturating_sub(range.began) >= self.min_span_ns {
            self.spans.push((range.name, range.began, event.time));
        }
        while self.spans.len() > MAX_SPANS {
            self.min_span_ns = self.min_span_ns.saturating_add(self.min_span_ns / 4 + 1000);
            self.spans.retain(|&(_, began, ended)| ended.saturating_sub(began) >= self.min_span_ns);
        }
        if range.in_optimizer_step && !open.last().is_some_and(|outer| outer.in_optimizer_step) {
            self.optimizer_ended = sequence;
            // Several optimizers after one backward pass make one step.
            if std::mem::take(&mut self.is_after_backward) || self.backward_ended == 0 {
                self.last_trained_step = self.step;
                self.step = self.step.saturating_add(1);
            }
        }
        if open.is_empty() {
            self.open.remove(&event.thread);
        }
    }
}

fn count_repeat(last_pass: &mut u32, passes: &mut u32) {
    *passes = passes.saturating_add(u32::from(last_pass == passes));
    *last_pass = *passes;
}
