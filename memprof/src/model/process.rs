use serde::{Deserialize, Serialize};

/// A PID and its start time, so that a reused PID is another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId(pub u64);

impl ProcessId {
    /// Stands for the node in events that belong to no process.
    pub const NODE: Self = Self(0);

    /// Linux has no PID of more bits.
    const PID_BITS: u32 = 22;

    /// `start` is in clock ticks since boot, as in `/proc/PID/stat`.
    pub fn new(pid: u32, start: u64) -> Self {
        Self(start << Self::PID_BITS | u64::from(pid))
    }

    pub fn start(self) -> u64 {
        self.0 >> Self::PID_BITS
    }

    pub fn pid(self) -> u32 {
        (self.0 & ((1 << Self::PID_BITS) - 1)) as u32
    }
}
