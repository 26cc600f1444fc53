//! A value that is set once, and that hooks read with no lock.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const EMPTY: u8 = 0;
const BUSY: u8 = 1;
const SET: u8 = 2;

/// Like `OnceLock`, but no thread ever waits for another.
pub struct Once<T> {
    state: AtomicU8,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: the value is written by one thread, before any can read it.
unsafe impl<T: Sync> Sync for Once<T> {}

impl<T> Once<T> {
    pub const fn new() -> Self {
        Self { state: AtomicU8::new(EMPTY), value: UnsafeCell::new(MaybeUninit::uninit()) }
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: it has been written, and never changes again.
        (self.state.load(Acquire) == SET).then(|| unsafe { (*self.value.get()).assume_init_ref() })
    }

    pub fn set(&self, value: T) {
        if self.state.compare_exchange(EMPTY, BUSY, Acquire, Relaxed).is_ok() {
            // SAFETY: only this thread has got here, and none reads it yet.
            unsafe { (*self.value.get()).write(value) };
            self.state.store(SET, Release);
        }
    }
}
