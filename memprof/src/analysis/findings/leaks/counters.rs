//! Growth that the counters show, for when no call site is known.

use crate::analysis::device_view::DeviceView;
use crate::analysis::findings::finding::{Finding, Kind, Severity};
use crate::analysis::findings::growth::{self, Growth};
use crate::analysis::findings::growth_rate::GrowthRate;
use crate::analysis::holders::growing_holder;
use crate::analysis::source_line;
use crate::model::words::size;
use crate::model::{ImportedFile, Keys, Level};

/// A few of a pool's small segments, or a library's lazily loaded kernels, take less.
const MIN_GROWTH_BYTES: u64 = 16 << 20;

pub fn find(view: &DeviceView) -> Option<Finding> {
    let (pool, end) = (&view.account.pool, view.ledger.end_of(view.process));
    match view.ledger.imported_file() {
        Some(ImportedFile::ShortMemoryTimeline) => return None,
        // A log's OOM messages may be any processes'. Only its summaries count allocations.
        Some(ImportedFile::JobLog) if pool.counts.is_none() => return None,
        _ => {}
    }
    let (counter, growth) = if pool.totals_source().is_polled() && !pool.allocated.is_used() {
        let is_timeline = view.ledger.imported_file() == Some(ImportedFile::MemoryTimeline);
        let of_fifths = || is_timeline.then(|| growth::of_fifths(&pool.trend))?;
        ("allocated", growth::of_samples(&pool.trend, pool.clock(end)).or_else(of_fifths)?)
    } else {
        // Used memory also grows with a pool, or with a site that has been checked already.
        let is_unexplained =
            |it: &Growth| is_untraced(view, it) || view.allocated_bytes().series().is_none();
        let trend = view.process.usage.gpu_trends.get(&view.gpu()?)?;
        ("used", growth::of_samples(trend, end).filter(is_unexplained)?)
    };
    let holder = growing_holder(view).map(|it| Keys::Folded.text(it));
    let was_freed =
        pool.allocated.bytes.current().is_some_and(|it| it < growth.base + growth.bytes / 2);
    let is_cache =
        holder.is_some_and(|it| it.contains("cache") || source_line::names_kv_cache(&it));
    if growth.bytes < MIN_GROWTH_BYTES || counter == "allocated" && was_freed && is_cache {
        return None;
    }
    let rate = GrowthRate::of_counter(&growth);
    let summary = format!(
        "After warm-up, the baseline of {counter} memory rises {}: from {} to {}.",
        rate.describe(view),
        size(growth.base),
        size(growth.base.saturating_add(growth.bytes))
    );
    let advice = if view.level == Level::Tensor {
        "No traced call allocated it. Look for streams, events, graphs or modules that are created \
         at each step."
            .into()
    } else {
        let pid = view.process.id.pid().to_string();
        let pid = if view.ledger.is_imported() { "PID" } else { &pid };
        format!(
            "To find the call site, run `memprof track --sudo --pid {pid} --duration 60` while it \
             grows."
        )
    };
    let finding = Finding::new(Kind::HighMemoryGrowth, Severity::Info, view, growth.bytes)
        .with_text(summary, advice);
    Some(rate.forecast(finding, view, 1.0))
}

/// Whether neither the pool nor the traced driver allocations grew meanwhile.
fn is_untraced(view: &DeviceView, growth: &Growth) -> bool {
    [&view.account.pool.reserved, &view.account.driver.bytes]
        .into_iter()
        .all(|series| series.peak_time().is_none_or(|time| time < growth.from.at.time))
}
