//! System calls. They go past libc's wrappers, which are cancellation points and may be interposed.

use core::ffi::{CStr, c_int, c_long};
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicU32;

/// Every page size is a multiple of this.
pub const MIN_PAGE_BYTES: usize = 4096;
pub const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// Closes when dropped.
pub struct Descriptor(pub c_int);

impl Descriptor {
    pub fn from_result(result: c_long) -> Option<Self> {
        (result >= 0).then(|| Self(result as c_int))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}

pub fn errno() -> c_int {
    // SAFETY: each thread has one.
    unsafe { *libc::__errno_location() }
}

/// The job must find `errno` as it left it.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let (before, result) = (errno(), work());
    // SAFETY: each thread has one.
    unsafe { *libc::__errno_location() = before };
    result
}

/// `CLOCK_MONOTONIC`, in nanoseconds.
#[inline(always)]
pub fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    time.tv_sec as u64 * NANOS_PER_SECOND + time.tv_nsec as u64
}

pub fn page_bytes() -> usize {
    // SAFETY: the call takes a number.
    (unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize).max(MIN_PAGE_BYTES)
}

pub fn pid() -> u32 {
    // SAFETY: the call takes no arguments.
    unsafe { libc::syscall(libc::SYS_getpid) as u32 }
}

pub fn thread_id() -> u32 {
    // SAFETY: the call takes no arguments.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

pub fn variable(name: &str) -> Option<&'static CStr> {
    let mut key = [0; 32];
    key.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
    // SAFETY: the key ends with a zero, and the result is null or a C string.
    unsafe { NonNull::new(libc::getenv(key.as_ptr().cast())).map(|it| CStr::from_ptr(it.as_ptr())) }
}

/// Maps a file, or else zeros. With `at`, it replaces what is there.
///
/// # Safety
///
/// Nothing at `at` is in use, unless zeros will do for its users.
pub unsafe fn map(
    at: Option<NonNull<u8>>,
    length: usize,
    protection: c_int,
    file: Option<&Descriptor>,
) -> Option<NonNull<u8>> {
    let sharing = match file {
        Some(_) => libc::MAP_SHARED,
        None => libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
    };
    let flags = sharing | at.map_or(0, |_| libc::MAP_FIXED);
    let (at, file) = (at.map_or(ptr::null_mut(), NonNull::as_ptr), file.map_or(-1, |it| it.0));
    // SAFETY: the caller guarantees it.
    let start =
        unsafe { libc::syscall(libc::SYS_mmap, at, length, protection, flags, file, 0_usize) };
    NonNull::new(start as *mut u8).filter(|_| start != -1)
}

/// # Safety
///
/// The memory is no longer in use.
pub unsafe fn unmap(start: NonNull<u8>, length: usize) {
    // SAFETY: the caller guarantees it.
    unsafe { libc::syscall(libc::SYS_munmap, start.as_ptr(), length) };
}

/// Returns when `word` is no longer `seen`, after `nanos`, or for no reason.
pub fn futex_wait(word: &AtomicU32, seen: u32, nanos: u64) {
    let timeout = libc::timespec { tv_sec: 0, tv_nsec: nanos as _ };
    // SAFETY: both pointers outlive the call.
    unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, seen, &raw const timeout)
    };
}

/// Whether the word at `address` can be read. The kernel copies a signal mask before it checks
/// what to do with it, so an invalid request is a read that cannot fault, and that no sandbox forbids.
pub fn is_readable(address: u64) -> bool {
    const INVALID_REQUEST: c_long = -1;
    const MASK_BYTES: usize = 8;
    address != 0
        && keeping_errno(|| {
            // SAFETY: the call changes nothing.
            unsafe {
                libc::syscall(
                    libc::SYS_rt_sigprocmask,
                    INVALID_REQUEST,
                    address,
                    0_usize,
                    MASK_BYTES,
                )
            };
            errno() == libc::EINVAL
        })
}

/// A bound on the stack that `stack_pointer` is in. A thread's descriptor lies just above its stack,
/// and nothing lies above the main thread's.
pub fn stack_end(stack_pointer: u64) -> u64 {
    // SAFETY: the call takes no arguments.
    let descriptor = unsafe { libc::pthread_self() };
    if descriptor > stack_pointer { descriptor } else { u64::MAX }
}
