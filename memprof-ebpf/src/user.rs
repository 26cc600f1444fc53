//! Reads the traced process's memory. A page that is not resident is a fault, never a wait.

use aya_ebpf::helpers::{bpf_probe_read_user, generated};
use memprof_common::python::Memory;

pub struct UserMemory;

impl Memory for UserMemory {
    #[inline(always)]
    fn read(&self, address: u64, into: &mut [u8]) -> i64 {
        // SAFETY: `into` has the size given, and the helper checks the address.
        unsafe {
            generated::bpf_probe_read_user(
                into.as_mut_ptr().cast(),
                into.len() as u32,
                address as *const _,
            )
        }
    }
}

/// `T` must be an integer or an array of integers.
#[inline(always)]
pub fn read<T>(address: u64) -> Option<T> {
    // SAFETY: the helper checks the address, and any bytes make an integer.
    unsafe { bpf_probe_read_user(address as *const T) }.ok()
}
