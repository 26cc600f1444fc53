//! A pool's segments and blocks, and how fragmented its idle cache is.

use serde::Serialize;

use super::units::seconds;
use crate::ledger::Pool;
use crate::model::{BlockState, BlockTable, Level, Nanos, Segment, total};

/// The pool's cache, from the last block table that was read.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct CacheSummary {
    pub seconds: f64,
    pub segment_count: usize,
    pub block_count: usize,
    pub is_expandable: bool,
    /// Private pools count in no other size here, because no other tensor can use their memory.
    pub private_pool_bytes: u64,
    pub idle_bytes: u64,
    pub largest_free_block_bytes: u64,
    /// The bytes that `empty_cache()` would release.
    pub releasable_bytes: u64,
    /// The fraction of the idle bytes that a single request could not get, even after `empty_cache()`.
    pub fragmentation: f64,
}

#[derive(Debug, Serialize)]
pub struct BlockSummary {
    pub address: u64,
    pub size: u64,
    pub state: BlockState,
    pub requested_size: Option<u64>,
    pub stream: Option<u64>,
}

/// A segment, with the field names of PyTorch's memory snapshot.
#[derive(Debug, Serialize)]
pub struct SegmentSummary {
    pub address: u64,
    pub total_size: u64,
    pub allocated_size: u64,
    pub stream: u64,
    pub segment_type: &'static str,
    pub segment_pool_id: [u64; 2],
    pub is_expandable: bool,
}

pub(super) fn summarize_cache(time: Nanos, table: &BlockTable) -> CacheSummary {
    let shared = || table.segments.iter().filter(|segment| segment.private_pool.is_none());
    let free_blocks = || {
        shared().flat_map(|segment| &segment.blocks).filter(|it| it.state == BlockState::Inactive)
    };
    let idle_bytes = total(free_blocks().map(|block| block.size));
    let largest_free_block_bytes = free_blocks().map(|block| block.size).max().unwrap_or(0);
    let releasable_bytes = total(shared().map(Segment::releasable));
    let unusable = idle_bytes.saturating_sub(largest_free_block_bytes.max(releasable_bytes));
    CacheSummary {
        seconds: seconds(time),
        segment_count: table.segments.len(),
        block_count: table.blocks().count(),
        is_expandable: table.segments.iter().any(|segment| segment.reservation.is_some()),
        private_pool_bytes: table.reserved().saturating_sub(total(shared().map(Segment::size))),
        idle_bytes,
        largest_free_block_bytes,
        releasable_bytes,
        fragmentation: unusable as f64 / idle_bytes.max(1) as f64,
    }
}

/// At level `tensor`, the blocks that are live at the end. Otherwise, all blocks of the last table.
pub(super) fn list(pool: &Pool, level: Level) -> Option<Vec<BlockSummary>> {
    if level == Level::Tensor && pool.is_known() {
        let state = BlockState::ActiveAllocated;
        let block = |(address, size)| BlockSummary {
            address,
            size,
            state,
            requested_size: None,
            stream: None,
        };
        let mut blocks: Vec<_> = pool.tensors.blocks().map(block).collect();
        blocks.sort_by_key(|block| block.address);
        return Some(blocks);
    }
    let blocks = pool.table.as_ref()?.1.blocks().map(|(segment, address, block)| BlockSummary {
        address,
        size: block.size,
        state: block.state,
        requested_size: Some(block.requested),
        stream: Some(segment.stream),
    });
    Some(blocks.collect())
}

pub(super) fn segments(table: &BlockTable) -> Vec<SegmentSummary> {
    let summarize = |segment: &Segment| SegmentSummary {
        address: segment.address,
        total_size: segment.size(),
        allocated_size: segment.bytes_in(BlockState::ActiveAllocated),
        stream: segment.stream,
        segment_type: if segment.is_small { "small" } else { "large" },
        segment_pool_id: segment.private_pool.unwrap_or_default(),
        is_expandable: segment.reservation.is_some(),
    };
    table.segments.iter().map(summarize).collect()
}
