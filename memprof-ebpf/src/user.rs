//! Reads the traced process's memory. A page that is not resident is a fault, never a wait.

use core::mem::MaybeUninit;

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

/// A fault leaves zeros. Clearing `into` first would be a loop for the verifier to follow.
#[inline(always)]
pub fn read_words<const N: usize>(address: u64, into: &mut MaybeUninit<[u64; N]>) -> &[u64; N] {
    let size = size_of_val(into) as u32;
    // SAFETY: the helper checks the address, and writes all of `into` even if that fails.
    unsafe {
        generated::bpf_probe_read_user(into.as_mut_ptr().cast(), size, address as *const _);
        into.assume_init_ref()
    }
}
