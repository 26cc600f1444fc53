//! What a probe is attached to, and what its hits mean.

use memprof_common::{ExtraRead, Flags, StringType};

use crate::allocator::AllocatorHook;
use crate::model::{Ending, Level, Library, MemoryKind};

/// A row of the probe table.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub library: Library,
    /// A symbol's name, in which one `*` stands for any text.
    pub symbol: &'static str,
    pub action: Action,
    /// If the function is a thin wrapper, also probe what it jumps to: callers may have inlined it.
    pub follows_wrapper: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Call(Call),
    Hook(Hook),
    Allocator {
        /// An index into [`ALLOCATORS`](crate::allocator::ALLOCATORS).
        allocator: u8,
        /// The index of `hook` among that allocator's hooks.
        index: u8,
        hook: &'static AllocatorHook,
    },
}

/// A function of a C API, probed at its entry and its return. The comments give the arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// &pointer, size
    Alloc(MemoryKind),
    /// &pointer, &pitch, width, height
    AllocPitched,
    /// &{pointer, pitch}, {width, height, depth}
    Alloc3d,
    /// &pointer, size, pool
    AllocFromPool,
    /// pointer, size
    Register,
    /// pointer
    Free(MemoryKind),
    /// &handle, size, &properties
    Create,
    /// &handle, address
    Retain,
    /// handle
    Release,
    /// address, size, offset, handle
    Map,
    /// address, size
    Unmap,
    /// &address, size
    ReserveRange,
    /// address
    FreeRange,
    /// &pool, &properties
    CreatePool,
    /// &pool, device
    DevicePool,
    /// &pool, &location
    LocationPool,
    /// device
    SetDevice,
    /// &context, device
    RetainPrimaryContext,
    /// device
    ReleasePrimaryContext,
    /// device
    ResetPrimaryContext,
    /// &context, ... The position of the device depends on the function's version.
    CreateContext {
        device_argument: usize,
    },
    /// context
    DestroyContext,
    ResetDevice,
}

/// A function that gets no return probe. One would abort the process when a C++ exception crossed
/// it, so all of a framework's probes are of this kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// The moment at which the driver reads the environment.
    Init,
    /// context
    SetContext,
    /// context
    PushContext,
    PopContext,
    /// result, &name
    RangeEnter,
    RangeExit,
    /// this. `RecordFunction`'s constructor and its `end`, which are exported, stand in for
    /// [`Self::RangeExit`] in a stripped file.
    RecordCreated,
    RecordEnded,
    /// marker, &name. memprof's Python package marks a region by passing these to a function that
    /// ignores its arguments.
    Region,
    BackwardEnter,
    /// A plain probe on each `ret` of that function, which is safe for exceptions.
    BackwardLeave,
    /// The entry of the function in which XLA fills the driver's pool, and each `ret` of it.
    PreallocationEnter,
    PreallocationLeave,
    /// code. The row's symbol is the type whose `tp_dealloc` it is.
    CodeFreed,
    Ending(Ending),
    /// this, settings
    ParseSettings(StringType),
    SetMemoryFraction,
    /// this, and in newer versions the two halves of a pool's id, which are zeros for all pools.
    EmptyCache {
        takes_pool: bool,
    },
}

impl Action {
    /// The lowest level that has this probe.
    pub fn level(self) -> Level {
        use Hook::*;
        match self {
            Self::Allocator { hook, .. } => hook.level,
            Self::Hook(RangeEnter | RangeExit | RecordCreated | RecordEnded | Region)
            | Self::Hook(BackwardEnter | BackwardLeave | EmptyCache { .. }) => Level::Tensor,
            _ => Level::Driver,
        }
    }

    /// Whether the probe is on each `ret` of a function whose entry has a probe of its own.
    pub(super) fn is_at_returns(self) -> bool {
        matches!(self, Self::Hook(Hook::BackwardLeave | Hook::PreallocationLeave))
    }

    /// The action that makes this one unnecessary.
    pub(super) fn fallback_for(self) -> Option<Self> {
        matches!(self, Self::Hook(Hook::RecordCreated | Hook::RecordEnded))
            .then_some(Self::Hook(Hook::RangeExit))
    }
}

const BOTH_STACKS: Flags = Flags::PYTHON_STACK.with(Flags::NATIVE_STACK);

impl Call {
    pub(super) fn stacks(self) -> Flags {
        match self {
            Self::Alloc(MemoryKind::StreamOrdered) | Self::AllocFromPool => {
                BOTH_STACKS.with(Flags::FREQUENT)
            }
            Self::Alloc(_) | Self::AllocPitched | Self::Alloc3d | Self::Register | Self::Create => {
                BOTH_STACKS
            }
            // These can also run out of memory.
            Self::RetainPrimaryContext | Self::CreateContext { .. } => BOTH_STACKS,
            _ => Flags::NONE,
        }
    }

    /// What the kernel must read for this call, as a cookie's flags and parameter.
    pub(super) fn reads(self) -> (Flags, u16) {
        let extra = |argument, offset| {
            (
                Flags::READ_RESULT.with(Flags::EXTRA_READ),
                ExtraRead { argument, offset }.to_parameter(),
            )
        };
        // `CUmemAllocationProp::location` and `CUmemPoolProps::location` (cuda.h).
        const LOCATION: u8 = 8;
        // `cudaPitchedPtr::pitch` (driver_types.h).
        const PITCH: u8 = 8;
        match self {
            Self::AllocPitched => extra(1, 0),
            Self::Alloc3d => {
                let (flags, parameter) = extra(0, PITCH);
                (flags.with(Flags::STACK_ARGUMENTS), parameter)
            }
            Self::Create => extra(2, LOCATION),
            Self::CreatePool => extra(1, LOCATION),
            Self::LocationPool => extra(1, 0),
            Self::Alloc(_)
            | Self::AllocFromPool
            | Self::Retain
            | Self::ReserveRange
            | Self::DevicePool
            | Self::RetainPrimaryContext
            | Self::CreateContext { .. } => (Flags::READ_RESULT, 0),
            _ => (Flags::NONE, 0),
        }
    }
}
