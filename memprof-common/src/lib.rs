//! What the kernel programs and the collector share: the records of the ring buffer, the cookie
//! that tells a program what to do at a probe, and the reasons for which a record can be lost.

#![no_std]

mod cookie;
pub mod python;
mod record;

pub use cookie::{Cookie, ExtraRead, Flags};
pub use record::{Header, Hit, Name, NativePage, PythonCode, PythonLineTable, PythonStack, Return};

/// The signal that stops a thread for the holder of `memprof run`: `SIGCHLD`.
///
/// A process ignores it by default, so it is harmless if memprof has died, and the kernel never
/// sends a real one with the code `SI_KERNEL`, so the holder can tell the two apart.
pub const HOLD_SIGNAL: i32 = 17;

/// Why a probe hit left no record. Each is an index into the `LOSSES` map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Loss {
    /// The collector had not emptied the ring.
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
    /// The PID namespace in which the collector knows processes; zeros for the first one.
    pub namespace_device: u64,
    pub namespace_inode: u64,
    /// Where a task keeps its thread pointer; 0 if that is not known.
    pub thread_pointer_offset: u64,
}

/// The Python in one process.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Interpreter {
    pub layout: python::Layout,
    /// Keeps its stacks and code apart from those of every other process and program.
    pub seed: u64,
    /// Counts the code objects that it has freed. Each may come back as another at the same
    /// address, so the count is part of every stack's id.
    pub epoch: u64,
    /// The address of the pointer to the main interpreter, and where in that its garbage collector
    /// says that it is running.
    pub collecting_flag: [u64; 2],
    /// That pointer, once the kernel has read it.
    pub main: u64,
}
