//! Follows `backward()`, whose work the autograd engine does on threads with no Python frames.

use rustc_hash::FxHashSet;

use crate::model::{Mark, Stack};

#[derive(Debug, Default)]
pub struct BackwardTracker {
    call: Option<BackwardCall>,
    /// Those that have worked with no Python frames of their own during a backward pass.
    engine_threads: FxHashSet<u32>,
}

#[derive(Debug)]
struct BackwardCall {
    thread: u32,
    stack: Stack,
    /// Checkpointing can call `backward()` from inside a backward pass.
    depth: u32,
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
                self.call = Some(BackwardCall { thread, stack: stack.clone(), depth: 0 });
                Some(Mark::BackwardBegan)
            }
        }
    }

    pub fn leave(&mut self, thread: u32) -> Option<Mark> {
        let call = self.call.as_mut().filter(|call| call.thread == thread)?;
        call.depth = call.depth.wrapping_sub(1);
        self.call.take_if(|call| call.depth == u32::MAX).map(|_| Mark::BackwardEnded)
    }

    /// An exception leaves by no `ret`, and shows only when the caller turns up elsewhere.
    pub fn check_still_running(&mut self, thread: u32, stack: &Stack) -> Option<Mark> {
        self.call
            .take_if(|call| call.thread == thread && !call.encloses(stack))
            .map(|_| Mark::BackwardEnded)
    }

    /// If this thread works for the pass, its own frames with the caller's beneath them.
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

    pub fn forget_thread(&mut self, thread: u32) {
        self.engine_threads.remove(&thread);
    }
}
