//! The vocabulary of the rest: events, and the names of processes and devices. No I/O.

#[cfg(test)]
pub mod arbitrary;
mod device;
mod event;
mod fact;
mod numbering;
mod process;
mod stack;

pub use device::{Device, Gpu, GpuIndex, Vendor};
pub use event::{
    DriverChange, Event, EventKind, FunctionId, Mark, MemoryKind, Nanos, PoolTotals, Sample,
};
pub use fact::{Ending, Fact, Level, Library, LossReason, Session};
pub use numbering::{VISIBILITY_VARIABLES, Visibility};
pub use process::ProcessId;
pub use stack::{Frame, FrameId, Origin, Owner, RangeId, Stack, StackId};
