//! Follows `backward()`, whose work the autograd engine does on threads with no Python frames.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{Mark, Stack, StackId};

#[derive(Debug, Default)]
pub struct BackwardTracker {
    call: Option<BackwardCall>,
    /// Threads that have allocated during a backward pass with no user frames of their own.
    engine_threads: FxHashSet<u32>,
}

#[derive(Debug)]
struct BackwardCall {
    thread: u32,
    stack: Stack,
    /// Checkpointing can call `backward()` from inside a backward pass.
    depth: u32,
    /// What each thread's own stack has become in this pass, which spares a copy at each allocation.
    attributed: FxHashMap<(u32, StackId), StackId>,
}

impl BackwardCall {
    fn encloses(&self, stack: &Stack) -> bool {
        stack.frames.is_empty() || stack.is_cut || stack.frames.ends_with(&self.stack.frames)
    }
}

impl BackwardTracker {
    pub fn is_running(&self) -> bool {
        self.call.is_some()
    }

    pub fn enter(&mut self, thread: u32, stack: &Stack) -> Option<Mark> {
        match &mut self.call {
            Some(_) if self.engine_threads.contains(&thread) => None,
            Some(call) if call.thread == thread && call.encloses(stack) && call.stack != *stack => {
                call.depth += 1;
                None
            }
            _ => {
                self.call = Some(BackwardCall {
                    thread,
                    stack: stack.clone(),
                    depth: 0,
                    attributed: <_>::default(),
                });
                Some(Mark::BackwardBegan)
            }
        }
    }

    pub fn leave(&mut self, thread: u32) -> Option<Mark> {
        let call = self.call.as_mut().filter(|call| call.thread == thread)?;
        call.depth = call.depth.wrapping_sub(1);
        self.call.take_if(|call| call.depth == u32::MAX).map(|_| Mark::BackwardEnded)
    }

    /// An exception executes no `ret`, so it shows only when the caller is next seen elsewhere.
    pub fn check_still_running(&mut self, thread: u32, stack: &Stack) -> Option<Mark> {
        self.call
            .take_if(|call| call.thread == thread && !call.encloses(stack))
            .map(|_| Mark::BackwardEnded)
    }

    /// For a thread that works for the pass, its own frames followed by those of `backward()`'s
    /// caller.
    pub fn attribute(
        &mut self,
        thread: u32,
        own: &Stack,
        starts_in_framework: bool,
    ) -> Option<Stack> {
        let call = self.call.as_ref()?;
        if thread == call.thread && !own.frames.is_empty() {
            return Some(Stack { in_backward: true, ..own.clone() });
        }
        if thread != call.thread && (own.frames.is_empty() || starts_in_framework) {
            self.engine_threads.insert(thread);
        }
        (thread == call.thread || self.engine_threads.contains(&thread)).then(|| Stack {
            frames: [&own.frames[..], &call.stack.frames].concat(),
            is_cut: own.is_cut || call.stack.is_cut,
            in_backward: true,
        })
    }

    pub fn recall(&self, thread_and_own: (u32, StackId)) -> Option<StackId> {
        self.call.as_ref()?.attributed.get(&thread_and_own).copied()
    }

    pub fn remember(&mut self, thread_and_own: (u32, StackId), attributed: StackId) {
        self.call.as_mut().map(|call| call.attributed.insert(thread_and_own, attributed));
    }

    pub fn forget_thread(&mut self, thread: u32) {
        self.engine_threads.remove(&thread);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAIN: u32 = 1;
    const ENGINE: u32 = 2;
    const LOADER: u32 = 3;

    fn stack(frames: &[u32]) -> Stack {
        Stack { frames: frames.into(), ..Stack::default() }
    }

    fn in_backward(frames: &[u32]) -> Option<Stack> {
        Some(Stack { in_backward: true, ..stack(frames) })
    }

    /// `backward()` has been called at frame 11, under frame 10.
    fn running() -> BackwardTracker {
        let mut tracker = BackwardTracker::default();
        assert_eq!(tracker.enter(MAIN, &stack(&[11, 10])), Some(Mark::BackwardBegan));
        tracker
    }

    #[test]
    fn only_the_engines_threads_get_the_callers_frames() {
        let mut tracker = running();
        assert_eq!(tracker.attribute(ENGINE, &stack(&[]), false), in_backward(&[11, 10]));
        // A Python hook, on a thread that is now known to be the engine's.
        assert_eq!(tracker.attribute(ENGINE, &stack(&[20]), false), in_backward(&[20, 11, 10]));
        assert_eq!(tracker.attribute(LOADER, &stack(&[30]), false), None);
        assert_eq!(tracker.leave(MAIN), Some(Mark::BackwardEnded));
        assert_eq!(tracker.attribute(ENGINE, &stack(&[]), false), None);
    }

    #[test]
    fn a_nested_backward_is_part_of_the_outer_pass() {
        let mut tracker = running();
        assert_eq!(tracker.enter(MAIN, &stack(&[12, 11, 10])), None);
        tracker.attribute(ENGINE, &stack(&[]), false);
        assert_eq!(tracker.enter(ENGINE, &stack(&[12])), None);
        let marks = [ENGINE, MAIN, MAIN].map(|thread| tracker.leave(thread));
        assert_eq!(marks, [None, None, Some(Mark::BackwardEnded)]);
    }

    #[test]
    fn a_pass_that_raised_ends_when_its_caller_is_seen_elsewhere() {
        let mut tracker = running();
        assert_eq!(tracker.check_still_running(MAIN, &stack(&[12, 11, 10])), None);
        assert_eq!(tracker.check_still_running(LOADER, &stack(&[30])), None);
        assert_eq!(tracker.check_still_running(MAIN, &stack(&[13, 10])), Some(Mark::BackwardEnded));
    }
}
