//! What the findings need to know of CUDA and HIP that a recording does not say.

use crate::ledger::Ledger;
use crate::model::{FunctionId, MemoryKind};

/// No context takes more than this.
pub(super) const MAX_CONTEXT_BYTES: u64 = 768 << 20;

/// The kind of memory that a function allocates, which a failed call leaves no other sign of.
pub(super) fn memory_kind(ledger: &Ledger, function: FunctionId) -> MemoryKind {
    ledger.functions.get(&function).map_or(MemoryKind::Plain, |name| memory_kind_by_name(name))
}

/// Has each allocating function of the collector's probe table whose memory is not plain. A test
/// beside that table checks it.
pub(crate) fn memory_kind_by_name(name: &str) -> MemoryKind {
    match name {
        "cuMemAllocHost_v2"
        | "cuMemHostAlloc"
        | "cuMemHostRegister_v2"
        | "cudaMallocHost"
        | "cudaHostAlloc"
        | "cudaHostRegister"
        | "hipHostMalloc"
        | "hipHostAlloc"
        | "hipMallocHost"
        | "hipMemAllocHost"
        | "hipHostRegister" => MemoryKind::Pinned,
        "cuMemAllocAsync"
        | "cuMemAllocAsync_ptsz"
        | "cuMemAllocFromPoolAsync"
        | "cuMemAllocFromPoolAsync_ptsz"
        | "cudaMallocAsync"
        | "cudaMallocAsync_ptsz"
        | "cudaMallocFromPoolAsync"
        | "cudaMallocFromPoolAsync_ptsz"
        | "hipMallocAsync"
        | "hipMallocFromPoolAsync" => MemoryKind::StreamOrdered,
        "cuMemAllocManaged" | "cudaMallocManaged" | "hipMallocManaged" => MemoryKind::Managed,
        _ => MemoryKind::Plain,
    }
}
