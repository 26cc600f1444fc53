//! Hooks the driver's functions that PyTorch's allocator looks up by name, for expandable segments.

use core::ffi::CStr;

use memprof_common::preload::{HOOKS, Place};

use crate::slots;

/// The hook for the function that `name` points to the name of.
pub fn hook_for(name: u64) -> Option<usize> {
    // SAFETY: the function that was called takes a C string here.
    let name = (name != 0).then(|| unsafe { CStr::from_ptr(name as *const _) })?.to_bytes();
    HOOKS
        .iter()
        .position(|hook| hook.place == Place::DriverLookup && hook.symbol.as_bytes() == name)
}

/// What `RTLD_DEFAULT` and `RTLD_NEXT` find depends on the caller, which must stay the same.
pub fn is_real_handle(handle: u64) -> bool {
    ![libc::RTLD_DEFAULT, libc::RTLD_NEXT].contains(&(handle as *mut _))
}

pub fn redirect(name: u64, function: &mut u64) {
    if let Some(hook) = hook_for(name) {
        slots::install(hook, *function as usize, |stub| {
            *function = stub as u64;
            true
        });
    }
}
