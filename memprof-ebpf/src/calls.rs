//! Probes on both ends of a call to a C API, whose results exist only once it has returned.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use aya_log_ebpf::debug;

use memprof_common::{Cookie, ExtraRead, Flags, Hit, Loss, Return};

use crate::user::read;
use crate::x86_64::Registers;
use crate::{native, python, ring};

/// Calls in progress, by thread and cookie. The LRU evicts those of killed threads.
#[map]
static CALLS: LruHashMap<[u64; 2], Hit> = LruHashMap::with_max_entries(16384, 0);

/// For each thread, the stack pointer and cookie of the call whose stack was taken. The calls
/// inside it need none, and could not be unwound past its return probe.
#[map]
static OUTERMOST: LruHashMap<u64, [u64; 2]> = LruHashMap::with_max_entries(16384, 0);

#[inline(always)]
fn begin_outermost(stack_pointer: u64, cookie: Cookie) -> bool {
    let thread = bpf_get_current_pid_tgid();
    // SAFETY: only this thread writes or removes this entry.
    let is_inside = unsafe { OUTERMOST.get(thread) }
        .is_some_and(|&[outer, other]| stack_pointer <= outer && other != cookie.0);
    !is_inside && OUTERMOST.insert(thread, [stack_pointer, cookie.0], 0).is_ok()
}

#[inline(always)]
fn end_outermost(cookie: Cookie) {
    let thread = bpf_get_current_pid_tgid();
    // SAFETY: only this thread writes or removes this entry.
    if unsafe { OUTERMOST.get(thread) }.is_some_and(|&[_, outer]| outer == cookie.0) {
        let _ = OUTERMOST.remove(thread);
    }
}

#[inline(always)]
fn key(cookie: Cookie) -> [u64; 2] {
    [bpf_get_current_pid_tgid(), cookie.0]
}

#[inline(always)]
pub fn enter(registers: Registers) {
    let cookie = registers.cookie();
    let mut hit = Hit {
        header: ring::header(registers, cookie),
        arguments: registers.arguments(),
        python_stack: 0,
    };
    hit.arguments[5] = registers.stack_pointer();
    if cookie.has(Flags::STACK_ARGUMENTS) {
        let Some([first, second, third]) = read::<[u64; 3]>(registers.stack_arguments()) else {
            return ring::count(Loss::Unreadable);
        };
        (hit.arguments[1], hit.arguments[2], hit.arguments[3]) = (first, second, third);
    }
    if cookie.has(Flags::PYTHON_STACK) && begin_outermost(registers.stack_pointer(), cookie) {
        hit.python_stack = python::stack(&hit.header);
        native::send_stack(registers, &hit.header);
    }
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit the stack")]
    if CALLS.insert(key(cookie), &hit, 0).is_err() {
        return ring::count(Loss::CallTableFull);
    }
    ring::send(&hit, cookie);
}

#[inline(always)]
pub fn leave(registers: Registers) {
    let cookie = registers.cookie();
    end_outermost(cookie);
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
