//! The ring buffer to user space. All CPUs share one, which keeps an allocation before its free.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::{
    BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, BPF_RB_RING_SIZE, bpf_pidns_info,
};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::{bpf_get_ns_current_pid_tgid, bpf_ktime_get_ns};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};
use memprof_common::{Cookie, Flags, Header, Loss, Settings};

use crate::x86_64::Registers;

/// The collector sets the size.
#[map]
pub static RING: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

#[map]
static LOSSES: Array<u64> = Array::with_max_entries(Loss::ALL.len() as u32, 0);

#[map]
pub static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn header(registers: Registers, cookie: Cookie) -> Header {
    let ids = bpf_get_current_pid_tgid();
    let (pid, thread) = match SETTINGS.get(0) {
        Some(settings) if settings.namespace_inode != 0 => {
            let own = ids_in_namespace(settings);
            (own.tgid, if own.pid == 0 { ids as u32 } else { own.pid })
        }
        _ => ((ids >> 32) as u32, ids as u32),
    };
    Header { time: now(), cookie, pid, thread, address: registers.instruction_pointer() }
}

#[inline(always)]
fn ids_in_namespace(settings: &Settings) -> bpf_pidns_info {
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    let size = size_of_val(&ids) as u32;
    // SAFETY: `ids` has the size given. On failure the helper zeroes it.
    unsafe {
        bpf_get_ns_current_pid_tgid(
            settings.namespace_device,
            settings.namespace_inode,
            &raw mut ids,
            size,
        )
    };
    ids
}

/// Never waits. Waking the collector would double a hit's overhead, so it polls unless the
/// cookie has [`Flags::WAKE`].
#[inline(always)]
pub fn send<T>(record: &T, cookie: Cookie) -> bool {
    let wakeup = if cookie.has(Flags::WAKE) { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    let sent = RING.output::<T>(record, wakeup.into()).is_ok();
    if !sent {
        count(Loss::RingFull);
    }
    sent
}

/// Stacks are large and events matter more, so stacks get only half of the ring buffer. They wake
/// the collector once 1/32 of it is unread.
#[inline(always)]
pub fn wakeup_for_stack() -> Option<u64> {
    let (unread, size) =
        (RING.query(BPF_RB_AVAIL_DATA.into()), RING.query(BPF_RB_RING_SIZE.into()));
    (unread < size / 2)
        .then_some(if unread > size / 32 { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into())
}

#[inline(always)]
pub fn count(loss: Loss) {
    if let Some(counter) = LOSSES.get_ptr_mut(loss as u32) {
        // SAFETY: a map value is aligned and outlives the program.
        unsafe { add(counter, 1) };
    }
}

/// # Safety
///
/// `counter` is in a map's value.
#[inline(always)]
pub unsafe fn add(counter: *mut u64, amount: i64) {
    // SAFETY: the caller guarantees it.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, amount as u64) };
}
