//! The interpreter's global state: its threads, its garbage collector, and whether it has begun to tear down.

use super::Build;
use crate::host::ProcessMemory;

const MOST_THREADS: usize = 4096;
const THREAD_NEXT: u64 = 8;
/// Where glibc keeps the kernel's id in a `struct pthread`.
const KERNEL_ID: u64 = 0x2d0;

#[derive(Clone, Copy, Debug)]
pub struct Runtime {
    pub build: Build,
    pub load_address: u64,
    address: u64,
}

pub struct Thread {
    pub state: u64,
    /// In the process's own PID namespace.
    pub kernel_id: Option<u32>,
}

impl Runtime {
    pub fn new(build: Build, load_address: u64) -> Self {
        Self { build, load_address, address: load_address.wrapping_add(build.runtime) }
    }

    /// See [`memprof_common::Interpreter`].
    pub fn collecting_flag(&self) -> [u64; 2] {
        let [_, main_interpreter, _, collecting] = self.offsets();
        [self.address.wrapping_add(main_interpreter), collecting]
    }

    /// True too if the process has gone.
    pub fn is_finalizing(&self, memory: &ProcessMemory) -> bool {
        let [finalizing, ..] = self.offsets();
        memory.word(self.address.wrapping_add(finalizing)) != Some(0)
    }

    /// Those of the main interpreter, oldest first.
    pub fn threads(&self, memory: &ProcessMemory) -> Vec<Thread> {
        let [_, main_interpreter, first_thread, _] = self.offsets();
        let follow = |at: u64, offset| memory.word(at.wrapping_add(offset)).filter(|&to| to != 0);
        let first = follow(self.address, main_interpreter).and_then(|at| follow(at, first_thread));
        let states = std::iter::successors(first, |&state| follow(state, THREAD_NEXT));
        let thread = |state| {
            let pthread = follow(state, self.build.layout.thread_id.into());
            Thread { state, kernel_id: pthread.and_then(|at| Some(follow(at, KERNEL_ID)? as u32)) }
        };
        let mut threads: Vec<_> = states.take(MOST_THREADS).map(thread).collect();
        threads.reverse();
        threads
    }

    /// From each version's headers: `_finalizing` and `interpreters.main`, and in the latter
    /// `threads.head` and `gc.collecting`.
    fn offsets(&self) -> [u64; 4] {
        match self.build.layout.minor_version {
            ..=10 => [16, 40, 8, 816],
            11 => [24, 48, 16, 848],
            12 => [24, 48, 72, 312],
            13 => [608, 640, 7344, 7600],
            _ => [784, 816, 7344, 7600],
        }
    }
}
