//! The rare events, which carry text.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    Alert, BlockTable, Device, Frame, FrameId, FunctionId, Gpu, GpuSnapshot, Identity,
    PoolReadError, RangeId, Stack, StackId, TableReason, Thresholds, Visibility,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fact {
    /// The first event of every recording.
    Session(SessionInfo),
    /// The last event of a recording that was closed.
    Closed,
    Function {
        id: FunctionId,
        name: String,
    },
    Frame {
        id: FrameId,
        frame: Frame,
    },
    Stack {
        id: StackId,
        stack: Stack,
    },
    Range {
        id: RangeId,
        name: String,
    },
    Lost {
        reason: LossReason,
        count: u64,
    },
    /// Something that could not be measured, and why.
    Note {
        text: String,
    },
    Card(GpuSnapshot),
    Thresholds(Thresholds),
    Alert(Alert),
    /// The events so far only restate what was live when this part of a longer trace began.
    Resumed,
    /// Says who a process is. It may come again, and then replaces what it said.
    Process {
        parent: Option<u32>,
        command: Vec<String>,
    },
    Identity(Box<Identity>),
    /// Its parent has died. It comes again when the process starts or stops working.
    Orphan {
        is_idle: bool,
    },
    /// The kernel ended it for want of host memory.
    OomKilled {
        /// That of its control group.
        limit: Option<u64>,
    },
    /// The process became another program, and so gave up all its memory.
    Exec,
    /// Probes are on this library. If `late`, it was in use before, and they missed that part.
    Library {
        library: Library,
        path: String,
        late: bool,
    },
    Visibility(Visibility),
    /// Whether a framework's allocator can be read from outside.
    Allocator {
        /// `None` if even that cannot be told.
        framework: Option<Library>,
        obstacle: Option<PoolReadError>,
        /// It may be no more than a forked child's copy of its parent's.
        may_be_copy: bool,
    },
    /// The allocator's own peaks when it was first read.
    EarlierPeaks {
        device: Device,
        allocated: u64,
        reserved: Option<u64>,
    },
    /// It was read just after its time, so the events that follow may already be in it.
    Blocks {
        device: Device,
        purpose: TableReason,
        table: BlockTable,
    },
    /// One call of a profiled function, measured as a whole.
    Region(Region),
    /// Where one of its Python threads is.
    Thread {
        id: Option<u32>,
        name: Option<String>,
        stack: StackId,
    },
    Ending(Ending),
    Exited,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    pub name: String,
    pub device: Device,
    pub duration: super::Nanos,
    pub allocated: u64,
    pub freed: u64,
    /// Of all that was allocated on the device.
    pub peak: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionInfo {
    /// Nanoseconds since 1970 at time 0.
    pub started: u64,
    pub level: Level,
    pub memprof_version: String,
    pub hostname: Option<String>,
    pub kernel: Option<String>,
    pub host_total_bytes: Option<u64>,
    pub gpus: Vec<Gpu>,
    /// How far the kernel says that `started` may be off, in nanoseconds, if it keeps its clock in step.
    #[serde(default)]
    pub clock_error: Option<u64>,
    /// The format that it was imported from.
    #[serde(default)]
    pub imported_from: Option<String>,
}

/// How much is traced. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Counters,
    Driver,
    Tensor,
}

impl Level {
    pub const ALL: [Self; 3] = [Self::Counters, Self::Driver, Self::Tensor];

    pub fn name(self) -> &'static str {
        match self {
            Self::Counters => "counters",
            Self::Driver => "driver",
            Self::Tensor => "tensor",
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// A kind of file that probes go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Library {
    CudaDriver,
    CudaRuntime,
    Hip,
    Torch,
    /// Its ranges and its autograd engine.
    TorchOperators,
    /// Whatever holds the BFC allocator of TensorFlow or JAX.
    Xla,
    Python,
    Loader,
}

impl Library {
    pub fn is_gpu_api(self) -> bool {
        matches!(self, Self::CudaDriver | Self::CudaRuntime | Self::Hip)
    }

    pub fn is_framework(self) -> bool {
        matches!(self, Self::Torch | Self::Xla)
    }

    pub fn allocates(self) -> bool {
        self.is_gpu_api() || self.is_framework()
    }
}

/// A sign that the interpreter is about to tear down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Finalizing,
    /// Usually fatal, but a prompt or an embedding program goes on.
    UncaughtException,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LossReason {
    RingFull,
    CallTableFull,
    Unreadable,
    /// The recording could not take them.
    NotWritten,
}
