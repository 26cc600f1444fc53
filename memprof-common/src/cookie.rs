//! The BPF attach cookie: 64 bits that the kernel hands to a program at each hit of a probe.

use bytemuck::{Pod, Zeroable};

/// Says which probe fired and what the kernel program must do there, so that the programs need
/// no table of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Cookie(pub u64);

const FLAGS_SHIFT: u32 = 8;
const PARAMETER_SHIFT: u32 = 24;
const ATTACHMENT_SHIFT: u32 = 40;

impl Cookie {
    /// Attachment ids are below this limit.
    pub const MAX_ATTACHMENTS: u32 = 1 << (u64::BITS - ATTACHMENT_SHIFT);

    pub const fn new(attachment: u32, probe: u8, flags: Flags, parameter: u16) -> Self {
        Self(
            (attachment as u64) << ATTACHMENT_SHIFT
                | (parameter as u64) << PARAMETER_SHIFT
                | (flags.0 as u64) << FLAGS_SHIFT
                | probe as u64,
        )
    }

    /// A cookie of the preloaded library, with the row of the probe that its hook stands for.
    pub const fn for_probe(self, probe: u8) -> Self {
        Self(self.0 & ((1 << ATTACHMENT_SHIFT) - (1 << FLAGS_SHIFT)) | probe as u64)
    }

    /// The id of the attachment: one file's probes, in one process or on the whole node. It is 0
    /// for the preloaded library.
    pub const fn attachment(self) -> u32 {
        (self.0 >> ATTACHMENT_SHIFT) as u32
    }

    /// The index into the collector's probe table.
    pub const fn probe(self) -> u8 {
        self.0 as u8
    }

    pub const fn has(self, flag: Flags) -> bool {
        (self.0 >> FLAGS_SHIFT) as u16 & flag.0 != 0
    }

    /// A negative second argument is the size of a free, which needs no stack.
    pub const fn wants_python_stack(self, arguments: &[u64; 6]) -> bool {
        self.has(Flags::PYTHON_STACK) && arguments[1] as i64 >= 0
    }

    /// An offset for [`Flags::NAMED_OBJECT`], an [`ExtraRead`] for [`Flags::EXTRA_READ`], or a
    /// [`StringType`] for [`Flags::STRING_ARGUMENT`].
    pub const fn parameter(self) -> u16 {
        (self.0 >> PARAMETER_SHIFT) as u16
    }
}

/// What a kernel program does at a probe besides recording the registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(u16);

impl Flags {
    pub const NONE: Self = Self(0);
    /// Wake the collector at once.
    pub const WAKE: Self = Self(1);
    /// Pause the thread until the collector has caught up. Only the preloaded library can.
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
    /// The probe may fire for every tensor, so in a Python process copy only the native stack's top.
    pub const FREQUENT: Self = Self(1 << 9);
    /// The second argument is a `std::string`; send it.
    pub const TEXT_ARGUMENT: Self = Self(1 << 10);
    /// The first argument is a code object that is being freed. Drop it from the cache, and
    /// send nothing.
    pub const CODE_FREED: Self = Self(1 << 11);
    /// If the hit reports an allocation on a GPU, store its
    /// [`BlockRequest`](crate::block::BlockRequest) in the arguments.
    pub const BLOCK_REQUEST: Self = Self(1 << 12);
    /// Send the second argument as a [`StringArgument`](crate::StringArgument).
    pub const STRING_ARGUMENT: Self = Self(1 << 13);

    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The C++ type of a string argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
#[non_exhaustive]
pub enum StringType {
    /// `const char *`, which may be null.
    Pointer,
    /// `const std::string &`, in either ABI of libstdc++.
    String,
    /// `const std::optional<std::string> &`, in the C++11 ABI.
    Optional,
}

impl StringType {
    /// `std::optional<std::string>::_M_engaged`, which follows the string (libstdc++'s `<optional>`).
    pub const OPTIONAL_ENGAGED: u64 = 32;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_field_has_its_own_bits() {
        let cookie = Cookie::new(0xa1_a2a3, 0xb1, Flags::HOLD.with(Flags::CODE_FREED), 0xc1c2);
        assert_eq!(cookie.0, 0xa1a2_a3c1_c208_02b1);
        assert_eq!(
            (cookie.attachment(), cookie.probe(), cookie.parameter()),
            (0xa1_a2a3, 0xb1, 0xc1c2)
        );
        assert!(
            cookie.has(Flags::HOLD) && cookie.has(Flags::CODE_FREED) && !cookie.has(Flags::WAKE)
        );
    }

    #[test]
    fn the_largest_values_set_no_flag() {
        let cookie = Cookie::new(Cookie::MAX_ATTACHMENTS - 1, u8::MAX, Flags::NONE, u16::MAX);
        assert_eq!(cookie.0, 0xffff_ffff_ff00_00ff);
        assert!(!cookie.has(Flags(u16::MAX)));
    }

    #[test]
    fn a_free_gets_no_python_stack() {
        let wants_stack = |flags, size: i64| {
            Cookie::new(1, 1, flags, 0).wants_python_stack(&[0, size as u64, 0, 0, 0, 0])
        };
        assert!(wants_stack(Flags::PYTHON_STACK, 512));
        assert!(wants_stack(Flags::PYTHON_STACK, 0));
        assert!(!wants_stack(Flags::PYTHON_STACK, -512));
        assert!(!wants_stack(Flags::NATIVE_STACK, 512));
    }

    #[test]
    fn an_extra_read_has_its_argument_in_the_low_byte() {
        let read = ExtraRead { argument: 2, offset: 0xf8 };
        assert_eq!(read.to_parameter(), 0xf802);
        assert_eq!(ExtraRead::from_parameter(0xf802), read);
    }
}
