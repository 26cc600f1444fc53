//! The event, which every source emits and the ledger folds.

use serde::{Deserialize, Serialize};

use super::{
    BEFORE_TRACING, Device, Extension, Fact, FunctionId, GpuIndex, Nanos, Polled, ProcessId,
    RangeId, StackId,
};

/// The status that CUDA and HIP both return for an OOM.
pub const OUT_OF_MEMORY: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub time: Nanos,
    pub process: ProcessId,
    /// The thread's id, or 0 for an event that no thread caused, such as a sample.
    pub thread: u32,
    /// The stack of an allocation or a failed call.
    pub stack: StackId,
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EventKind {
    /// A framework handed out a block of its pool.
    Alloc {
        device: Device,
        address: u64,
        size: u64,
        totals: Option<PoolTotals>,
    },
    /// A framework freed a block. `size` is 0 if the framework does not report it.
    Free {
        device: Device,
        address: u64,
        size: u64,
        totals: Option<PoolTotals>,
    },
    /// A framework gave up on a request.
    OutOfMemory {
        device: Device,
        size: u64,
        totals: Option<PoolTotals>,
    },
    Driver(DriverChange),
    /// A CUDA or HIP call returned `status`, where 0 is success. Nested calls are left out.
    Call {
        function: FunctionId,
        device: Device,
        size: u64,
        status: u32,
        latency: Nanos,
    },
    Mark(Mark),
    Sample(Sample),
    Polled(Polled),
    Fact(Box<Fact>),
}

/// A framework's own totals for a device, just after the event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolTotals {
    pub allocated: u64,
    pub reserved: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryKind {
    Plain,
    Managed,
    /// From one of the driver's own pools, as by `cudaMallocAsync`.
    StreamOrdered,
    /// Page-locked host memory, allocated or registered.
    Pinned,
}

/// What a successful CUDA or HIP call did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DriverChange {
    /// `device` and `context` own the memory, even if it lies on the host. Context 0 is the
    /// device's primary one.
    Allocated {
        device: Device,
        context: u64,
        kind: MemoryKind,
        address: u64,
        size: u64,
    },
    Freed {
        kind: MemoryKind,
        address: u64,
    },
    /// Physical memory for the virtual-memory calls. It lives until released and unmapped.
    Created {
        device: Device,
        handle: u64,
        size: u64,
    },
    Retained {
        handle: u64,
        address: u64,
    },
    Released {
        handle: u64,
    },
    Mapped {
        handle: u64,
        address: u64,
        size: u64,
    },
    Unmapped {
        address: u64,
        size: u64,
    },
    /// Address space alone, which is not memory.
    RangeReserved {
        address: u64,
        size: u64,
    },
    RangeFreed {
        address: u64,
    },
    ContextOpened {
        device: Device,
    },
    /// A context was destroyed, with all the memory that it owned.
    ContextClosed {
        device: Device,
        context: u64,
    },
}

/// A point in a thread's training loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    /// A `record_function` range began. PyTorch's optimizers and data loaders use these too.
    RangeEntered(RangeId),
    RangeLeft,
    BackwardBegan,
    BackwardEnded,
}

/// A counter's reading. It holds until the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sample {
    /// What a GPU charges the process or, for [`ProcessId::NODE`], all that is used on it.
    Gpu { gpu: GpuIndex, used: Option<u64> },
    /// A process's resident memory or, for the node, all that is in use. `peak` is the kernel's
    /// high-water mark, if it was set while tracing.
    Host { resident: u64, private: Option<u64>, peak: Option<u64> },
}

impl Event {
    /// An event that no thread caused.
    pub fn new(time: Nanos, process: ProcessId, kind: impl Into<EventKind>) -> Self {
        Self { time, process, thread: 0, stack: 0, kind: kind.into() }
    }

    pub fn fact(time: Nanos, process: ProcessId, fact: Fact) -> Self {
        Self::new(time, process, fact)
    }

    pub fn sample(time: Nanos, process: ProcessId, sample: Sample) -> Self {
        Self::new(time, process, EventKind::Sample(sample))
    }

    /// The event without a command's arguments or a heap's dict keys, for output that may be shared.
    pub fn redacted(mut self) -> Self {
        if let EventKind::Fact(fact) = &mut self.kind
            && let Fact::Process { command, .. } = &mut **fact
            && !command.is_empty()
        {
            *command = super::title(command).split(' ').map(str::to_owned).collect();
        }
        if let EventKind::Fact(fact) = &mut self.kind
            && let Some(Extension::Heap(mut walk)) = Extension::of(fact)
        {
            walk.redact();
            **fact = Extension::Heap(walk).into();
        }
        self
    }

    /// Whether this allocation is older than the trace. An imported one may still have its stack,
    /// and is then marked by having no thread.
    pub(crate) fn is_before_tracing(&self, is_imported: bool) -> bool {
        self.stack == BEFORE_TRACING || is_imported && self.thread == 0 && self.kind.takes_memory()
    }

    pub fn as_fact(&self) -> Option<&Fact> {
        match &self.kind {
            EventKind::Fact(fact) => Some(fact),
            _ => None,
        }
    }
}

impl From<Fact> for EventKind {
    fn from(fact: Fact) -> Self {
        Self::Fact(Box::new(fact))
    }
}

impl EventKind {
    pub fn has_stack(&self) -> bool {
        self.takes_memory()
            || matches!(
                self,
                Self::OutOfMemory { .. }
                    | Self::Call { status: 1.., .. }
                    | Self::Driver(DriverChange::ContextOpened { .. })
            )
    }

    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. } | Self::Call { status: OUT_OF_MEMORY, .. })
    }

    pub fn takes_memory(&self) -> bool {
        use DriverChange::{Allocated, Created};
        matches!(self, Self::Alloc { .. } | Self::Driver(Allocated { .. } | Created { .. }))
    }
}
