//! Memory that is allocated again and again and never freed: by call site, or else by the counters.

use super::finding::{Finding, Kind, Severity};
use super::growth::{self, Growth};
use super::growth_rate::GrowthRate;
use crate::analysis::device_name::DeviceName;
use crate::analysis::device_view::DeviceView;
use crate::ledger::{AllocationSite, AttributionKey, AttributionStats, Phase, SiteHistory};
use crate::model::words::size;
use crate::model::{Level, total};

const MAX_REPORTED_SITES: usize = 3;
/// A leak needs this many rises, or else must span `MIN_ALLOCATIONS` allocations by any site.
const MIN_RISES_WITHOUT_WORK: usize = 24;
const MIN_ALLOCATIONS: u64 = 100;
const MIN_PASSES: u32 = 6;
/// One site allocates fewer blocks than this in one pass through any model.
const MAX_BLOCKS_PER_PASS: u64 = 5000;

struct Leak<'a> {
    site: &'a AllocationSite,
    stats: AttributionStats,
    growth: Growth,
    is_tensor: bool,
    is_in_pass: bool,
}

pub fn find(view: &DeviceView) -> Vec<Finding> {
    let mut leaks = Vec::new();
    for set in view.block_sets() {
        let blocks = set.attribution;
        let is_tensor = std::ptr::eq(blocks, &view.account.pool.tensors);
        let is_loading =
            |stats: &AttributionStats| view.ledger.stacks.stack(stats.stack).is_loading;
        let model_tensors =
            total(blocks.sites().filter(|it| is_loading(&it.1)).map(|it| it.1.allocations));
        for (site, stats, history) in blocks.histories().filter(|it| !is_loading(&it.1)) {
            if let Some(growth) = growth::find(history.trend.points(), blocks.allocations)
                && is_repeated(view, history, &growth, model_tensors)
                && (set.is_allocated || lasts_to_the_end(view, &growth))
            {
                leaks.push(Leak { site, stats, growth, is_tensor, is_in_pass: history.is_in_pass });
            }
        }
    }
    leaks.sort_by_key(|leak| std::cmp::Reverse(leak.growth.bytes()));
    let all_bytes = total(leaks.iter().map(|leak| leak.growth.bytes()));
    let largest = leaks.first().map_or(0, |leak| leak.growth.bytes());
    let worst =
        leaks.iter().take(MAX_REPORTED_SITES).filter(|it| it.growth.bytes() >= largest / 10);
    let findings: Vec<_> = worst.map(|leak| describe(view, leak, all_bytes)).collect();
    if findings.is_empty() { counter_growth(view).into_iter().collect() } else { findings }
}

/// Whether the growth comes from a loop, and not from setup or from one pass through a model.
fn is_repeated(
    view: &DeviceView,
    history: &SiteHistory,
    growth: &Growth,
    model_tensors: u64,
) -> bool {
    let (blocks, all_blocks) = (growth.values(), growth.to.at.clock - growth.from.at.clock);
    let is_setup = history.is_setup && view.process.training.has_loop;
    // Equal layers in a row look like so many passes through one.
    let is_deep_pass = growth.steps() < MIN_PASSES
        && blocks <= model_tensors.saturating_mul(2)
        && all_blocks <= blocks;
    let is_one_pass = history.is_in_pass
        && (is_deep_pass || growth.passes() < MIN_PASSES && blocks < MAX_BLOCKS_PER_PASS);
    (growth.rises >= MIN_RISES_WITHOUT_WORK || all_blocks >= MIN_ALLOCATIONS)
        && !is_setup
        && !is_one_pass
}

/// A library makes too few calls to serve as a clock, so its growth must go on for as long as
/// tensors are allocated.
fn lasts_to_the_end(view: &DeviceView, growth: &Growth) -> bool {
    let latest = view.account.pool.trend.points().last().map_or(0, |point| point.at.time);
    let (from, to) = (growth.from.at.time, growth.to.at.time);
    latest.saturating_sub(to) <= to.saturating_sub(from) / 4
}

/// `all_bytes` is the growth of all the leaking sites together.
fn describe(view: &DeviceView, leak: &Leak, all_bytes: u64) -> Finding {
    let Leak { site, stats, growth, is_tensor, is_in_pass } = *leak;
    let pool = &view.account.pool;
    let is_pinned = view.name == DeviceName::Cpu && !is_tensor;
    let kind = if is_pinned { Kind::HostMemoryGrowth } else { Kind::LeakSuspected };
    let rate = GrowthRate::of_site(&growth, is_in_pass);
    let held = stats.live.max(growth.to.floor);
    let subject = match &site.owner {
        Some(owner) if !is_tensor && !is_pinned && pool.is_known() => {
            format!("Through {}, this line", owner.name())
        }
        _ => "This line".into(),
    };
    let what = if is_pinned { " of pinned host memory" } else { "" };
    let summary =
        format!("{subject} keeps {}, and has accumulated {}{what}.", rate.describe(), size(held));
    let forward = pool.tensors.stats(&AttributionKey::Phase(Phase::Forward));
    let is_forward = is_in_pass && forward.is_some_and(|it| it.peak >= growth.bytes());
    let advice = match (is_tensor, is_forward) {
        _ if is_pinned => "Reuse a few pinned buffers, and drop the references to the rest.",
        (true, true) => {
            "An output of this call outlives its step, and keeps the whole graph if it needs \
             gradients. Store loss.item() or x.detach().cpu() in place of the tensor, and run \
             evaluation under torch.no_grad()."
        }
        (true, false) => {
            "Find the list, dict or running total that keeps these tensors, and bound it or store \
             .item() or .detach().cpu() in it. If nothing does, look for a reference cycle."
        }
        (false, _) => "Free each allocation once it has been used, or allocate once and reuse it.",
    };
    let finding = Finding::new(kind, Severity::Info, view, growth.bytes())
        .with_site(view.ledger, Some(site))
        .with_text(summary, advice)
        .with_evidence("held_bytes", held);
    let mut finding = rate.forecast(finding, view, all_bytes as f64 / growth.bytes() as f64);
    if stats.live < held / 2 {
        finding.summary += " It was freed in the end, so the growth may be intended.";
    }
    let is_reconciled = is_tensor && pool.totals_source().is_reconciled();
    if view.ledger.lost_events() > 0 && !is_reconciled {
        finding.severity = Severity::Info;
        finding.summary += " Events were lost, though, and a lost free looks like a leak.";
    }
    finding
}

/// Growth that the counters show, for when no call site is known.
fn counter_growth(view: &DeviceView) -> Option<Finding> {
    let (pool, end) = (&view.account.pool, view.ledger.end_of(view.process));
    let (counter, growth) = if pool.totals_source().is_polled() && !pool.allocated.is_used() {
        ("allocated", growth::find(pool.trend.points(), pool.clock(end))?)
    } else {
        // Used memory also grows with a pool, or with a site that has been checked already.
        let is_unexplained =
            |it: &Growth| is_untraced(view, it) || view.allocated_bytes().series().is_none();
        let trend = view.process.usage.gpu_trends.get(&view.gpu()?)?;
        ("used", growth::find(trend.points(), end).filter(is_unexplained)?)
    };
    let rate = GrowthRate::of_counter(&growth);
    let summary = format!(
        "After warm-up, the baseline of {counter} memory rises {}: from {} to {}.",
        rate.describe(),
        size(growth.from.floor),
        size(growth.to.floor)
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
    let finding = Finding::new(Kind::HighMemoryGrowth, Severity::Info, view, growth.bytes())
        .with_text(summary, advice);
    Some(rate.forecast(finding, view, 1.0))
}

/// Whether neither the pool nor the traced driver allocations grew meanwhile.
fn is_untraced(view: &DeviceView, growth: &Growth) -> bool {
    [&view.account.pool.reserved, &view.account.driver.bytes]
        .into_iter()
        .all(|series| series.peak_time().is_none_or(|time| time < growth.from.at.time))
}
