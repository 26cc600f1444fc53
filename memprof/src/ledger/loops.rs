//! Finds the turns of the user's own loops, from how each thread's stack changes between
//! allocations. It needs no optimizer, and no framework.

use rustc_hash::FxHashMap;

use super::jump::Jump;
use super::stacks::Stacks;
use super::training::Phase;
use crate::model::{Mark, StackId};

/// A server may start a thread for each request, and no event says when one ends.
const MAX_THREADS: usize = 1024;

/// A process's allocations are numbered from 1, over all its devices.
pub(crate) type Tick = u64;

/// Counts of what a job does besides allocating, which tell a loop of work from one of setup.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    /// Calls of a model, and backward passes.
    pub calls: u64,
    pub backwards: u64,
    /// Calls of a module that had never been called.
    pub first_calls: u64,
    /// Allocations that build, move or load a model.
    pub loads: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Loops {
    pub tick: Tick,
    pub(super) work: Work,
    pub(super) is_in_backward: bool,
    flows: FxHashMap<u32, Flow>,
    /// The thread of the last allocation, and the one that called `backward()`.
    thread: u32,
    backward_thread: u32,
    /// The last allocation's stack was missing or cut.
    is_lost: bool,
    /// When each model was last called, by the address of its first module to allocate.
    called: FxHashMap<u64, Tick>,
}

/// One thread's way through the program.
#[derive(Debug, Default)]
struct Flow {
    last: Option<(StackId, Phase)>,
    /// The first stack of the running call of a model. The next call starts with it too.
    call_start: StackId,
    /// The jumps that no smaller one has followed, so both halves are in ascending order.
    jumps: Vec<(Jump, Tick)>,
}

impl Loops {
    pub(super) fn mark(&mut self, mark: Mark, thread: u32) {
        match mark {
            Mark::BackwardBegan => {
                (self.is_in_backward, self.backward_thread) = (true, thread);
                self.work.calls += 1;
                self.work.backwards += 1;
            }
            Mark::BackwardEnded => self.is_in_backward = false,
            Mark::RangeEntered(_) | Mark::RangeLeft => {}
        }
    }

    pub(super) fn on_allocation(&mut self, thread: u32, id: StackId, phase: Phase, all: &Stacks) {
        let stack = all.stack(id);
        self.tick += 1;
        self.work.loads += u64::from(stack.is_loading);
        self.thread = if stack.stack.in_backward { self.backward_thread } else { thread };
        self.is_lost = !stack.path.is_known();
        if self.is_lost {
            return;
        }
        if self.flows.len() >= MAX_THREADS {
            self.flows.clear();
        }
        let flow = self.flows.entry(self.thread).or_default();
        let last = flow.last.replace((id, phase));
        let jump = match last.map(|(id, phase)| (all.stack(id), phase)) {
            None => Jump::OUTERMOST,
            // Autograd and optimizers loop over parameters.
            Some((_, Phase::Backward)) if phase == Phase::Backward => return,
            Some((_, Phase::Optimizer)) if phase == Phase::Optimizer => return,
            Some((from, _)) if from.path != stack.path => Jump::between(from, stack, all),
            Some(_) if stack.module_call.is_none() || id == flow.call_start => Jump::REPEAT,
            Some(_) => {
                // The probe misses the module of a job's very first call.
                if all.stack(flow.call_start).module.is_none() && stack.module.is_some() {
                    flow.call_start = id;
                }
                return;
            }
        };
        if stack.module_call.is_some() {
            let is_call = last.is_none_or(|(last, _)| last != id);
            // Without a module's address, a second layer looks like a second call.
            if (is_call || stack.is_in_submodule) && jump == Jump::REPEAT && stack.module.is_none()
            {
                return;
            }
            flow.call_start = id;
            self.work.calls += u64::from(is_call);
            let last_call = stack.module.map(|(module, _)| self.called.insert(module, self.tick));
            self.work.first_calls += u64::from(last_call == Some(None));
        }
        flow.jumps.truncate(flow.jumps.partition_point(|&(earlier, _)| earlier < jump));
        flow.jumps.push((jump, self.tick));
    }

    /// How many backward passes there have been or, if none, calls of a model.
    pub fn turns(&self) -> u64 {
        if self.work.backwards > 0 { self.work.backwards } else { self.work.calls }
    }

    pub fn has_calls(&self) -> bool {
        self.work.calls > 0
    }

    pub fn models_called_since(&self, tick: Tick) -> usize {
        self.called.values().filter(|&&last| last >= tick).count()
    }

    /// The outermost jump that the allocating thread has made since `tick`. Code that runs at both
    /// moments is in a loop, and this jump has turned it.
    #[inline]
    pub(super) fn outermost_since(&self, tick: Tick) -> Option<Jump> {
        let jumps = self.flows.get(&self.thread).map_or(&[][..], |flow| &flow.jumps);
        let since = jumps.get(jumps.partition_point(|&(_, at)| at <= tick));
        since.map(|&(jump, _)| jump).or(self.is_lost.then_some(Jump::REPEAT))
    }
}
