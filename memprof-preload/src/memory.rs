//! Reads the process's own memory.

use memprof_common::python::Memory;

use crate::sys::{self, MIN_PAGE_BYTES};

/// For what is known to be there, such as the calling thread's frames.
pub struct Trusted;

/// For what may not be, at the price of a system call for each page.
pub struct Checked;

impl Memory for Trusted {
    #[inline(always)]
    fn read(&self, address: u64, into: &mut [u8]) -> i64 {
        if address < MIN_PAGE_BYTES as u64 {
            return fault(into);
        }
        // SAFETY: users of this type follow only pointers that their owner keeps valid.
        unsafe { into.as_mut_ptr().copy_from_nonoverlapping(address as *const u8, into.len()) };
        0
    }

    #[inline(always)]
    fn is_own(&self) -> bool {
        true
    }

    #[inline(always)]
    fn own_word(&self, address: u64) -> u64 {
        // SAFETY: the walk asks only for the fields of a frame that is not null.
        unsafe { (address as *const u64).read() }
    }
}

impl Memory for Checked {
    fn read(&self, address: u64, into: &mut [u8]) -> i64 {
        let (first, end) =
            (address & !(MIN_PAGE_BYTES as u64 - 1), address.saturating_add(into.len() as u64));
        if (first..end).step_by(MIN_PAGE_BYTES).all(sys::is_readable) {
            Trusted.read(address, into)
        } else {
            fault(into)
        }
    }
}

#[cold]
fn fault(into: &mut [u8]) -> i64 {
    into.fill(0);
    -i64::from(libc::EFAULT)
}

/// 0 if it cannot be read.
#[inline(always)]
pub fn word(memory: &impl Memory, address: u64) -> u64 {
    let mut word = 0_u64;
    memory.read(address, bytemuck::bytes_of_mut(&mut word));
    word
}

/// Copies the C string at `address`, or as much as fits before a final zero. Returns the bytes
/// copied, with that zero.
///
/// # Safety
///
/// `address` is a C string's.
pub unsafe fn copy_text(address: u64, into: &mut [u8]) -> usize {
    // SAFETY: the caller guarantees it.
    let length = unsafe { libc::strnlen(address as *const _, into.len() - 1) };
    Trusted.read(address, &mut into[..length]);
    length + 1
}
