//! The facts that are newer than format 1.
//!
//! [`Fact`] was released as an exhaustive enum, so another variant would break programs that match
//! on it. In memory, an extension therefore travels as a [`Fact::Note`] that holds its JSON.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::device::{Device, Gpu};
use super::fact::Fact;
use super::heap::{HeapWalk, WalkFailure};
use super::pool::ReadFailure;
use super::provenance::Provenance;
use super::resumed::ResumedProcess;
use super::stack::{FrameId, StackId};

/// No other note starts with a control character.
const MARKER: char = '\u{1e}';
/// Linux's signals from 1 on. A recording may be read on a system that numbers them differently.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
    CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Extension {
    /// How the process ended. It may come before or after [`Fact::Exited`].
    Exit(ExitStatus),
    /// No later event uses these stacks or frames.
    Retired {
        stacks: Vec<StackId>,
        frames: Vec<FrameId>,
    },
    Resumed(ResumedProcess),
    /// The collector has caught up after a stall, or a new one has replaced a dead one.
    CollectorRecovered,
    /// The cause of the obstacle in the preceding [`Fact::Allocator`].
    AllocatorUnreadable(ReadFailure),
    Heap(Box<HeapWalk>),
    HeapUnreadable(WalkFailure),
    /// `stack` was taken inside a call of the `nn.Module` at address `module`. It has the same
    /// frames as `plain`, which stands for that stack in any module.
    ModuleCall {
        stack: StackId,
        plain: StackId,
        module: u64,
    },
    /// PyTorch's version, as in `torch.__version__`.
    TorchVersion(String),
    /// PyTorch's allocator has parsed `conf`, which has the syntax of `PYTORCH_ALLOC_CONF`.
    AllocatorSettings {
        conf: String,
        /// The job made the change by a call, and not through its environment.
        at_run_time: bool,
    },
    /// The most that PyTorch's pool may reserve: the memory fraction times the device's total.
    /// [`Self::NO_LIMIT`] says that an earlier limit has been lifted.
    MemoryLimit {
        device: Device,
        bytes: u64,
    },
    /// The job called `torch.cuda.empty_cache()`, which acts on all its devices.
    EmptyCache,
    /// The node's GPUs, after a late start of a driver or a change of MIG instances. Those already
    /// listed keep their indices.
    Gpus(Vec<Gpu>),
    Imported(Provenance),
    /// One attempt to grow the pool for the next request has failed. It stands for the driver call,
    /// which an imported file lacks. `free` is what the device had, if the request ended in an OOM.
    PoolExhausted {
        device: Device,
        free: Option<u64>,
        /// 0 if a block table gives it.
        idle_in_private_pools: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExitStatus {
    Code(u8),
    /// The number of the signal that killed the process.
    Signal(u8),
}

impl ExitStatus {
    /// Whether the process neither finished nor was asked to stop.
    pub(crate) fn is_failure(self) -> bool {
        const SIGINT: u8 = 2;
        const SIGTERM: u8 = 15;
        !matches!(self, Self::Code(0) | Self::Signal(SIGINT | SIGTERM))
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(formatter, "exited with code {code}"),
            Self::Signal(signal) => {
                match SIGNALS.split(' ').nth(usize::from(signal.wrapping_sub(1))) {
                    Some(name) => write!(formatter, "was killed by SIG{name} (signal {signal})"),
                    None => write!(formatter, "was killed by signal {signal}"),
                }
            }
        }
    }
}

impl From<Extension> for Fact {
    fn from(extension: Extension) -> Self {
        let json = serde_json::to_string(&extension).unwrap_or_default();
        Self::Note { text: format!("{MARKER}{json}") }
    }
}

impl Extension {
    /// Newer versions of PyTorch take a memory fraction of 1 to mean that there is none.
    pub const NO_LIMIT: u64 = u64::MAX;

    /// The extension that `fact` carries, if any.
    pub fn of(fact: &Fact) -> Option<Self> {
        let Fact::Note { text } = fact else { return None };
        serde_json::from_str(text.strip_prefix(MARKER)?).ok()
    }
}

/// The major and the minor number of an [`Extension::TorchVersion`].
pub(crate) fn torch_release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}
