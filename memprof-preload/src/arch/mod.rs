//! The stubs that redirected pointers lead to, and all else that depends on the CPU.
//!
//! A stub leaves by a jump unless its hook needs the return. Its unwind rules have no personality,
//! so a C++ exception passes through as if it were not there. Rust code is never on the stack then.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod cpu;

pub use cpu::*;

pub const STUBS: usize = 128;
const STUB_BYTES: usize = 16;
/// More than any hooked function takes.
const STACK_ARGUMENTS: usize = 8;

/// How a stub goes on.
#[repr(C)]
pub struct Resume {
    pub original: usize,
    /// Not 0 if the hook needs the return.
    pub returns: usize,
}

impl Frame {
    /// Only once the function has returned.
    pub fn result(&mut self) -> &mut u64 {
        // SAFETY: the stub has stored it by then.
        unsafe { self.results[0].assume_init_mut() }
    }
}

pub fn stub(slot: usize) -> usize {
    unsafe extern "C" {
        fn memprof_stubs();
    }
    memprof_stubs as *const () as usize + slot * STUB_BYTES
}

/// Defines the stubs, which call `$enter(&mut Frame) -> Resume` and `$leave(&mut Frame)`.
macro_rules! stubs {
    ($enter:path, $leave:path) => {
        core::arch::global_asm!(
            ".globl memprof_enter, memprof_leave",
            ".hidden memprof_enter, memprof_leave",
            ".set memprof_enter, {enter}",
            ".set memprof_leave, {leave}",
            enter = sym $enter,
            leave = sym $leave,
        );
    };
}
pub(crate) use stubs;
