//! What is read of a framework's allocator from outside its process.

use serde::{Deserialize, Serialize};

use super::{Device, total};

// An expandable segment's page sizes (PyTorch's `c10/core/AllocatorConfig.h`).
/// `kSmallBuffer`.
const SMALL_PAGE_BYTES: u64 = 2 << 20;
/// The default of `large_segment_size_`.
const LARGE_PAGE_BYTES: u64 = 20 << 20;

/// The allocator's own counters for one device. Each reading holds until the next. Peaks are since
/// the previous reading, and counts since the trace began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Polled {
    Bytes { device: Device, allocated: PeakStat, reserved: Option<PeakStat> },
    Counts { device: Device, counts: Counts },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeakStat {
    pub current: u64,
    pub peak: u64,
}

/// An allocator's event counts. `None` is a count that the allocator does not keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub allocations: u64,
    pub frees: Option<u64>,
    pub out_of_memory: Option<u64>,
    /// How often the allocator emptied its cache to get memory.
    pub retries: Option<u64>,
}

/// Why an allocator could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolReadError {
    NoPermission,
    AsyncBackend,
    OtherBackend,
    NotFound,
    Inconsistent,
}

/// Why a process's allocator could not be read, where [`PoolReadError`] has no variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReadFailure {
    Exited,
    MemoryUnreadable,
    LibraryUnreadable,
    SymbolsMissing,
    Searching,
    TimedOut,
    LibraryRefused,
    LibraryReplaced,
    Sandboxed,
}

impl ReadFailure {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Exited => "the process ended before its allocator was read",
            Self::MemoryUnreadable => {
                "the process's memory could not be opened; --verbose says why"
            }
            Self::LibraryUnreadable => {
                "a library of the job could not be opened or parsed; --verbose says why"
            }
            Self::LibraryRefused => {
                "the job's libraries are on a file system that admits only the job, such as a FUSE image; \
                 run memprof as the job's user, or as root with CAP_SETUID and CAP_SETGID"
            }
            Self::LibraryReplaced => {
                "a library was deleted or replaced after the job loaded it; run memprof as root, \
                 which can still open it"
            }
            Self::Sandboxed => {
                "the process is a gVisor sandbox, which hides its jobs; run memprof inside it"
            }
            Self::SymbolsMissing => {
                "the framework's library lacks the allocator's symbols; it may be stripped"
            }
            Self::Searching => "the search for the allocator in the process's heap did not finish",
            Self::TimedOut => {
                "reading the process timed out; check for a file system that hangs, such as NFS"
            }
        }
    }
}

/// Why a block table was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TableReason {
    /// To find the blocks that are older than the trace.
    Attach,
    /// To find the blocks whose events were lost.
    Loss,
    /// Only to measure fragmentation.
    Look,
}

/// One device's pool, in order of address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockTable {
    pub segments: Vec<Segment>,
}

/// One driver allocation, or one contiguous mapped part of an expandable segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub address: u64,
    pub stream: u64,
    /// The segment serves only requests of up to 1 MiB.
    pub is_small: bool,
    /// The id of a CUDA graph's or a `MemPool`'s own pool.
    pub private_pool: Option<[u64; 2]>,
    /// For an expandable segment, the start and size of the address space that it grows in.
    pub reservation: Option<[u64; 2]>,
    /// The blocks in order of address. They cover the segment with no gaps.
    pub blocks: Vec<Block>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub size: u64,
    pub requested: u64,
    pub state: BlockState,
}

/// The state of a block, by PyTorch's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum BlockState {
    ActiveAllocated,
    /// Freed, but another stream may still be using it.
    ActivePendingFree,
    Inactive,
}

impl Polled {
    pub fn device(self) -> Device {
        let (Self::Bytes { device, .. } | Self::Counts { device, .. }) = self;
        device
    }
}

impl PoolReadError {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoPermission => {
                "memprof may not read the process's memory; run it with sudo, or set kernel.yama.ptrace_scope to 0"
            }
            Self::AsyncBackend => "the cudaMallocAsync backend keeps its totals in the driver",
            Self::OtherBackend => "the job has plugged in an allocator of its own",
            Self::NotFound => {
                "the framework has not started its allocator, or lays it out in a new way"
            }
            Self::Inconsistent => "no reading of the allocator added up",
        }
    }
}

impl BlockTable {
    /// Every block, with its segment and its address.
    pub fn blocks(&self) -> impl Iterator<Item = (&Segment, u64, Block)> {
        self.segments.iter().flat_map(|segment| {
            segment.placed_blocks().map(move |(address, block)| (segment, address, block))
        })
    }

    pub fn reserved(&self) -> u64 {
        total(self.segments.iter().map(Segment::size))
    }

    pub fn bytes_in(&self, state: BlockState) -> u64 {
        total(self.segments.iter().map(|segment| segment.bytes_in(state)))
    }
}

impl Segment {
    /// A plain segment goes back whole or not at all, and an expandable one page by page.
    pub fn releasable(&self) -> u64 {
        let idle = self.bytes_in(BlockState::Inactive);
        let Some([start, _]) = self.reservation else {
            return if idle == self.size() { idle } else { 0 };
        };
        let page = if self.is_small { SMALL_PAGE_BYTES } else { LARGE_PAGE_BYTES };
        let holes = self.placed_blocks().filter(|(_, block)| block.state == BlockState::Inactive);
        total(holes.map(|(address, hole)| {
            let offset = address.wrapping_sub(start);
            (offset.saturating_add(hole.size) / page).saturating_sub(offset.div_ceil(page)) * page
        }))
    }

    pub fn size(&self) -> u64 {
        total(self.blocks.iter().map(|block| block.size))
    }

    pub fn bytes_in(&self, state: BlockState) -> u64 {
        total(self.blocks.iter().filter(|b| b.state == state).map(|block| block.size))
    }

    pub fn placed_blocks(&self) -> impl Iterator<Item = (u64, Block)> {
        self.blocks.iter().scan(self.address, |next, &block| {
            Some((std::mem::replace(next, next.wrapping_add(block.size)), block))
        })
    }
}
