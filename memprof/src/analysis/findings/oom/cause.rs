//! Picks the one cause of an OOM.

use crate::analysis::device_name::DeviceName;
use crate::analysis::device_view::DeviceView;
use crate::analysis::findings::gpu_api::MAX_CONTEXT_BYTES;
use crate::analysis::findings::post_mortem::{Cause, PostMortem};
use crate::ledger::{OomEvent, OomKind};
use crate::model::{Library, total};

/// A BFC pool that has this share of the device is at its limit by design.
const MIN_FULL_POOL_SHARE: f64 = 0.7;
/// The shares of the device from which a cache that starves a library, or anything else, is blamed.
const MIN_BLAMED_CACHE_SHARE: f64 = 0.05;
const MIN_BLAMED_SHARE: f64 = 0.1;
/// A segment's rounding and the driver's own needs are less than this.
const MAX_DRIVER_MARGIN_BYTES: u64 = 64 << 20;

/// What was outside the pool and the listed processes, beyond a context.
pub(super) fn unlisted_bytes(oom: &OomEvent, state: &PostMortem) -> u64 {
    state.unattributed_bytes.saturating_sub(oom.unattributed.max(MAX_CONTEXT_BYTES))
}

/// Returns the cause, and the bytes that it holds.
pub(super) fn cause(view: &DeviceView, oom: &OomEvent, state: &PostMortem) -> (Cause, u64) {
    let requested = state.requested_bytes.unwrap_or(0);
    let idle = state.idle_cache_bytes.unwrap_or(0);
    let live = oom.allocated.unwrap_or(oom.library_bytes);
    if state.total_bytes.or(oom.stated_room()).is_some_and(|capacity| requested > capacity) {
        return (Cause::OversizedRequest, 0);
    }
    if oom.stated_free >= Some(total([requested, MAX_DRIVER_MARGIN_BYTES])) {
        return (Cause::MemoryLimit, 0);
    }
    // Without eBPF, the library reports PyTorch's own calls, unless they are linked into it.
    let are_pool_calls_hooked = view.ledger.lacks_ebpf()
        && !(view.process.calls.is_empty() && view.process.allocator_config.limits.is_empty());
    let skipped_driver = oom.request.failure == OomKind::Framework { asked_driver: false }
        && (view.has(Library::is_gpu_api) || are_pool_calls_hooked);
    if view.name == DeviceName::Cpu || skipped_driver {
        let is_bfc = !view.account.pool.totals_source().is_reported();
        return if is_bfc && idle >= requested.max(live / 8) {
            (Cause::Fragmentation, idle)
        } else if is_bfc && view.share(total([live, idle])) >= MIN_FULL_POOL_SHARE {
            (Cause::LiveTensors, live)
        } else {
            (Cause::MemoryLimit, 0)
        };
    }

    let is_library_call = matches!(oom.request.failure, OomKind::Call(_));
    let shortfall = requested.saturating_sub(state.free_bytes.unwrap_or(0)).max(1);
    if is_library_call && idle >= shortfall && view.share(idle) >= MIN_BLAMED_CACHE_SHARE {
        return (Cause::CachedByFramework, idle);
    }
    let outside = total([oom.library_bytes, oom.unattributed.saturating_sub(MAX_CONTEXT_BYTES)]);
    let others = total(state.other_processes.iter().filter_map(|other| other.used_bytes));
    let candidates = [
        (if is_library_call { Cause::CachedByFramework } else { Cause::Fragmentation }, idle),
        (Cause::OutsideFramework, if oom.allocated.is_some() { outside } else { 0 }),
        (Cause::OtherProcess, total([others, unlisted_bytes(oom, state)])),
    ];
    // A cause must be large, and either cover the shortfall or exceed the job's own needs.
    let explains_oom = |&(_, bytes): &(Cause, u64)| {
        view.share(bytes) >= MIN_BLAMED_SHARE
            && bytes >= live / 3
            && (bytes >= shortfall || bytes > live.max(requested))
    };
    let largest = candidates.into_iter().filter(explains_oom).max_by_key(|&(_, bytes)| bytes);
    largest.unwrap_or((Cause::LiveTensors, live))
}
