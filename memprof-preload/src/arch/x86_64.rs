//! The System V calling convention on x86-64.

use core::arch::{asm, global_asm};
use core::mem::{MaybeUninit, offset_of};

use memprof_common::Hit;
use memprof_common::offsets::PTHREAD_TID;

use super::{STACK_ARGUMENTS, STUB_BYTES, STUBS};

// Relocation types (`elf.h`).
pub const R_ABSOLUTE: u32 = 1;
pub const R_GLOB_DAT: u32 = 6;
pub const R_JUMP_SLOT: u32 = 7;
pub const R_RELATIVE: u32 = 8;

/// A call in progress, on its thread's stack.
#[repr(C)]
pub struct Frame {
    outgoing: [MaybeUninit<u64>; STACK_ARGUMENTS],
    pub arguments: [u64; 6],
    /// The registers in which a caller may have left a pointer that it has just used: rbp first.
    pub candidates: [u64; 8],
    /// The one floating-point argument that a hooked function has.
    xmm0: u64,
    pub slot: usize,
    /// rax and rdx, once the function has returned.
    pub results: [MaybeUninit<u64>; 2],
    /// What the hook keeps from the entry to the return.
    pub entry: MaybeUninit<Hit>,
}

/// With the return address, a multiple of 16.
const FRAME_BYTES: usize = size_of::<Frame>().next_multiple_of(16) + 8;

impl Frame {
    /// As it was at the function's first byte, so it points to the return address.
    #[inline(always)]
    pub fn stack_pointer(&self) -> u64 {
        (&raw const *self as usize + FRAME_BYTES) as u64
    }

    pub fn frame_pointer(&self) -> u64 {
        self.candidates[0]
    }

    /// Here the address of the object that a function returns is its first argument already.
    pub fn prepend_result_address(&mut self) {}
}

/// # Safety
///
/// The thread's descriptor reaches [`PTHREAD_TID`].
#[inline(always)]
pub unsafe fn stored_thread_id() -> u32 {
    let id;
    // SAFETY: the caller guarantees it.
    unsafe {
        asm!("mov {:e}, fs:[{}]", out(reg) id, const PTHREAD_TID, options(nostack, preserves_flags, readonly))
    };
    id
}

/// Fetches two cache lines. Any address will do.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing.
    unsafe {
        asm!("prefetchw [{0}]", "prefetchw [{0} + 64]", in(reg) address, options(nostack, preserves_flags))
    };
}

global_asm!(
    r"
    .text
    .globl memprof_stubs
    .hidden memprof_stubs
    .type memprof_stubs, @function
    .balign {stub_bytes}
memprof_stubs:
    .cfi_startproc
    .set memprof_slot, 0
    .rept {stubs}
    .balign {stub_bytes}
    endbr64
    mov r11d, offset memprof_slot
    jmp 2f
    .set memprof_slot, memprof_slot + 1
    .endr
2:
    sub rsp, {frame}
    .cfi_adjust_cfa_offset {frame}
    .set memprof_at, {arguments}
    .irp register, rdi, rsi, rdx, rcx, r8, r9, rbp, rbx, r12, r13, r14, r15, rax, r9
    mov [rsp + memprof_at], \register
    .set memprof_at, memprof_at + 8
    .endr
    movq [rsp + {xmm0}], xmm0
    mov [rsp + {slot}], r11
    mov rdi, rsp
    call memprof_enter
    mov r11, rax
    mov r10, rdx
    .set memprof_at, {arguments}
    .irp register, rdi, rsi, rdx, rcx, r8, r9
    mov \register, [rsp + memprof_at]
    .set memprof_at, memprof_at + 8
    .endr
    movq xmm0, [rsp + {xmm0}]
    test r10, r10
    jnz 3f
    .cfi_remember_state
    add rsp, {frame}
    .cfi_adjust_cfa_offset -{frame}
    jmp r11
3:
    .cfi_restore_state
    .set memprof_at, 0
    .rept {stack_arguments}
    mov rax, [rsp + {frame} + 8 + memprof_at]
    mov [rsp + memprof_at], rax
    .set memprof_at, memprof_at + 8
    .endr
    call r11
    mov [rsp + {results}], rax
    mov [rsp + {results} + 8], rdx
    mov rdi, rsp
    call memprof_leave
    mov rax, [rsp + {results}]
    mov rdx, [rsp + {results} + 8]
    add rsp, {frame}
    .cfi_adjust_cfa_offset -{frame}
    ret
    .cfi_endproc
    .size memprof_stubs, . - memprof_stubs
    ",
    stubs = const STUBS,
    stub_bytes = const STUB_BYTES,
    stack_arguments = const STACK_ARGUMENTS,
    frame = const FRAME_BYTES,
    arguments = const offset_of!(Frame, arguments),
    xmm0 = const offset_of!(Frame, xmm0),
    slot = const offset_of!(Frame, slot),
    results = const offset_of!(Frame, results),
);

// The precompiled `core` names this in its unwind tables. Nothing unwinds through Rust code here.
global_asm!(
    ".globl rust_eh_personality",
    ".hidden rust_eh_personality",
    "rust_eh_personality: ud2"
);
