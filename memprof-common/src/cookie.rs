//! The 64 bits that travel with each attached probe.

use bytemuck::{Pod, Zeroable};

/// Says which probe fired and what the kernel program must do there, so that the programs need
/// no table of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Cookie(pub u64);

impl Cookie {
    pub const MOST_ATTACHMENTS: u32 = 1 << 24;

    pub const fn new(attachment: u32, probe: u8, flags: Flags, parameter: u16) -> Self {
        Self(
            (attachment as u64) << 40
                | (parameter as u64) << 24
                | (flags.0 as u64) << 8
                | probe as u64,
        )
    }

    /// One file, attached to one process or to the node.
    pub const fn attachment(self) -> u32 {
        (self.0 >> 40) as u32
    }

    /// The row of the collector's probe table.
    pub const fn probe(self) -> u8 {
        self.0 as u8
    }

    pub const fn has(self, flag: Flags) -> bool {
        (self.0 >> 8) as u16 & flag.0 != 0
    }

    /// A negative second argument is the size of a free, which needs no stack.
    pub const fn wants_python_stack(self, arguments: &[u64; 6]) -> bool {
        self.has(Flags::PYTHON_STACK) && arguments[1] as i64 >= 0
    }

    /// An offset for [`Flags::NAMED_OBJECT`], or an [`ExtraRead`] for [`Flags::EXTRA_READ`].
    pub const fn parameter(self) -> u16 {
        (self.0 >> 24) as u16
    }
}

/// What a kernel program does at a probe besides recording the registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(u16);

impl Flags {
    pub const NONE: Self = Self(0);
    /// Wake the collector at once.
    pub const WAKE: Self = Self(1);
    /// Stop the thread with [`HOLD_SIGNAL`](crate::HOLD_SIGNAL).
    pub const HOLD: Self = Self(1 << 1);
    /// Ignore every hit but a process's first.
    pub const ONCE: Self = Self(1 << 2);
    /// The first argument is an object with a `std::string` name; send that once.
    pub const NAMED_OBJECT: Self = Self(1 << 3);
    /// Arguments 1 to 3 are a structure passed on the stack.
    pub const STACK_ARGUMENTS: Self = Self(1 << 4);
    /// After a successful call, read the word that the first argument points to.
    pub const READ_RESULT: Self = Self(1 << 5);
    /// After a successful call, read one more word.
    pub const EXTRA_READ: Self = Self(1 << 6);
    /// Take the thread's Python stack.
    pub const PYTHON_STACK: Self = Self(1 << 7);
    /// Copy the thread's native stack, for the collector to unwind.
    pub const NATIVE_STACK: Self = Self(1 << 8);
    /// In Python this may run for every tensor, so there the native stack's top must do.
    pub const FREQUENT: Self = Self(1 << 9);
    /// The second argument is a `std::string`; send it.
    pub const TEXT_ARGUMENT: Self = Self(1 << 10);
    /// The first argument is a code object that is being freed. Forget it, and send nothing.
    pub const CODE_FREED: Self = Self(1 << 11);

    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A word in the caller's memory, at `offset` bytes from where argument `argument` points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExtraRead {
    pub argument: u8,
    pub offset: u8,
}

impl ExtraRead {
    pub const fn to_parameter(self) -> u16 {
        u16::from_le_bytes([self.argument, self.offset])
    }

    pub const fn from_parameter(parameter: u16) -> Self {
        let [argument, offset] = parameter.to_le_bytes();
        Self { argument, offset }
    }
}
