//! The System V calling convention on x86-64.

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::generated::bpf_get_attach_cookie;
use memprof_common::Cookie;

/// `call` pushes the return address, so at a function's entry it lies below the stack arguments.
const RETURN_ADDRESS_BYTES: u64 = 8;
/// The length of [`Registers::candidates`].
pub const CANDIDATE_REGISTERS: usize = 8;

/// The registers of the thread that hit a probe (`struct pt_regs`, `asm/ptrace.h`).
#[derive(Clone, Copy)]
pub struct Registers(*mut pt_regs);

impl Registers {
    pub fn new(context: *mut pt_regs) -> Self {
        Self(context)
    }

    fn saved(&self) -> &pt_regs {
        // SAFETY: the kernel's context is valid for as long as the program runs.
        unsafe { &*self.0 }
    }

    pub fn cookie(self) -> Cookie {
        // SAFETY: the pointer is the program's context.
        Cookie(unsafe { bpf_get_attach_cookie(self.0.cast()) })
    }

    pub fn arguments(self) -> [u64; 6] {
        let saved = self.saved();
        [saved.rdi, saved.rsi, saved.rdx, saved.rcx, saved.r8, saved.r9]
    }

    /// The registers in which a caller may have left a pointer that it has just used.
    pub fn candidates(self) -> [u64; CANDIDATE_REGISTERS] {
        let saved = self.saved();
        [saved.rax, saved.rbx, saved.rbp, saved.r12, saved.r13, saved.r14, saved.r15, saved.r9]
    }

    /// A C `int` result.
    pub fn status(self) -> u32 {
        self.saved().rax as u32
    }

    pub fn instruction_pointer(self) -> u64 {
        self.saved().rip
    }

    pub fn stack_pointer(self) -> u64 {
        self.saved().rsp
    }

    pub fn frame_pointer(self) -> u64 {
        self.saved().rbp
    }

    /// At a function's first byte, where the arguments passed in memory start.
    pub fn stack_arguments(self) -> u64 {
        self.stack_pointer() + RETURN_ADDRESS_BYTES
    }
}
