//! The rare events, which carry text.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    Alert, BlockTable, Device, Frame, FrameId, Gpu, GpuSnapshot, Identity, Nanos, PoolReadError,
    RangeId, Stack, StackId, TableReason, Thresholds, Visibility,
};

/// A probed function; [`Fact::Function`] gives its name before its first use.
pub type FunctionId = u16;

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
    /// The processes on one GPU. The variant's name is part of the file format.
    Card(GpuSnapshot),
    Thresholds(Thresholds),
    Alert(Alert),
    /// The events so far are a checkpoint: what was live when this part of a longer trace began.
    Resumed,
    /// A process's parent and command. A later one replaces an earlier one.
    Process {
        parent: Option<u32>,
        command: Vec<String>,
    },
    Identity(Box<Identity>),
    /// The process's parent has died. The fact repeats when the process starts or stops working.
    Orphan {
        is_idle: bool,
    },
    /// The kernel's OOM killer ended the process.
    OomKilled {
        /// The memory limit of the process's cgroup.
        limit: Option<u64>,
    },
    /// The process became another program, and so gave up all its memory.
    Exec,
    /// Probes are attached to this library. If `late`, it was in use before, and they missed that
    /// part.
    Library {
        library: Library,
        path: String,
        late: bool,
    },
    Visibility(Visibility),
    /// Whether a framework's allocator can be read from outside.
    Allocator {
        /// `None` if not even the framework is known.
        framework: Option<Library>,
        obstacle: Option<PoolReadError>,
        /// The allocator may be only a forked child's copy of its parent's.
        may_be_copy: bool,
    },
    /// The allocator's own peaks when it was first read.
    EarlierPeaks {
        device: Device,
        allocated: u64,
        reserved: Option<u64>,
    },
    /// A pool's block table. It was read just after the event's time, so it may include later
    /// events.
    Blocks {
        device: Device,
        purpose: TableReason,
        table: BlockTable,
    },
    /// One call of a profiled function, measured as a whole.
    Region(Region),
    /// The stack of one of the process's Python threads.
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
    pub duration: Nanos,
    pub allocated: u64,
    pub freed: u64,
    /// The peak of all that was allocated on the device.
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
    /// The kernel's bound on the error of `started`, in nanoseconds, if its clock is synchronized.
    #[serde(default)]
    pub clock_error: Option<u64>,
    /// The format that the trace was imported from.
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

/// A kind of library or executable that probes attach to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Library {
    CudaDriver,
    CudaRuntime,
    Hip,
    Torch,
    /// The library with PyTorch's ranges and its autograd engine.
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
    /// An exception is usually fatal, but a prompt or an embedding program goes on.
    UncaughtException,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LossReason {
    RingFull,
    CallTableFull,
    Unreadable,
    /// The events could not be written to the recording.
    NotWritten,
}
