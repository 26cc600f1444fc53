//! Probes on both ends of a call to a C API, whose results exist only once it has returned.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_probe_read_user};
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use aya_log_ebpf::debug;
use memprof_common::{Cookie, ExtraRead, Flags, Hit, Loss, Return};

use crate::ring;
use crate::x86_64::Registers;

/// Calls under way, by thread and cookie. Those of killed threads age out.
#[map]
static CALLS: LruHashMap<[u64; 2], Hit> = LruHashMap::with_max_entries(16384, 0);

#[inline(always)]
fn key(cookie: Cookie) -> [u64; 2] {
    [bpf_get_current_pid_tgid(), cookie.0]
}

#[inline(always)]
pub fn enter(registers: Registers) {
    let cookie = registers.cookie();
    let mut hit = Hit { header: ring::header(registers, cookie), arguments: registers.arguments() };
    hit.arguments[5] = registers.stack_pointer();
    if cookie.has(Flags::STACK_ARGUMENTS) {
        let Some([first, second, third]) = read::<[u64; 3]>(registers.stack_arguments()) else {
            return ring::count(Loss::Unreadable);
        };
        (hit.arguments[1], hit.arguments[2], hit.arguments[3]) = (first, second, third);
    }
    if CALLS.insert(key(cookie), hit, 0).is_err() {
        return ring::count(Loss::CallTableFull);
    }
    ring::send(&hit, cookie);
}

#[inline(always)]
pub fn leave(registers: Registers) {
    let cookie = registers.cookie();
    // SAFETY: only this thread writes or removes this entry. It is absent if the call began
    // before the probes were attached.
    let Some(&entry) = (unsafe { CALLS.get(key(cookie)) }) else { return };
    let _ = CALLS.remove(key(cookie));

    let status = registers.status().into();
    let mut record = Return { entry, time: ring::now(), status, result: 0, extra: 0 };
    if status == 0 && read_results(&mut record, cookie).is_none() {
        debug!(&(), "the results of probe {} are not resident", cookie.probe());
        return ring::count(Loss::Unreadable);
    }
    ring::send(&record, cookie);
}

#[inline(always)]
fn read_results(record: &mut Return, cookie: Cookie) -> Option<()> {
    let [first, second, third, ..] = record.entry.arguments;
    if cookie.has(Flags::READ_RESULT) {
        record.result = read(first)?;
    }
    if cookie.has(Flags::EXTRA_READ) {
        let ExtraRead { argument, offset } = ExtraRead::from_parameter(cookie.parameter());
        let pointer = match argument {
            0 => first,
            1 => second,
            _ => third,
        };
        record.extra = read(pointer + u64::from(offset))?;
    }
    Some(())
}

#[inline(always)]
fn read<T>(address: u64) -> Option<T> {
    // SAFETY: the helper checks the address, and any bytes make an integer.
    unsafe { bpf_probe_read_user(address as *const T) }.ok()
}
