//! Entry-only probes. A return probe would break the unwinding of a C++ exception.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::helpers::generated::bpf_probe_read_user_str;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_probe_read_user_str_bytes};
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use memprof_common::block::is_gpu_allocation;
use memprof_common::{Flags, Header, Hit, Loss, Name, StringArgument, StringType};

use crate::x86_64::Registers;
use crate::{block, native, python, ring, user};

/// The records already sent, by attachment and process, then by an object's or a probe's address.
#[map]
static SENT: LruHashMap<[u64; 2], u8> = LruHashMap::with_max_entries(16384, 0);

#[inline(always)]
pub fn hit(registers: Registers) {
    let cookie = registers.cookie();
    let mut hit = Hit {
        header: ring::header(registers, cookie),
        arguments: registers.arguments(),
        python_stack: 0,
    };
    if cookie.has(Flags::CODE_FREED) {
        return python::invalidate_code(hit.header.pid, hit.arguments[0]);
    }
    let owner = || u64::from(cookie.attachment()) << 32 | bpf_get_current_pid_tgid() >> 32;

    if cookie.has(Flags::ONCE) {
        let key = [owner(), hit.header.address];
        if SENT.get_ptr(key).is_some() {
            return;
        }
        mark_sent(key);
    }
    if cookie.has(Flags::NAMED_OBJECT) {
        let key = [owner(), hit.arguments[0]];
        if SENT.get_ptr(key).is_none() && send_name(&hit.header, hit.arguments[0]) {
            mark_sent(key);
        }
    }
    if cookie.has(Flags::TEXT_ARGUMENT) {
        send_name(&hit.header, hit.arguments[1]);
    }
    if cookie.has(Flags::STRING_ARGUMENT) {
        send_string(registers, &hit.header, hit.arguments[1]);
    }
    if cookie.has(Flags::BLOCK_REQUEST) && is_gpu_allocation(&hit.arguments) {
        block::add_request(registers, owner(), &mut hit.arguments);
    }
    if cookie.wants_python_stack(&hit.arguments) {
        hit.python_stack = python::stack(&hit.header);
    } else if cookie.has(Flags::PYTHON_STACK) && python::is_collecting(hit.header.pid) {
        hit.python_stack = Hit::IN_COLLECTION;
    }
    if cookie.has(Flags::NATIVE_STACK) {
        native::send_stack(registers, &hit.header);
    }
    ring::send(&hit, cookie);
}

#[inline(always)]
fn mark_sent(key: [u64; 2]) {
    // If this fails, the record is only sent again.
    let _ = SENT.insert(key, 1, 0);
}

#[inline(never)]
fn send_name(header: &Header, object: u64) -> bool {
    let string = object + u64::from(header.cookie.parameter());
    let inline = user::read::<[u64; 3]>(string).unwrap_or_default();
    let mut name = Name {
        header: *header,
        object,
        inline,
        behind_first_word: [0; 96],
        behind_third_word: [0; 32],
    };
    // SAFETY: the helper checks the addresses. At most one of the words is a pointer, and a failed read leaves zeros.
    unsafe {
        let _ = bpf_probe_read_user_str_bytes(inline[0] as *const u8, &mut name.behind_first_word);
        let _ = bpf_probe_read_user_str_bytes(inline[2] as *const u8, &mut name.behind_third_word);
    }
    ring::send(&name, header.cookie)
}

/// The probe is on the function's first byte, so the return address is on top of the stack.
#[inline(never)]
fn send_string(registers: Registers, header: &Header, argument: u64) {
    let is = |kind: StringType| header.cookie.parameter() == kind as u16;
    let is_none = is(StringType::Optional)
        && user::read::<u8>(argument + StringType::OPTIONAL_ENGAGED) == Some(0);
    let Some(mut entry) = ring::RING.reserve::<StringArgument>(0) else {
        return ring::count(Loss::RingFull);
    };
    // SAFETY: the record is ours until it is submitted, and its reader stops at `size`.
    let record = unsafe { entry.assume_init_mut() };
    record.header = *header;
    record.return_address = user::read(registers.stack_pointer()).unwrap_or(0);
    record.size = if is_none || argument == 0 {
        0
    } else {
        let text =
            if is(StringType::Pointer) { argument } else { user::read(argument).unwrap_or(0) };
        let (into, size) = (record.bytes.as_mut_ptr().cast(), record.bytes.len() as u32);
        // SAFETY: `into` has the size given, and the helper checks the address.
        unsafe { bpf_probe_read_user_str(into, size, text as *const _) }
    };
    entry.submit(BPF_RB_NO_WAKEUP.into());
}
