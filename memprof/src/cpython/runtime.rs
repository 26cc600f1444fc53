//! The interpreter's global state: its threads, its garbage collector, and whether it is finalizing.

use memprof_common::offsets::{PTHREAD_TID, RuntimeOffsets};

use super::Build;
use crate::host::ProcessMemory;

const MAX_THREADS: usize = 4096;
/// `PyThreadState.next` (`Include/cpython/pystate.h`, 3.9 to 3.15).
const THREAD_STATE_NEXT: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Runtime {
    pub build: Build,
    pub load_address: u64,
    address: u64,
}

pub struct ThreadState {
    /// The address of the `PyThreadState`.
    pub state: u64,
    /// The thread id in the process's own PID namespace.
    pub kernel_id: Option<u32>,
}

impl Runtime {
    pub fn new(build: Build, load_address: u64) -> Self {
        Self { build, load_address, address: load_address.wrapping_add(build.runtime) }
    }

    /// See [`memprof_common::Interpreter`].
    pub fn collecting_flag(&self) -> [u64; 2] {
        let RuntimeOffsets { interpreters_main, gc_collecting, .. } = self.offsets();
        [self.address.wrapping_add(interpreters_main), gc_collecting]
    }

    /// Also true if the process has exited.
    pub fn is_finalizing(&self, memory: &ProcessMemory) -> bool {
        memory.word(self.address.wrapping_add(self.offsets().finalizing)) != Some(0)
    }

    /// The address of the main `PyInterpreterState`.
    pub(crate) fn main_interpreter(&self, memory: &ProcessMemory) -> Option<u64> {
        memory.word(self.address.wrapping_add(self.offsets().interpreters_main))
    }

    /// The main interpreter's threads, oldest first.
    pub fn threads(&self, memory: &ProcessMemory) -> Vec<ThreadState> {
        let threads_head = self.offsets().threads_head;
        let follow = |at: u64, offset| memory.word(at.wrapping_add(offset)).filter(|&to| to != 0);
        let first = self.main_interpreter(memory).and_then(|at| follow(at, threads_head));
        let states = std::iter::successors(first, |&state| follow(state, THREAD_STATE_NEXT));
        let thread = |state| {
            let pthread = follow(state, self.build.layout.thread_id.into());
            ThreadState {
                state,
                kernel_id: pthread.and_then(|at| Some(follow(at, PTHREAD_TID)? as u32)),
            }
        };
        let mut threads: Vec<_> = states.take(MAX_THREADS).map(thread).collect();
        threads.reverse();
        threads
    }

    fn offsets(&self) -> RuntimeOffsets {
        RuntimeOffsets::of(self.build.layout.minor_version)
    }
}
