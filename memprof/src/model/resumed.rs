//! The part of a checkpoint that no ordinary event can express.

use serde::{Deserialize, Serialize};

use super::device::Device;
use super::stack::StackId;

/// Completes a process's checkpoint, after the events that recreate its allocations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ResumedProcess {
    pub devices: Vec<ResumedDevice>,
    /// The thread that is finalizing the interpreter, while it waits for the others.
    pub finalizing_thread: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ResumedDevice {
    pub device: Device,
    pub allocated: Option<u64>,
    pub reserved: Option<u64>,
    pub unattributed: u64,
    /// The pool has had traced blocks, though it may have none now.
    pub is_traced: bool,
    pub is_polled: bool,
    pub is_reported: bool,
    pub is_reconciled: bool,
    /// The address and size of each plain segment, with or without live blocks.
    pub segments: Vec<[u64; 2]>,
    /// The address and size of each expandable segment's address range.
    pub ranges: Vec<[u64; 2]>,
    /// The address, size and unmapped bytes of each segment from a pluggable allocator.
    #[serde(default)]
    pub pluggable_segments: Vec<[u64; 3]>,
    /// The blocks that have no address: their stack, their number and their total bytes.
    pub folded: Vec<(StackId, u64, u64)>,
}
