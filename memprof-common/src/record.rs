//! The records of the ring buffer. Their sizes differ, which is how the reader tells them apart.

use bytemuck::{Pod, Zeroable};

use crate::Cookie;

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

/// The name of an object, as each place in which a `std::string` may keep its text.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Name {
    pub header: Header,
    pub object: u64,
    /// The string itself, where libc++ keeps short text.
    pub inline: [u64; 3],
    /// What its first word points to: libstdc++'s text.
    pub behind_first_word: [u8; 32],
    /// What its third word points to: libc++'s long text.
    pub behind_third_word: [u8; 32],
}

const _: () =
    assert!(size_of::<Hit>() < size_of::<Return>() && size_of::<Return>() < size_of::<Name>());
