//! What the kernel programs, the preloaded library and the collector share: the records of the ring
//! buffers, the cookie that says what to do at a probe, and the walk over Python's frames.

#![no_std]

pub mod block;
mod compat;
mod cookie;
pub mod offsets;
#[cfg(not(target_arch = "bpf"))]
pub mod preload;
pub mod python;
mod record;
pub mod thread_list;

#[doc(hidden)]
#[expect(deprecated, reason = "it is a released name")]
pub use compat::HOLD_SIGNAL;
pub use cookie::{Cookie, ExtraRead, Flags, StringType};
pub use record::{
    Header, Hit, ModuleStack, Name, NativePage, PythonCode, PythonLineTable, PythonStack, Return,
    StringArgument,
};

/// Why a probe hit left no record. Each is an index into the `LOSSES` map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Loss {
    /// The collector had not drained the ring buffer.
    RingFull,
    /// A call's arguments could not be kept until it returned.
    CallTableFull,
    /// A call's results were in memory that was not resident.
    Unreadable,
}

impl Loss {
    pub const ALL: [Self; 3] = [Self::RingFull, Self::CallTableFull, Self::Unreadable];
}

/// What the programs need to know of the machine.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Settings {
    /// The PID namespace in which the collector knows processes; zeros for the root namespace.
    pub namespace_device: u64,
    pub namespace_inode: u64,
    /// The offset of `task_struct.thread.fsbase`, from the kernel's BTF; 0 if it is not known.
    pub thread_pointer_offset: u64,
}

/// The CPython runtime in one process.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Interpreter {
    pub layout: python::Layout,
    /// The hash seed, which keeps stack ids and code apart from those of every other process.
    pub seed: u64,
    /// How many code objects have been freed. A new one may reuse the
    /// address, so the count is part of every stack's id.
    pub epoch: u64,
    /// The address of `_PyRuntime.interpreters.main`, and the offset of `PyInterpreterState.gc.collecting`.
    pub collecting_flag: [u64; 2],
    /// The value of `_PyRuntime.interpreters.main`, once a kernel program has read it.
    pub main: u64,
}

/// What the kernel programs keep for each [`Interpreter`].
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct TracedInterpreter {
    pub interpreter: Interpreter,
    /// The code object that calls a `torch.nn.Module`, once it has been on a stack.
    pub module_call: u64,
}
