//! memprof's hooks inside a job. The library redirects PyTorch's pointers to its own reporting
//! functions, and writes the same records as the kernel programs to a ring that the collector reads.
//!
//! It never allocates, starts a thread, keeps a file descriptor, or takes a lock or the GIL in a hook.
//! It changes no code, only pointers. It uses nothing of the C library that is newer than glibc
//! 2.17, since a program that cannot resolve a preloaded library's symbols does not start.

#![no_std]

mod arch;
mod block;
mod elf;
mod endings;
mod exec;
mod hooks;
mod install;
mod lookups;
mod memory;
mod native;
mod once;
mod python;
mod ranges;
mod session;
mod shared_file;
mod slots;
mod symtab;
mod sys;
mod wait;

use core::ffi::{CStr, c_char};

/// The C runtime's start file calls this, if it exists, as each library begins to initialize. By
/// then all that a `dlopen` loads is relocated, and none of this library's constructors has run.
/// A wrapper around `dlopen` would come too late for those, and change whose `RUNPATH` applies.
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    memprof_on_load();
}

/// Another copy of this library, earlier in the search order, calls this.
#[unsafe(no_mangle)]
extern "C" fn memprof_on_load() {
    sys::keeping_errno(install::on_load);
}

/// Starts to trace a process that has loaded this library itself. False if that is impossible.
///
/// # Safety
///
/// `config` is a C string, and no other thread is loading a library.
#[unsafe(no_mangle)]
unsafe extern "C" fn memprof_attach(config: *const c_char) -> bool {
    // SAFETY: the caller guarantees it.
    let config = unsafe { CStr::from_ptr(config) }.to_str().ok().and_then(|it| it.parse().ok());
    config.is_some_and(install::attach)
}

/// Says that a training step has ended, for a process that loaded this library after PyTorch.
#[unsafe(no_mangle)]
extern "C" fn memprof_end_step() {
    sys::keeping_errno(hooks::end_step);
}

/// AddressSanitizer would refuse to start behind a preloaded library.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        sys::keeping_errno(exec::find_originals);
        memprof_on_load();
    }
    construct
};

#[link(name = "c")]
unsafe extern "C" {}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: the call has no preconditions.
    unsafe { libc::abort() }
}
