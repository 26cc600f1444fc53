//! A pool that holds memory which its job cannot use, or does not.

use std::collections::BTreeMap;

use super::{Cause, Finding, Kind, Severity};
use crate::analysis::DeviceName;
use crate::analysis::blocks::summarize_cache;
use crate::analysis::device_view::DeviceView;
use crate::ledger::{SegmentBlocker, SegmentUse};
use crate::model::words::{counted, percent, size};
use crate::model::{BlockState, BlockTable, Library, Segment, total};

/// Idle bytes that cannot be released, as a share of the device.
const NOTABLE_PINNED: f64 = 0.2;
const SERIOUS_PINNED: f64 = 0.45;
const STRANDED_SHARE: f64 = 0.1;
const STRANDED_BYTES: u64 = 2 << 30;
const GREEDY_SHARE: f64 = 0.5;

pub fn find(row: &DeviceView, failures: &[Finding]) -> Vec<Finding> {
    if row.name == DeviceName::Cpu {
        return Vec::new();
    }
    let table = row.account.pool.table.as_ref().map(|(_, table)| table);
    let stranded = table.and_then(|table| stranded(row, table));
    let fragmented =
        match failures.iter().find(|failure| failure.cause == Some(Cause::Fragmentation)) {
            Some(failure) => failure.post_mortem.as_ref().map(|facts| Finding {
                kind: Kind::FragmentationDetected,
                severity: Severity::Warning,
                cause: None,
                post_mortem: None,
                summary: format!(
                    "{} of the pool was idle, in holes that a request did not fit.",
                    size(facts.idle_cache_bytes.unwrap_or(0))
                ),
                ..failure.clone()
            }),
            None => table.filter(|_| stranded.is_none()).and_then(|table| fragmented(row, table)),
        };
    [stranded, fragmented, unused(row)].into_iter().flatten().collect()
}

pub fn fragmentation_advice(row: &DeviceView, is_expandable: bool) -> &'static str {
    if row.process.framework == Some(Library::Xla) {
        "Allocate long-lived arrays first, or use the driver's pool: TF_GPU_ALLOCATOR=cuda_malloc_async, or \
         XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async."
    } else if is_expandable {
        "Allocate long-lived tensors before the large temporary ones, and pad inputs to a few sizes."
    } else {
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or allocate long-lived tensors before the large temporary ones."
    }
}

pub fn describe_pin(pin: &SegmentBlocker) -> String {
    let blocks = counted(pin.blocks as u64, "block", "blocks");
    let verb = if pin.blocks == 1 { "pins" } else { "pin" };
    format!("{} in {blocks} {verb} a segment of {}", size(pin.live_bytes), size(pin.segment_bytes))
}

fn fragmented(row: &DeviceView, table: &BlockTable) -> Option<Finding> {
    let (pool, cache) = (&row.account.pool, summarize_cache(0, table));
    let pinned = cache.idle_bytes.saturating_sub(cache.releasable_bytes);
    // Between two steps a pool is mostly idle, and needs all of it again.
    let is_needed =
        pool.trend.points().iter().filter(|it| it.high >= table.reserved() / 10 * 7).count() >= 3
            && pool
                .trend
                .points()
                .iter()
                .rev()
                .take(pool.trend.points().len().div_ceil(3))
                .any(|it| it.high >= table.reserved() / 10 * 7);
    let pin =
        pool.worst_pin(table).filter(|_| row.share(pinned) >= NOTABLE_PINNED && !is_needed)?;
    // Without its history, it may only be between two steps.
    let is_serious = row.share(pinned) >= SERIOUS_PINNED
        && (pool.allocated.is_used() || pin.live_bytes <= pin.segment_bytes / 20);
    let summary = format!(
        "{} of the pool is idle but cannot be released, and the largest hole is {}: {}.",
        size(pinned),
        size(cache.largest_free_block_bytes),
        describe_pin(&pin)
    );
    let finding =
        Finding::new(Kind::FragmentationDetected, Severity::warning_if(is_serious), row, pinned);
    Some(
        (finding
            .at(row.ledger, pin.site.as_ref())
            .saying(summary, fragmentation_advice(row, cache.is_expandable)))
        .with("largest_free_block_bytes", cache.largest_free_block_bytes)
        .with("idle_bytes", cache.idle_bytes)
        .with("pinning_bytes", pin.live_bytes),
    )
}

/// A block can only be used again on the stream that it was made for.
fn stranded(row: &DeviceView, table: &BlockTable) -> Option<Finding> {
    let mut streams: BTreeMap<u64, Vec<&Segment>> = BTreeMap::new();
    for segment in table.segments.iter().filter(|segment| segment.private_pool.is_none()) {
        streams.entry(segment.stream).or_default().push(segment);
    }
    let bytes_in =
        |stream: u64, state| total(streams[&stream].iter().map(|segment| segment.bytes_in(state)));
    let uses = |stream: u64| {
        streams[&stream].iter().filter_map(|segment| row.process.segment_use(segment))
    };
    let now = row.account.pool.allocated.allocations;
    let is_idle = |stream: u64| {
        let mut others = streams.keys().copied().filter(|&other| other != stream);
        let Some(last) = uses(stream).map(|it| it.last).max() else {
            let is_busier = |other| {
                uses(other).next().is_some() || bytes_in(other, BlockState::ActiveAllocated) > 0
            };
            return stream != 0
                && bytes_in(stream, BlockState::ActiveAllocated) == 0
                && others.any(is_busier);
        };
        let has_grown_since = others.flat_map(uses).any(|other| other.first > last);
        has_grown_since || now.saturating_sub(last) >= (now / 3).max(100)
    };
    let idle_streams = streams.keys().copied().filter(|&stream| is_idle(stream));
    let stream = idle_streams.max_by_key(|&stream| bytes_in(stream, BlockState::Inactive))?;
    let idle = Some(bytes_in(stream, BlockState::Inactive))
        .filter(|&idle| idle >= STRANDED_BYTES || row.share(idle) >= STRANDED_SHARE)?;
    let largest = streams[&stream].iter().max_by_key(|segment| segment.size())?;
    let site = row
        .process
        .segment_use(largest)
        .map(|SegmentUse { stack, .. }| &row.ledger.stacks.stack(stack).site);
    let summary = format!(
        "{} is cached for stream {stream:#x}, which is idle. Work on other streams cannot use it.",
        size(idle)
    );
    let advice = "Call torch.cuda.empty_cache() once that stream's work is done, or allocate on one stream and use record_stream().";
    Some(
        Finding::new(Kind::StrandedCache, Severity::Warning, row, idle)
            .at(row.ledger, site)
            .saying(summary, advice)
            .with("stream", stream),
    )
}

fn unused(row: &DeviceView) -> Option<Finding> {
    let pool = &row.account.pool;
    let (reserved, needed) = (pool.reserved.current()?, pool.allocated.bytes.peak()?);
    // PyTorch's pool grows only for tensors, whose peak the job may since have reset.
    let is_greedy = !pool.states_totals
        && pool.table.is_none()
        && (pool.is_polled || row.process.libraries.iter().all(|it| !it.late));
    (is_greedy
        && row.capacity().is_some()
        && row.share(reserved) >= GREEDY_SHARE
        && needed <= reserved / 4)
        .then_some(())?;
    let has = |name: &str| row.process.libraries.iter().any(|probed| probed.path.contains(name));
    let advice = match (has("xla_"), has("tensorflow")) {
        (true, false) => {
            "Set XLA_PYTHON_CLIENT_PREALLOCATE=false, or a smaller XLA_PYTHON_CLIENT_MEM_FRACTION."
        }
        (false, true) => "Set TF_FORCE_GPU_ALLOW_GROWTH=true.",
        _ => {
            "Set TF_FORCE_GPU_ALLOW_GROWTH=true for TensorFlow, or XLA_PYTHON_CLIENT_PREALLOCATE=false for JAX."
        }
    };
    let summary = format!(
        "The pool has reserved {} of {} ({}), and uses at most {} ({}).",
        percent(row.share(reserved)),
        row.name,
        size(reserved),
        percent(row.share(needed)),
        size(needed)
    );
    let finding =
        Finding::new(Kind::UnusedPreallocation, Severity::Warning, row, reserved - needed);
    Some(
        finding
            .saying(summary, advice)
            .with("reserved_bytes", reserved)
            .with("peak_allocated_bytes", needed),
    )
}
