//! The records of the ring buffer. Their sizes differ, which is how the reader tells them apart.

use bytemuck::{Pod, Zeroable};

use crate::{Cookie, Flags, python};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    pub cookie: Cookie,
    /// The PID in the collector's namespace; 0 if the process has none there.
    pub pid: u32,
    /// The thread id in the collector's PID namespace, or else in the root one.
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
    /// Marks a free made while Python's garbage collector runs. Stack ids are odd, so none equals it.
    pub const IN_COLLECTION: u64 = 2;
}

/// A call returned. The record repeats the entry, so it is complete even if that record was lost.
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

/// A text argument or an object's name: a copy of each place where a `std::string` may keep its text.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Name {
    pub header: Header,
    pub object: u64,
    /// The string object itself, where libc++ keeps short text (`__short.__data_` in `<string>`).
    pub inline: [u64; 3],
    /// The target of word 0: libstdc++'s `_M_dataplus._M_p` (`bits/basic_string.h`).
    pub behind_first_word: [u8; 96],
    /// The target of word 2: libc++'s `__long.__data_` (`<string>`, default layout).
    pub behind_third_word: [u8; 32],
}

/// A string argument that may be too long for a [`Name`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct StringArgument {
    pub header: Header,
    pub return_address: u64,
    /// The bytes that were copied, with the final zero; negative if the string could not be read.
    pub size: i64,
    pub bytes: [u8; 2048],
}

impl StringArgument {
    /// `None` if the string could not be read whole.
    pub fn text(&self) -> Option<&[u8]> {
        let size = usize::try_from(self.size).ok().filter(|&size| size < self.bytes.len())?;
        Some(&self.bytes[..size.saturating_sub(1)])
    }
}

/// A stack not sent before. It comes after its frames' code, and before the first hit that has it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PythonStack {
    pub header: Header,
    pub id: u64,
    pub epoch: u64,
    pub frames: python::Frames,
}

/// How a [`PythonStack`] is sent. Its id also depends on the module.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ModuleStack {
    pub stack: PythonStack,
    /// The address of the innermost `torch.nn.Module` that is being called, or 0.
    pub module: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PythonCode {
    pub header: Header,
    pub code: python::Code,
}

/// The full line table, sent after a [`PythonCode`] whose own copy was truncated.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PythonLineTable {
    pub header: Header,
    pub code: u64,
    pub size: u64,
    pub bytes: [u8; 256 << 10],
}

/// A page of a native stack. Pages come from the innermost outwards, just before their hit.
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

    /// How many pages a hit copies at most. Under Python's frames, a frequent one needs only the top.
    #[inline(always)]
    pub const fn limit(cookie: Cookie, has_interpreter: bool) -> u64 {
        if cookie.has(Flags::FREQUENT) && has_interpreter { 2 } else { 16 }
    }
}

const _: () = assert!(
    size_of::<Hit>() < size_of::<Return>()
        && size_of::<Return>() < size_of::<Name>()
        && size_of::<Name>() < size_of::<StringArgument>()
        && size_of::<StringArgument>() < size_of::<PythonStack>()
        && size_of::<PythonStack>() < size_of::<NativePage>()
        && size_of::<NativePage>() < size_of::<PythonCode>()
        && size_of::<PythonCode>() < size_of::<PythonLineTable>()
);
