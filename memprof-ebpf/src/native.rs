//! Copies a thread's native stack. PyTorch has no frame pointers, so only the collector, with
//! `.eh_frame`, can unwind it.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use memprof_common::python::Memory as _;
use memprof_common::{Header, NativePage};

use crate::user::UserMemory;
use crate::x86_64::Registers;
use crate::{python, ring};

#[inline(never)]
pub fn send_stack(registers: Registers, header: &Header) {
    let Some(wakeup) = ring::wakeup_for_stack() else { return };
    let first_page = registers.stack_pointer() & !(NativePage::SIZE as u64 - 1);
    for index in 0..NativePage::limit(header.cookie, python::has_interpreter(header.pid)) {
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
