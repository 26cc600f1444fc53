//! What happens to a process, as the kernel or the preloaded library reports it.

use crate::host::Mapping;

#[derive(Clone, Debug)]
pub struct ProcessEvent {
    /// `CLOCK_MONOTONIC`, as in the probes' records.
    pub time: u64,
    pub pid: u32,
    pub change: ProcessChange,
}

#[derive(Clone, Debug)]
pub enum ProcessChange {
    Forked {
        parent: u32,
    },
    Executed {
        name: String,
    },
    MappedCode(Mapping),
    ThreadExited {
        thread: u32,
    },
    /// The preloaded library has opened a ring.
    Hooked,
    /// The preloaded library asks for its process's libraries to be looked at.
    Loaded,
    /// A ring buffer overflowed, so anything may have happened to any process.
    Missed,
}
