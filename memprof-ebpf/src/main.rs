//! The kernel programs. They copy registers into the ring buffer, and the collector decodes them.
//!
//! Nothing here is newer than Linux 5.15. A program can be preempted, so per-CPU scratch
//! space must be claimed before use. Before Linux 6.13, all the functions in a chain of calls share
//! 512 bytes of stack, so those with large frames do not call each other.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has an atomic add but no `fetch_add`")]

mod block;
mod calls;
mod hooks;
mod native;
mod python;
mod ring;
mod user;
mod x86_64;

use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};

use crate::x86_64::Registers;

/// The entry of a function whose arguments are all that is needed.
#[uprobe]
pub fn on_hook(context: ProbeContext) {
    hooks::hit(Registers::new(context.regs));
}

/// The first byte of a function whose result is needed too.
#[uprobe]
pub fn on_call(context: ProbeContext) {
    calls::enter(Registers::new(context.regs));
}

#[uretprobe]
pub fn on_return(context: RetProbeContext) {
    calls::leave(Registers::new(context.regs));
}

/// Stands in for `on_return` on kernels whose return probes kill a process under seccomp.
#[uprobe]
pub fn on_ret_opcode(context: ProbeContext) {
    calls::leave(Registers::new(context.regs));
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects any program that can get here.
    loop {}
}
