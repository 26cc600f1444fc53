//! The vocabulary of the rest: events, and the names of processes and devices. No I/O.

mod alert;
#[cfg(test)]
pub mod arbitrary;
mod device;
mod event;
mod fact;
mod identity;
mod node;
mod numbering;
mod pool;
mod process;
mod stack;
pub mod words;

#[doc(hidden)]
pub use crate::compat::model::*;
pub use alert::{Alert, AlertKind, Thresholds};
pub use device::{Device, Gpu, GpuIndex, GpuProcess, GpuSnapshot, Vendor};
pub use event::{
    DriverChange, Event, EventKind, FunctionId, Mark, MemoryKind, Nanos, OUT_OF_MEMORY, PoolTotals,
    Sample,
};
pub use fact::{Ending, Fact, Level, Library, LossReason, Region, SessionInfo};
pub use identity::Identity;
pub use node::{CounterSource, GpuMemory, HostInfo, HostMemory, NodeReadings};
pub use numbering::{VISIBILITY_VARIABLES, Visibility};
pub use pool::{
    Block, BlockState, BlockTable, Counts, PeakStat, Polled, PoolReadError, Segment, TableReason,
};
pub use process::{ProcessId, title};
pub use stack::{
    BEFORE_TRACING, Frame, FrameId, IN_COLLECTION, Origin, Owner, RangeId, Stack, StackId,
};

/// A sum of bytes. A recording may hold any numbers, so it saturates.
pub fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}
