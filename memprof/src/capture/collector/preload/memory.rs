//! The memory that a process shares with the collector.

use std::fs::File;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context as _, Result, ensure};
use memmap2::MmapRaw;
use memprof_common::preload::{Control, Ring};
use rustix::fs::{SealFlags, fcntl_get_seals};
use rustix::thread::futex;

/// Dropping it tells the process that no one reads any more, and ends its holds.
pub struct SharedMemory {
    pub ring: Ring,
    _mapping: MmapRaw,
}

impl SharedMemory {
    pub fn map(file: &File) -> Result<Self> {
        // Otherwise the job could truncate it, and a read would kill the collector.
        ensure!(fcntl_get_seals(file)?.contains(SealFlags::SHRINK), "it is not sealed");
        let mapping = MmapRaw::map_raw(file)?;
        let start = NonNull::new(mapping.as_mut_ptr()).context("it is empty")?;
        // SAFETY: the mapping is kept beside the ring, whose reader checks all that it finds there.
        let ring = unsafe { Ring::new(start, mapping.len()) }.context("its size is wrong")?;
        ensure!(ring.control().is_received.swap(1, Ordering::Relaxed) == 0, "it is mapped already");
        Ok(Self { ring, _mapping: mapping })
    }

    pub fn release(&self, hold: u32) {
        let released = &self.ring.control().holds_released;
        released.store(hold, Ordering::Release);
        let _ = futex::wake(released, futex::Flags::empty(), i32::MAX as u32);
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        let control = self.ring.control();
        control.is_closed.store(1, Ordering::Release);
        self.release(control.holds_requested.load(Ordering::Acquire));
    }
}

/// Reaches every process's control words. Clones share their list.
#[derive(Clone, Default)]
pub struct Controls(Arc<Mutex<Vec<Weak<SharedMemory>>>>);

impl Controls {
    pub(super) fn add(&self, memory: &Arc<SharedMemory>) {
        if let Ok(mut all) = self.0.lock() {
            all.retain(|it| it.strong_count() > 0);
            all.push(Arc::downgrade(memory));
        }
    }

    /// Tells a process whose ring is full that the collector is still at work.
    pub fn beat(&self) {
        self.increment(|control| &control.heartbeat);
    }

    pub fn extend_holds(&self) {
        self.increment(|control| &control.hold_extensions);
    }

    fn increment(&self, word: fn(&Control) -> &AtomicU32) {
        for memory in self.0.lock().iter().flat_map(|all| all.iter()).filter_map(Weak::upgrade) {
            word(memory.ring.control()).fetch_add(1, Ordering::Relaxed);
        }
    }
}
