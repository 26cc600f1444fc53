//! What depends on the CPU, for the one that memprof runs on. Both CPUs' code is always compiled, so
//! that the unit tests cover it.

use object::elf;

pub use super::optional_field::OptionalField;
use super::{aarch64, x86_64};

pub const IS_AARCH64: bool = cfg!(target_arch = "aarch64");
pub const NAME: &str = if IS_AARCH64 { "aarch64" } else { "x86-64" };
pub const ELF_MACHINE: u16 = if IS_AARCH64 { elf::EM_AARCH64 } else { elf::EM_X86_64 };
pub const R_RELATIVE: u32 =
    if IS_AARCH64 { elf::R_AARCH64_RELATIVE } else { elf::R_X86_64_RELATIVE };

/// The size that a deleting destructor passes to `operator delete`.
pub fn deleted_size(code: &[u8]) -> Option<u64> {
    if IS_AARCH64 { aarch64::deleted_size(code) } else { x86_64::deleted_size(code) }
}

/// The field in which a setter stores a `double` as an integer.
pub fn truncated_double_field(code: &[u8]) -> Option<OptionalField> {
    if IS_AARCH64 {
        aarch64::truncated_double_field(code)
    } else {
        x86_64::truncated_double_field(code)
    }
}

/// The instruction that a return address on a stack points to.
pub fn return_address(word: u64) -> u64 {
    #[cfg(target_arch = "aarch64")]
    let word = aarch64::without_signature(word);
    word
}
