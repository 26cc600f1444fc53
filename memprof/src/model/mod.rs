//! The data types that all else shares: events, processes and devices. No I/O.

mod alert;
mod allocator_settings;
#[cfg(test)]
pub mod arbitrary;
mod device;
mod event;
mod extension;
mod fact;
mod gap;
mod heap;
mod identity;
mod node;
mod numbering;
mod pool;
mod process;
mod provenance;
mod request;
mod resumed;
mod stack;
mod units;
pub mod words;

#[doc(hidden)]
pub use crate::compat::model::*;
pub use alert::{Alert, AlertKind, Thresholds};
pub(crate) use allocator_settings::{AllocatorSettings, MAX_SMALL_BLOCK_BYTES};
pub use device::{Device, Gpu, GpuIndex, GpuProcess, GpuSnapshot, Vendor};
pub use event::{
    DriverChange, Event, EventKind, Mark, MemoryKind, OUT_OF_MEMORY, PoolTotals, Sample,
};
pub(crate) use extension::torch_release;
pub use extension::{ExitStatus, Extension};
pub use fact::{Ending, Fact, FunctionId, Level, Library, LossReason, Region, SessionInfo};
pub use gap::Gap;
pub(crate) use gap::{UNTRACED_ALLOCATIONS, WITHOUT_EBPF};
pub use heap::{
    DeviceHeap, HeapHolder, HeapPath, HeapTensor, HeapWalk, KeptBy, Keys, ModuleGroup, Role,
    RoleBytes, WalkFailure, WalkReason,
};
pub(crate) use identity::ContainerName;
pub use identity::Identity;
pub use node::{CounterSource, GpuMemory, HostInfo, HostMemory, NodeReadings};
pub(crate) use numbering::{DEVICE_ORDER, FASTEST_FIRST};
pub use numbering::{VISIBILITY_VARIABLES, Visibility};
pub use pool::{
    Block, BlockState, BlockTable, Counts, PeakStat, Polled, PoolReadError, ReadFailure, Segment,
    TableReason,
};
pub use process::{ProcessId, title};
pub use provenance::{ImportedFile, Provenance};
pub use request::{Request, RequestReader};
pub use resumed::{ResumedDevice, ResumedProcess};
pub use stack::{
    BEFORE_TRACING, Frame, FrameId, IN_COLLECTION, Origin, Owner, RangeId, Stack, StackId,
};
pub use units::{Nanos, total};
