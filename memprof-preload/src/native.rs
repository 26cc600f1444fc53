//! Copies the calling thread's native stack, for the collector to unwind.

use memprof_common::python::Memory as _;
use memprof_common::{Header, NativePage};

use crate::arch::Frame;
use crate::memory::Trusted;
use crate::session::Session;
use crate::{python, sys};

#[cold]
pub fn send_stack(session: &Session, frame: &Frame, header: &Header) {
    let first = frame.stack_pointer() & !(NativePage::SIZE as u64 - 1);
    let count = NativePage::limit(header.cookie, python::interpreter().is_some());
    let pages = (0..count).map(|index| first + index * NativePage::SIZE as u64);
    // What lies past a stack's end may be unmapped by another thread at any moment.
    let end = sys::stack_end(frame.stack_pointer());
    for address in pages.take_while(|&page| page < end && sys::is_readable(page)) {
        let is_sent = session.send_with(|page: &mut NativePage| {
            (page.header, page.address) = (*header, address);
            (page.stack_pointer, page.frame_pointer) =
                (frame.stack_pointer(), frame.frame_pointer());
            Trusted.read(address, &mut page.bytes);
        });
        if !is_sent {
            return;
        }
    }
}
