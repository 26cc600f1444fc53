//! Finds what a history does not state: backward passes, optimizer steps, and why a cache was emptied.

use super::entry::{Action, Entry, Marks};
use super::frames::Frames;

/// Tells a retry from `empty_cache()`, in one device's history.
pub fn mark_releases(history: &mut [Entry], frames: &Frames) {
    let is_release = |it: &Entry| it.action.releases_memory();
    let mut start = 0;
    while let Some(offset) = history[start..].iter().position(is_release) {
        let first = start + offset;
        let is_part = |it: &&Entry| is_release(it) || it.action == Action::FreeCompleted;
        start = first + history[first..].iter().take_while(is_part).count();
        let stack = history[first].stack;
        // A retry gives the segments that it releases the stack of its request.
        let is_retry = history.get(start).is_some_and(|next| match next.action {
            _ if frames.facts(stack).is_in_empty_cache => false,
            Action::SegmentAlloc | Action::SegmentMap => stack != 0 && next.stack == stack,
            action => action == Action::Oom,
        });
        history[first].marks.add(if is_retry { Marks::RETRY } else { Marks::EMPTY_CACHE });
    }
}

/// Follows the job's loop through the entries of all its devices, in order.
#[derive(Default)]
pub struct PhaseTracker {
    /// Before PyTorch 2.5 there are no annotations, and only the stacks show an optimizer's step.
    infers_steps: bool,
    is_in_step: bool,
    is_in_backward: bool,
    /// The stack that has just called `backward()`, or whose call is running.
    caller: Option<u32>,
}

impl PhaseTracker {
    pub fn new(infers_steps: bool) -> Self {
        Self { infers_steps, ..Self::default() }
    }

    /// Adds the entry's marks, and replaces the file's stack with the trace's.
    pub fn apply(&mut self, entry: &mut Entry, frames: &mut Frames) {
        let (stack, facts) = (entry.stack, frames.facts(entry.stack));
        let is_request = matches!(entry.action, Action::Alloc | Action::Oom);
        let is_free = matches!(entry.action, Action::Free | Action::FreeRequested);
        // With Python's frames alone, the engine's thread has none.
        let is_engine = facts.is_engine || stack == 0 && self.caller.is_some();
        let is_callers_thread = facts.root.is_some()
            && self.caller.is_none_or(|caller| frames.facts(caller).root == facts.root);
        let is_outside = !is_engine && is_callers_thread;
        // An optimizer that allocates nothing shows only by its range.
        let has_ended = entry.action == Action::OptimizerEntered;
        if is_outside && (is_request || is_free && self.is_in_backward) || has_ended {
            if std::mem::take(&mut self.is_in_backward) {
                entry.marks.add(Marks::BACKWARD_ENDED);
            }
            // `backward()` starts by making the gradient of the loss.
            self.caller = (is_request && facts.calls_backward()).then_some(stack);
        }
        if !is_request {
            entry.stack = 0;
            return;
        }
        // A step's closure may run the backward pass.
        let is_in_step = if is_outside { facts.is_in_optimizer_step } else { self.is_in_step };
        if self.infers_steps && std::mem::replace(&mut self.is_in_step, is_in_step) != is_in_step {
            entry.marks.add(if is_in_step { Marks::STEP_ENTERED } else { Marks::STEP_LEFT });
        }
        if !is_engine {
            entry.stack = frames.plain(stack);
            return;
        }
        if !std::mem::replace(&mut self.is_in_backward, true) {
            entry.marks.add(Marks::BACKWARD_BEGAN);
        }
        entry.stack = frames.in_backward(stack, self.caller);
    }
}
