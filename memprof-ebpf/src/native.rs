//! Copies a thread's native stack. PyTorch has no frame pointers, so only the collector, with
//! `.eh_frame`, can unwind it.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use memprof_common::python::Memory as _;
use memprof_common::{Flags, Header, NativePage};

use crate::user::UserMemory;
use crate::x86_64::Registers;
use crate::{python, ring};

const MAX_PAGES: u64 = 16;
/// The limit at a [`Flags::FREQUENT`] probe in a Python process.
const MAX_FREQUENT_PAGES: u64 = 2;

#[inline(never)]
pub fn send_stack(registers: Registers, header: &Header) {
    let Some(wakeup) = ring::wakeup_for_stack() else { return };
    let is_frequent = header.cookie.has(Flags::FREQUENT) && python::has_interpreter(header.pid);
    let first_page = registers.stack_pointer() & !(NativePage::SIZE as u64 - 1);
    for index in 0..if is_frequent { MAX_FREQUENT_PAGES } else { MAX_PAGES } {
        let Some(mut entry) = ring::RING.reserve::<NativePage>(0) else { return };
        // SAFETY: the record is ours until it is submitted, and all of it is written here.
        let page = unsafe { entry.assume_init_mut() };
        page.header = *header;
        (page.stack_pointer, page.frame_pointer) =
            (registers.stack_pointer(), registers.frame_pointer());
        page.address = first_page + index * NativePage::SIZE as u64;
        if UserMemory.read(page.address, &mut page.bytes) != 0 {
            // The stack ends here.
            return entry.discard(BPF_RB_NO_WAKEUP.into());
        }
        entry.submit(if index == 0 { wakeup } else { BPF_RB_NO_WAKEUP.into() });
    }
}
