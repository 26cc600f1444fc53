//! What `capture` needs from an allocator: hooks that report each block, and a reader that polls
//! its pools from outside the process.

use std::fmt::Debug;
use std::time::Instant;

use memprof_common::{Flags, Hit, Name};

use crate::host::ProcessMemory;
use crate::model::{
    BlockTable, Counts, Device, EventKind, Level, Library, PeakStat, PoolReadError, Vendor,
};

/// One kind of framework allocator. State for a process lives in the decoder and the reader.
pub trait Allocator: Sync {
    /// Names this allocator, and the files that hold its hooks, in events.
    fn library(&self) -> Library;

    /// The shared libraries that hold its hooks, as [`shared_library_stem`] names them.
    fn hooked_libraries(&self) -> &'static [&'static str];

    fn hooks(&self) -> Vec<&'static AllocatorHook>;

    /// The symbol of a method that returns the allocator's `std::string` name. The method's code
    /// shows the field's offset, and each object's name then reaches [`HookDecoder::on_name`].
    fn name_getter(&self) -> Option<&'static str> {
        None
    }

    fn new_decoder(&self) -> Box<dyn HookDecoder>;

    /// If the reader needs symbols from the file at `path`, the vendor that the file is built for.
    fn pool_library_vendor(&self, path: &str) -> Option<Vendor>;

    fn new_reader(&self, pid: u32) -> Box<dyn PoolReader>;
}

/// A function of an allocator that is probed at its entry. It never gets a return probe, which
/// would abort the process when a C++ exception crossed it.
#[derive(Debug, PartialEq, Eq)]
pub struct AllocatorHook {
    /// A symbol's name, in which one `*` stands for any text.
    pub symbol: &'static str,
    /// The lowest level that has this hook.
    pub level: Level,
    pub flags: Flags,
    /// Another hook's symbol. A file that defines it does not get this hook.
    pub fallback_for: Option<&'static str>,
}

impl AllocatorHook {
    /// A hook that fires for each block.
    pub const fn per_block(symbol: &'static str, flags: Flags) -> Self {
        Self { symbol, level: Level::Tensor, flags, fallback_for: None }
    }

    /// A hook that fires when a request fails. That is rare, so it takes both stacks.
    pub const fn oom(symbol: &'static str) -> Self {
        let flags = Flags::PYTHON_STACK.with(Flags::NATIVE_STACK);
        Self { symbol, level: Level::Driver, flags, fallback_for: None }
    }
}

/// Turns one process's hits on an allocator's hooks into events. The registers are untrusted.
pub trait HookDecoder: Debug {
    /// `hook` is an index into [`Allocator::hooks`].
    fn decode(&mut self, hook: usize, hit: &Hit) -> Option<EventKind>;

    /// The event that must directly precede `decoded`, which is what `hit` was decoded to.
    fn request(&mut self, _hit: &Hit, _decoded: &EventKind) -> Option<EventKind> {
        None
    }

    fn on_thread_exit(&mut self, thread: u32);

    /// An object's name arrives once, before its first hit.
    fn on_name(&mut self, _name: &Name) {}

    /// The process has loaded CUDA or HIP.
    fn on_gpu_api_loaded(&mut self) {}
}

/// The statistics that an allocator keeps for one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Totals {
    pub device: Device,
    pub allocated: PeakStat,
    pub reserved: Option<PeakStat>,
    pub counts: Counts,
}

/// Finds an allocator's pools in one process and reads them, with no probe and no pause.
pub trait PoolReader: Send {
    /// Takes a newly mapped file for which [`Allocator::pool_library_vendor`] is `Some`.
    /// `resolve` gives the addresses of the symbols that the file defines, of those named.
    fn add_library(&mut self, resolve: &mut dyn FnMut(&[&str]) -> Vec<u64>);

    /// Whether a library has had the symbols that lead to the pools.
    fn has_symbols(&self) -> bool;

    /// Looks for new pools. A long search stops at `deadline`, and resumes at the next call.
    fn find_pools(&mut self, memory: &ProcessMemory, deadline: Instant);

    /// Whether a search has stopped at its deadline, unfinished.
    fn is_searching(&self) -> bool {
        false
    }

    /// Whether a library that is loaded later could lead to more pools.
    fn needs_libraries(&self) -> bool;

    /// Why no pool has been found. `None` once one has.
    fn error(&self) -> Option<PoolReadError>;

    /// The totals of each pool found so far. `None` if they kept changing as they were read.
    fn totals(&self, memory: &ProcessMemory) -> Option<Vec<Totals>>;

    /// The most that each pool may reserve, for those on which the job has set a limit.
    fn limits(&self, _memory: &ProcessMemory) -> Vec<(Device, u64)> {
        Vec::new()
    }

    /// Whether the job has used this pool. Some allocators make one for every device up front.
    fn is_used(&self, _totals: &Totals) -> bool {
        true
    }

    /// Whether [`Self::block_table`] can succeed. Without a table, blocks that the hooks missed
    /// cannot be recovered, so the totals are polled from then on.
    fn has_block_tables(&self) -> bool {
        false
    }

    /// A device's blocks and the totals that they add up to. It retries until `deadline`.
    fn block_table(
        &self,
        _memory: &ProcessMemory,
        _device: Device,
        _deadline: Instant,
    ) -> Option<(Totals, BlockTable)> {
        None
    }
}

/// A shared library's name without its version, or the hash that a wheel's private copy has:
/// `libcudart` for `/lib/libcudart-9335f6a2.so.12`. `None` for any other kind of file.
pub fn shared_library_stem(path: &str) -> Option<&str> {
    let name = path.rsplit('/').next().filter(|name| name.contains(".so"))?;
    name.split(['.', '-']).next()
}
