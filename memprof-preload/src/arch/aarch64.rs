//! The Arm procedure call standard, AAPCS64.

use core::arch::{asm, global_asm};
use core::mem::{MaybeUninit, offset_of};

use memprof_common::Hit;
use memprof_common::offsets::PTHREAD_TID;

use super::{STACK_ARGUMENTS, STUB_BYTES, STUBS};

// Relocation types (`elf.h`).
pub const R_ABSOLUTE: u32 = 257;
pub const R_GLOB_DAT: u32 = 1025;
pub const R_JUMP_SLOT: u32 = 1026;
pub const R_RELATIVE: u32 = 1027;

/// A call in progress, on its thread's stack.
#[repr(C, align(16))]
pub struct Frame {
    outgoing: [MaybeUninit<u64>; STACK_ARGUMENTS],
    pub arguments: [u64; 6],
    /// The registers in which a caller may have left a pointer that it has just used: x19 to x28.
    pub candidates: [u64; 10],
    /// x0 to x7, as the original gets them.
    registers: [u64; 8],
    /// x8, where a function that returns a C++ object puts it.
    result_address: u64,
    /// The one floating-point argument that a hooked function has.
    d0: u64,
    pub slot: usize,
    /// x0 and x1, once the function has returned.
    pub results: [MaybeUninit<u64>; 2],
    /// What the hook keeps from the entry to the return.
    pub entry: MaybeUninit<Hit>,
}

/// A frame, and above it the stub's frame record: the caller's x29, and the return address.
#[repr(C)]
struct Stack {
    frame: Frame,
    frame_pointer: u64,
    return_address: u64,
}

impl Frame {
    /// Points to the return address, above which the caller's frame begins.
    #[inline(always)]
    pub fn stack_pointer(&self) -> u64 {
        (&raw const *self as usize + offset_of!(Stack, return_address)) as u64
    }

    pub fn frame_pointer(&self) -> u64 {
        let address = &raw const *self as usize + offset_of!(Stack, frame_pointer);
        // SAFETY: only the stub makes a frame, and it stores this word first.
        unsafe { (address as *const u64).read() }
    }

    /// Makes the address of the object that the function returns its first argument.
    pub fn prepend_result_address(&mut self) {
        self.arguments.copy_within(..5, 1);
        self.arguments[0] = self.result_address;
    }
}

/// # Safety
///
/// The thread's descriptor reaches [`PTHREAD_TID`].
#[inline(always)]
pub unsafe fn stored_thread_id() -> u32 {
    // The descriptor ends at the thread pointer, and its size varies with glibc's version.
    // SAFETY: the caller guarantees it.
    unsafe { ((libc::pthread_self() + PTHREAD_TID) as *const u32).read() }
}

/// Fetches two cache lines. Any address will do.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing.
    unsafe {
        asm!("prfm pstl1keep, [{0}]", "prfm pstl1keep, [{0}, 64]", in(reg) address, options(nostack, preserves_flags))
    };
}

// `hint 34` is `bti c`. A function that begins with it accepts a jump only through x16 or x17.
global_asm!(
    r"
    .macro memprof_pairs operation, at, first, second, rest:vararg
    \operation \first, \second, [sp, \at]
    .ifnb \rest
    memprof_pairs \operation, (\at+16), \rest
    .endif
    .endm

    .text
    .globl memprof_stubs
    .hidden memprof_stubs
    .type memprof_stubs, %function
    .balign {stub_bytes}
memprof_stubs:
    .cfi_startproc
    .set memprof_slot, 0
    .rept {stubs}
    .balign {stub_bytes}
    hint 34
    mov x9, memprof_slot
    b 2f
    .set memprof_slot, memprof_slot + 1
    .endr
2:
    sub sp, sp, {stack}
    .cfi_def_cfa_offset {stack}
    stp x29, x30, [sp, {record}]
    .cfi_offset x29, -16
    .cfi_offset x30, -8
    add x29, sp, {record}
    memprof_pairs stp, {arguments}, x0, x1, x2, x3, x4, x5
    memprof_pairs stp, {candidates}, x19, x20, x21, x22, x23, x24, x25, x26, x27, x28
    memprof_pairs stp, {registers}, x0, x1, x2, x3, x4, x5, x6, x7
    str x8, [sp, {result_address}]
    str d0, [sp, {d0}]
    str x9, [sp, {slot}]
    mov x0, sp
    bl memprof_enter
    mov x16, x0
    mov x9, x1
    memprof_pairs ldp, {registers}, x0, x1, x2, x3, x4, x5, x6, x7
    ldr x8, [sp, {result_address}]
    ldr d0, [sp, {d0}]
    cbnz x9, 3f
    .cfi_remember_state
    ldp x29, x30, [sp, {record}]
    .cfi_restore x29
    .cfi_restore x30
    add sp, sp, {stack}
    .cfi_def_cfa_offset 0
    br x16
3:
    .cfi_restore_state
    .set memprof_at, 0
    .rept {stack_arguments}
    ldr x9, [sp, {stack} + memprof_at]
    str x9, [sp, memprof_at]
    .set memprof_at, memprof_at + 8
    .endr
    blr x16
    stp x0, x1, [sp, {results}]
    mov x0, sp
    bl memprof_leave
    ldp x0, x1, [sp, {results}]
    ldp x29, x30, [sp, {record}]
    .cfi_restore x29
    .cfi_restore x30
    add sp, sp, {stack}
    .cfi_def_cfa_offset 0
    ret
    .cfi_endproc
    .size memprof_stubs, . - memprof_stubs
    ",
    stubs = const STUBS,
    stub_bytes = const STUB_BYTES,
    stack_arguments = const STACK_ARGUMENTS,
    stack = const size_of::<Stack>(),
    record = const offset_of!(Stack, frame_pointer),
    arguments = const offset_of!(Frame, arguments),
    candidates = const offset_of!(Frame, candidates),
    registers = const offset_of!(Frame, registers),
    result_address = const offset_of!(Frame, result_address),
    d0 = const offset_of!(Frame, d0),
    slot = const offset_of!(Frame, slot),
    results = const offset_of!(Frame, results),
);

// A precompiled `core` names this in its unwind tables. Nothing unwinds through Rust code here.
global_asm!(
    ".globl rust_eh_personality",
    ".hidden rust_eh_personality",
    "rust_eh_personality: udf 0"
);
