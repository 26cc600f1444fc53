//! Keeps the preallocation of XLA's `cuda_async` allocator out of the job's allocations.
//!
//! `GpuCudaMallocAsyncAllocator::SetStreamAndPreallocateMemory` fills the driver's pool by taking all
//! of it and freeing it at once, and then clears its own statistics
//! (xla/stream_executor/gpu/gpu_cudamallocasync_allocator.cc).

use rustc_hash::FxHashMap;

use crate::model::{DriverChange, EventKind, Fact, MemoryKind};

#[derive(Debug, Default)]
pub(super) struct Preallocations {
    /// The threads that are in that function, each with the address that it has taken.
    threads: FxHashMap<u32, Option<u64>>,
}

impl Preallocations {
    pub fn enter(&mut self, thread: u32) {
        self.threads.insert(thread, None);
    }

    pub fn leave(&mut self, thread: u32) {
        self.threads.remove(&thread);
    }

    /// What stands for `kind`, which a call on `thread` has led to.
    pub fn filter(&mut self, thread: u32, kind: EventKind) -> Option<EventKind> {
        use DriverChange::{Allocated, Freed};
        match (self.threads.get_mut(&thread), &kind) {
            (
                Some(taken @ None),
                &EventKind::Driver(Allocated {
                    kind: MemoryKind::StreamOrdered,
                    address,
                    size,
                    ..
                }),
            ) => {
                *taken = Some(address);
                Some(Fact::Note { text: note(size) }.into())
            }
            (Some(taken), &EventKind::Driver(Freed { address, .. })) if *taken == Some(address) => {
                self.leave(thread);
                None
            }
            _ => Some(kind),
        }
    }
}

fn note(size: u64) -> String {
    format!(
        "XLA preallocated {} MiB in the driver's pool. That counts as used, and its idle part as the rest, \
        but not as allocated. In JAX, XLA_PYTHON_CLIENT_PREALLOCATE=false turns it off.",
        size >> 20
    )
}
