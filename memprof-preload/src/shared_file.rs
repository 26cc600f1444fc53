//! A descriptor that several threads use with no lock. The last of them closes it.

use core::ffi::c_int;
use core::mem::ManuallyDrop;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::sys::Descriptor;

pub struct SharedFile {
    descriptor: c_int,
    users: AtomicU32,
}

impl SharedFile {
    /// The caller is its first user.
    pub fn new(file: Descriptor) -> Self {
        Self { descriptor: ManuallyDrop::new(file).0, users: AtomicU32::new(1) }
    }

    /// Makes the caller a user. False if it has been closed.
    pub fn acquire(&self) -> bool {
        self.users.fetch_update(AcqRel, Acquire, |users| (users > 0).then_some(users + 1)).is_ok()
    }

    /// It is valid until the caller's [`Self::release`].
    pub fn descriptor(&self) -> c_int {
        self.descriptor
    }

    pub fn release(&self) {
        if self.users.fetch_sub(1, AcqRel) == 1 {
            drop(Descriptor(self.descriptor));
        }
    }
}
