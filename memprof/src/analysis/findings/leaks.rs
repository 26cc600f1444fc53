//! Memory that is taken again and again and never given back: by line, or else by the counters.

use super::growth::{self, Growth};
use super::{Finding, Kind, Severity};
use crate::analysis::DeviceName;
use crate::analysis::device_view::DeviceView;
use crate::ledger::{Holding, Phase, Site, SiteHistory};
use crate::model::words::size;
use crate::model::{Level, total};

const MOST_LINES: usize = 3;
/// With fewer rises than this, the job must have done other work in between.
const MANY_RISES: usize = 24;
const ENOUGH_WORK: u64 = 100;
const FEWEST_PASSES: u32 = 6;
/// More blocks than one line makes in one pass through any model.
const BEYOND_ONE_PASS: u64 = 5000;

struct Leak<'a> {
    site: &'a Site,
    holding: Holding,
    growth: Growth,
    is_tensor: bool,
    is_in_pass: bool,
}

pub fn find(row: &DeviceView) -> Vec<Finding> {
    let mut leaks = Vec::new();
    for table in row.block_sets() {
        let is_tensor = std::ptr::eq(table.attribution, &row.account.pool.tensors);
        let is_loading = |holding: &Holding| row.ledger.stacks.stack(holding.stack).is_loading;
        let weights = total(
            table.attribution.sites().filter(|it| is_loading(&it.1)).map(|it| it.1.allocations),
        );
        for (site, holding, history) in
            table.attribution.histories().filter(|it| !is_loading(&it.1))
        {
            let growth = growth::find(history.trend.points(), table.attribution.allocations);
            let goes_on = |growth: &Growth| table.is_allocated || lasts(row, growth);
            if let Some(growth) =
                growth.filter(|it| is_repeated(row, history, it, weights) && goes_on(it))
            {
                leaks.push(Leak {
                    site,
                    holding,
                    growth,
                    is_tensor,
                    is_in_pass: history.is_in_pass,
                });
            }
        }
    }
    leaks.sort_by_key(|leak| std::cmp::Reverse(leak.growth.bytes()));
    let sum = total(leaks.iter().map(|leak| leak.growth.bytes()));
    let largest = leaks.first().map_or(0, |leak| leak.growth.bytes());
    let worst = leaks.iter().take(MOST_LINES).filter(|leak| leak.growth.bytes() >= largest / 10);
    let findings: Vec<_> = worst.map(|leak| describe(row, leak, sum)).collect();
    if findings.is_empty() { in_counters(row).into_iter().collect() } else { findings }
}

/// `weights` is how many tensors the job's models have.
fn is_repeated(row: &DeviceView, history: &SiteHistory, growth: &Growth, weights: u64) -> bool {
    let (from, to) = (growth.from, growth.to);
    let (blocks, steps) = (to.index - from.index, to.at.step.saturating_sub(from.at.step));
    let is_setup = history.is_setup && row.process.training.has_loop;
    // Equal layers in a row look like so many passes through one.
    let is_deep_pass = steps < FEWEST_PASSES
        && blocks <= weights.saturating_mul(2)
        && to.at.clock - from.at.clock <= blocks;
    let is_one_pass = history.is_in_pass
        && (is_deep_pass || growth.passes() < FEWEST_PASSES && blocks < BEYOND_ONE_PASS);
    (growth.rises >= MANY_RISES || to.at.clock - from.at.clock >= ENOUGH_WORK)
        && !is_setup
        && !is_one_pass
}

/// A library's calls are too few to keep time by, so its growth must last as long as the tensors' work.
fn lasts(row: &DeviceView, growth: &Growth) -> bool {
    let latest = row.account.pool.trend.points().last().map_or(0, |point| point.at.time);
    let (from, to) = (growth.from.at.time, growth.to.at.time);
    latest.saturating_sub(to) <= to.saturating_sub(from) / 4
}

fn describe(row: &DeviceView, leak: &Leak, sum: u64) -> Finding {
    let Leak { site, holding, growth, is_tensor, is_in_pass } = *leak;
    let is_pinned = row.name == DeviceName::Cpu && !is_tensor;
    let kind = if is_pinned { Kind::HostMemoryGrowth } else { Kind::LeakSuspected };
    let pace = if is_in_pass { growth } else { growth.without_passes() }.pace(true);
    let held = holding.live.max(growth.to.floor);
    let who = match &site.owner {
        Some(owner) if !is_tensor && !is_pinned && row.account.pool.is_known() => {
            format!("Through {}, this line", owner.name())
        }
        _ => "This line".into(),
    };
    let what = if is_pinned { " of pinned host memory" } else { "" };
    let summary =
        format!("{who} keeps {}, and has come to hold {}{what}.", pace.words(), size(held));
    let is_forward = is_in_pass
        && row
            .account
            .pool
            .tensors
            .holding(&crate::ledger::AttributionKey::Phase(Phase::Forward))
            .is_some_and(|it| it.peak >= growth.bytes());
    let advice = match (is_tensor, is_forward) {
        _ if is_pinned => "Reuse a few pinned buffers, and drop the references to the rest.",
        (true, true) => {
            "An output of this call outlives its step, and keeps the whole graph if it needs gradients. Store loss.item() or \
             x.detach().cpu() in place of the tensor, and run evaluation under torch.no_grad()."
        }
        (true, false) => {
            "Find the list, dict or running total that keeps these tensors, and bound it or store .item() or .detach().cpu() \
             in it. If nothing does, look for a reference cycle."
        }
        (false, _) => "Free each allocation once it has been used, or allocate once and reuse it.",
    };
    let finding = Finding::new(kind, Severity::Info, row, growth.bytes())
        .at(row.ledger, Some(site))
        .saying(summary, advice);
    let mut finding =
        pace.forecast(finding, row, sum as f64 / growth.bytes() as f64).with("held_bytes", held);
    if holding.live < held / 2 {
        finding.summary += " It was freed in the end, so it may have been meant to grow.";
    }
    let is_sure = row.ledger.lost_events() == 0 || (is_tensor && row.account.pool.is_reconciled);
    if !is_sure {
        finding.severity = Severity::Info;
        finding.summary += " Events were lost, though, and a lost free looks like a leak.";
    }
    finding
}

/// Where no line can be named.
fn in_counters(row: &DeviceView) -> Option<Finding> {
    let (pool, end) = (&row.account.pool, row.ledger.end_of(row.process));
    let (what, growth) = if pool.is_polled && !pool.allocated.is_used() {
        ("allocated", growth::find(pool.trend.points(), pool.clock(end))?)
    } else {
        // A pool that grows makes used grow, and so can a line that was judged already.
        let growth = growth::find(row.process.usage.gpu_trends.get(&row.gpu()?)?.points(), end)?;
        (
            "used",
            Some(growth).filter(|it| {
                is_outside_pool(row, it) || row.allocated_bytes().series().is_none()
            })?,
        )
    };
    let pace = growth.pace(false);
    let summary = format!(
        "After warm-up, the floor of {what} memory rises {}: from {} to {}.",
        pace.words(),
        size(growth.from.floor),
        size(growth.to.floor)
    );
    let advice = if row.level == Level::Tensor {
        "No traced call took it. Look for streams, events, graphs or modules that are created at each step.".into()
    } else {
        let pid =
            if row.ledger.is_imported() { "PID".into() } else { row.process.id.pid().to_string() };
        format!(
            "To get the line, run `memprof track --sudo --pid {pid} --duration 60` while it grows."
        )
    };
    let finding = Finding::new(Kind::HighMemoryGrowth, Severity::Info, row, growth.bytes())
        .saying(summary, advice);
    Some(pace.forecast(finding, row, 1.0))
}

/// Neither the pool nor any traced call grew meanwhile.
fn is_outside_pool(row: &DeviceView, growth: &Growth) -> bool {
    [&row.account.pool.reserved, &row.account.driver.bytes]
        .into_iter()
        .all(|gauge| gauge.peak_time().is_none_or(|time| time < growth.from.at.time))
}
