//! The way out of the kernel: one ring for all CPUs, which keeps an allocation before its free.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, bpf_pidns_info};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::{bpf_get_ns_current_pid_tgid, bpf_ktime_get_ns};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};
use memprof_common::{Cookie, Flags, Header, Loss, PidNamespace};

use crate::x86_64::Registers;

/// The collector sets the size.
#[map]
static RING: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

#[map]
static LOSSES: Array<u64> = Array::with_max_entries(Loss::ALL.len() as u32, 0);

#[map]
static PID_NAMESPACE: Array<PidNamespace> = Array::with_max_entries(1, 0);

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn header(registers: Registers, cookie: Cookie) -> Header {
    let ids = bpf_get_current_pid_tgid();
    let pid = match PID_NAMESPACE.get(0) {
        Some(namespace) if namespace.inode != 0 => pid_in(namespace),
        _ => (ids >> 32) as u32,
    };
    Header {
        time: now(),
        cookie,
        pid,
        thread: ids as u32,
        address: registers.instruction_pointer(),
    }
}

#[inline(always)]
fn pid_in(namespace: &PidNamespace) -> u32 {
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    let size = size_of_val(&ids) as u32;
    // SAFETY: `ids` has the size given. On failure the helper zeroes it.
    unsafe { bpf_get_ns_current_pid_tgid(namespace.device, namespace.inode, &raw mut ids, size) };
    ids.tgid
}

/// Never waits. Waking the collector would double a hit's cost, so it polls unless told otherwise.
#[inline(always)]
pub fn send<T>(record: &T, cookie: Cookie) -> bool {
    let wakeup = if cookie.has(Flags::WAKE) { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    let sent = RING.output::<T>(record, wakeup.into()).is_ok();
    if !sent {
        count(Loss::RingFull);
    }
    sent
}

#[inline(always)]
pub fn count(loss: Loss) {
    if let Some(counter) = LOSSES.get_ptr_mut(loss as u32) {
        // SAFETY: a map value is aligned and outlives the program.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, 1) };
    }
}
