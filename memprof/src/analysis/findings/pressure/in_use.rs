//! How much of a GPU one process has in use: at its peak, and for a sustained part of its work.
//!
//! Work is counted in allocations and not in seconds, because a busy machine can stall a job at
//! any point, such as between a temporary's allocation and its free.

use crate::analysis::device_view::DeviceView;
use crate::analysis::findings::gpu_api::{MAX_CONTEXT_BYTES, memory_kind};
use crate::ledger::{Attribution, TimeSeries};
use crate::model::{Library, MemoryKind, total};

/// A level is sustained if this share of the work's intervals reach it, and at least this many.
const MIN_SUSTAINED_PERCENT: usize = 35;
const MIN_SUSTAINED_INTERVALS: usize = 3;
/// In a long job, intervals that have this many allocations between them are enough.
const MIN_SUSTAINED_ALLOCATIONS: u64 = 10_000;
/// How finely a process's time is divided where no allocation is counted.
const TIME_INTERVALS: usize = 200;

/// Bytes in use. `sustained` is never above `peak`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct InUse {
    pub peak: u64,
    pub sustained: u64,
}

/// What a GPU charges a process, with the pool's idle cache.
struct Charged {
    current: u64,
    peak: u64,
}

impl InUse {
    pub fn of(view: &DeviceView) -> Self {
        let in_use = if view.account.pool.is_known() {
            Self::of_pool(view)
        } else if has_all_driver_calls(view) {
            Self::of_driver_calls(view)
        } else {
            let series = view.used().series().or(view.allocated_bytes().series());
            series.map(|series| Self::of_samples(view, series)).unwrap_or_default()
        };
        // The parts are read at different times, and managed memory may lie on the host.
        let capacity = view.capacity().unwrap_or(u64::MAX);
        Self { peak: in_use.peak.min(capacity), sustained: in_use.sustained.min(capacity) }
    }

    /// What a process ends with counts as sustained, since nothing shows that it would be freed.
    fn new(peak: u64, recurring: u64, at_the_end: u64) -> Self {
        let sustained = recurring.max(at_the_end);
        Self { peak: peak.max(sustained), sustained }
    }

    fn of_pool(view: &DeviceView) -> Self {
        let (account, pool, charged) = (view.account, &view.account.pool, Charged::of(view));
        let allocated = pool.allocated.bytes.current().unwrap_or(0);
        let reserved = pool.reserved.current().unwrap_or(allocated);
        let unmapped = view.unmapped();
        let allocated = allocated.saturating_sub(unmapped.allocated);
        let reserved = reserved.saturating_sub(unmapped.reserved);
        let mut outside =
            charged.current.saturating_sub(reserved.max(account.framework_calls.live()));
        // A traced pool may have shrunk since the last sample, so go by the split at that sample.
        if pool.allocated.is_used() && account.unattributed > 0 {
            outside = outside.min(total([account.unattributed, account.library_calls.live()]));
        }
        // What lies outside the pool at the end may have come after the tensors were freed, so it
        // counts only as far as the sum was ever charged. Samples can miss that moment, but a
        // context is there from the start.
        let is_context = !has_all_driver_calls(view) && outside <= MAX_CONTEXT_BYTES;
        let with_outside = |tensors: u64| {
            let sum = total([tensors, outside]);
            if is_context { sum } else { sum.min(charged.peak).max(tensors) }
        };

        let highs: Vec<_> = pool.trend.points().iter().map(|point| point.high).collect();
        let polled = pool.counts.map_or(0, |counts| counts.allocations);
        let allocations =
            if pool.allocated.is_used() { pool.allocated.allocations } else { polled };
        let peak = pool.allocated.bytes.traced_peak().unwrap_or(0);
        let sleep = view.sleep();
        let peak = match sleep {
            Some(sleep) => peak.min(sleep.peak_allocated(pool)),
            None if view.mapped_peak(peak) < peak => charged.peak.saturating_sub(outside),
            None => peak,
        };
        let recurring = recurring_level(highs, allocations).map(|level| level.min(peak));
        let recurring = recurring.map_or(0, with_outside);
        Self::new(with_outside(peak), recurring, total([allocated, outside]))
    }

    /// A program with no pool often allocates once, runs, and frees everything before it exits. So
    /// the level that its last allocations reach is the one that it works at.
    fn of_driver_calls(view: &DeviceView) -> Self {
        let (account, charged) = (view.account, Charged::of(view));
        let (framework, libraries) = (&account.framework_calls, &account.library_calls);
        let late_level = |blocks: &Attribution, others: &Attribution| {
            let levels = late_totals(blocks, &account.driver.bytes, others.live());
            levels.max().map_or(0, |level| total([level, unattributed(view)]))
        };
        let recurring = late_level(framework, libraries).max(late_level(libraries, framework));
        Self::new(charged.peak, recurring, charged.current)
    }

    /// Samples count no allocations, so time is the only measure of work.
    fn of_samples(view: &DeviceView, series: &TimeSeries) -> Self {
        let (start, end) = (view.process.first_seen, view.ledger.end_of(view.process));
        let highs = series.history(start, end, TIME_INTERVALS).into_iter().flatten().collect();
        let recurring = recurring_level(highs, 0).unwrap_or(0);
        Self::new(series.traced_peak().unwrap_or(0), recurring, series.current().unwrap_or(0))
    }
}

impl Charged {
    /// Prefers the driver calls to the samples, which can miss a peak or be stale at the end.
    fn of(view: &DeviceView) -> Self {
        let (series, extra) = if has_all_driver_calls(view) {
            (Some(&view.account.driver.bytes), unattributed(view))
        } else {
            (view.used().series(), 0)
        };
        let read = |value: fn(&TimeSeries) -> Option<u64>| {
            total([series.and_then(value).unwrap_or(0), extra])
        };
        Self { current: read(TimeSeries::current), peak: read(TimeSeries::traced_peak) }
    }
}

/// Whether the traced driver calls add up to what the GPU charges, apart from [`unattributed`].
fn has_all_driver_calls(view: &DeviceView) -> bool {
    let ledger = view.ledger;
    // A GPU does not charge managed memory.
    let is_managed = |&function: &_| memory_kind(ledger, function) == MemoryKind::Managed;
    view.account.driver.is_used()
        && view.traced_from_load(Library::is_gpu_api)
        && ledger.lost_events() == 0
        && ledger.resumed.is_none()
        && !view.process.calls.keys().any(is_managed)
}

/// The context, and whatever else the GPU charges that no traced call allocated.
fn unattributed(view: &DeviceView) -> u64 {
    let (unattributed, driver) = (view.account.unattributed, &view.account.driver.bytes);
    if unattributed <= MAX_CONTEXT_BYTES {
        return unattributed;
    }
    // The last sample may still include freed memory: it was read just before the free, or the
    // driver's own pool has cached the memory.
    let freed = driver.peak().unwrap_or(0).saturating_sub(driver.current().unwrap_or(0));
    unattributed.saturating_sub(freed)
}

/// The highest level that enough of the intervals reach. `highs` has each interval's maximum, and
/// `allocations` is how many all of them have together, or 0 if that is unknown.
fn recurring_level(mut highs: Vec<u64>, allocations: u64) -> Option<u64> {
    highs.retain(|&high| high > 0);
    highs.sort_unstable_by(|a, b| b.cmp(a));
    let by_share = (highs.len() * MIN_SUSTAINED_PERCENT).div_ceil(100);
    let by_allocations = match allocations {
        0 => by_share,
        _ => (highs.len() as u64 * MIN_SUSTAINED_ALLOCATIONS).div_ceil(allocations) as usize,
    };
    highs.get(by_share.min(by_allocations).max(MIN_SUSTAINED_INTERVALS) - 1).copied()
}

/// For each site that allocates in the last tenth of the allocations of `blocks`, the total that
/// it then brings `driver` to. `others` is the part of `driver` that is not in `blocks`.
fn late_totals(
    blocks: &Attribution,
    driver: &TimeSeries,
    others: u64,
) -> impl Iterator<Item = u64> {
    let first_late = blocks.allocations - blocks.allocations.div_ceil(10);
    blocks.histories().filter_map(move |(_, stats, history)| {
        let late = history.trend.points().iter().filter(|point| point.at.clock >= first_late);
        let (since, high) = (late.clone().next()?.at.time, late.map(|point| point.high).max()?);
        // Each of the two can be too high: the first if the site once allocated during another
        // site's spike, the second if a spike ended within the series' resolution of `since`.
        let by_site = stats.highest_total.saturating_sub(stats.peak.saturating_sub(high));
        Some(total([by_site, others]).min(driver.highest_since(since)?))
    })
}
