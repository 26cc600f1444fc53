//! The records of the ring buffer. Their sizes differ, which is how the reader tells them apart.

use bytemuck::{Pod, Zeroable};

use crate::{Cookie, python};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    pub cookie: Cookie,
    /// In the collector's PID namespace; 0 if the process has no number there.
    pub pid: u32,
    /// In the first PID namespace, so unique on the node.
    pub thread: u32,
    /// Where the probe sits in the process.
    pub address: u64,
}

/// A thread entered a probed function.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Hit {
    pub header: Header,
    /// For a call whose return is probed too, the last one is the stack pointer.
    pub arguments: [u64; 6],
    /// The id of a [`PythonStack`] that was sent before, [`Hit::IN_COLLECTION`], or 0.
    pub python_stack: u64,
}

impl Hit {
    /// Of a free while Python's garbage collector runs. The ids of stacks are odd.
    pub const IN_COLLECTION: u64 = 2;
}

/// A call returned. It repeats the entry, so it is whole even if that record was lost.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Return {
    pub entry: Hit,
    pub time: u64,
    /// The API's error code; 0 is success.
    pub status: u64,
    /// See [`Flags::READ_RESULT`](crate::Flags::READ_RESULT).
    pub result: u64,
    /// See [`Flags::EXTRA_READ`](crate::Flags::EXTRA_READ).
    pub extra: u64,
}

/// A text argument or the name of an object, as each place in which a `std::string` may keep its text.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Name {
    pub header: Header,
    pub object: u64,
    /// The string itself, where libc++ keeps short text.
    pub inline: [u64; 3],
    /// What its first word points to: libstdc++'s text.
    pub behind_first_word: [u8; 96],
    /// What its third word points to: libc++'s long text.
    pub behind_third_word: [u8; 32],
}

/// A stack that is new. It comes after the code of its frames, and before the first hit that has it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PythonStack {
    pub header: Header,
    pub id: u64,
    pub epoch: u64,
    pub frames: python::Frames,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PythonCode {
    pub header: Header,
    pub code: python::Code,
}

/// Follows the code whose own copy of its line table was cut.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PythonLineTable {
    pub header: Header,
    pub code: u64,
    pub size: u64,
    pub bytes: [u8; 256 << 10],
}

/// A page of a native stack. They come from the innermost outwards, just before their hit.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct NativePage {
    pub header: Header,
    pub stack_pointer: u64,
    pub frame_pointer: u64,
    pub address: u64,
    pub bytes: [u8; NativePage::SIZE],
}

impl NativePage {
    pub const SIZE: usize = 4096;
}

const _: () = assert!(
    size_of::<Hit>() < size_of::<Return>()
        && size_of::<Return>() < size_of::<Name>()
        && size_of::<Name>() < size_of::<PythonStack>()
        && size_of::<PythonStack>() < size_of::<NativePage>()
        && size_of::<NativePage>() < size_of::<PythonCode>()
        && size_of::<PythonCode>() < size_of::<PythonLineTable>()
);
