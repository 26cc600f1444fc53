//! A GPU that is nearly full of memory in use. A pool's idle cache does not count.

mod in_use;
mod unified;

use std::collections::{BTreeMap, BTreeSet};

use self::in_use::InUse;
use super::finding::{Finding, Kind, Severity};
use crate::analysis::device_view::DeviceView;
use crate::analysis::harness::Harness;
use crate::ledger::{Ledger, TimeSeries};
use crate::model::words::{percent, process_name, size};
use crate::model::{ExitStatus, GpuIndex, GpuProcess, Thresholds, title, total};

const MAX_NAMED_PROCESSES: usize = 3;

/// The processes on one GPU.
struct GpuUsers<'a> {
    /// Never empty.
    traced: Vec<(&'a DeviceView<'a>, InUse)>,
    untraced: Vec<&'a GpuProcess>,
    /// The most that the GPU was seen to charge all its processes together.
    sampled_peak: Option<u64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Start,
    AddUp,
    End,
}

pub fn find(views: &[DeviceView], thresholds: Thresholds) -> impl Iterator<Item = Finding> {
    users_by_gpu(views).filter_map(move |users| check(&users, thresholds))
}

/// The largest share of any GPU that was in use.
pub fn peak_in_use(views: &[DeviceView]) -> Option<f64> {
    let share = |users: GpuUsers| {
        let (view, _) = users.traced.iter().find(|(_, in_use)| in_use.peak > 0)?;
        let on_host = users.sampled_peak.filter(|_| view.has_unified_memory());
        view.capacity().map(|_| view.share(on_host.unwrap_or_else(|| users.in_use().peak)))
    };
    users_by_gpu(views).filter_map(share).reduce(f64::max)
}

fn users_by_gpu<'a>(views: &'a [DeviceView]) -> impl Iterator<Item = GpuUsers<'a>> {
    let mut traced: BTreeMap<GpuIndex, Vec<_>> = BTreeMap::new();
    for view in views {
        if let Some(gpu) = view.gpu() {
            traced.entry(gpu).or_default().push((view, InUse::of(view)));
        }
    }
    traced.into_iter().map(|(gpu, traced)| {
        let ledger: &Ledger = traced[0].0.ledger;
        let snapshot = ledger.cards.at_the_end(gpu).map(|(_, snapshot)| snapshot);
        let listed = snapshot.into_iter().flat_map(|snapshot| &snapshot.tenants);
        let sampled_peak = ledger.node.gpus.get(&gpu).and_then(TimeSeries::peak);
        GpuUsers {
            traced,
            untraced: listed.filter(|it| ledger.process_with_pid(it.pid).is_none()).collect(),
            sampled_peak: sampled_peak.max(snapshot.and_then(|snapshot| snapshot.used)),
        }
    })
}

impl GpuUsers<'_> {
    /// Whether all the processes have finished, and were above `level` only within their steps.
    fn has_fitted(&self, level: u64) -> bool {
        let at_the_end = |(view, _): &(&DeviceView, InUse)| {
            let (process, account) = (view.process, view.account);
            let tensors = account.pool.allocated.bytes.current()?;
            (process.training.step > 1 && process.exit_status() == Some(ExitStatus::Code(0)))
                .then(|| total([tensors, account.library_calls.live(), account.unattributed]))
        };
        let held: Option<Vec<_>> = self.traced.iter().map(at_the_end).collect();
        self.untraced.is_empty() && held.is_some_and(|held| total(held) < level)
    }

    /// Adds up the processes that were alive together, with one of them at its peak.
    fn in_use(&self) -> InUse {
        let untraced = total(self.untraced.iter().filter_map(|process| process.used));
        // At one instant, starts come before ends, and each end is looked at before any is applied.
        let steps = self.traced.iter().enumerate().flat_map(|(index, (view, _))| {
            let (start, end) = (view.process.first_seen, view.ledger.end_of(view.process));
            [(start, Step::Start, index), (end, Step::AddUp, index), (end, Step::End, index)]
        });
        let mut steps: Vec<_> = steps.collect();
        steps.sort_unstable();
        let (mut alive, mut spikes) = (u128::from(untraced), BTreeSet::new());
        let mut highest = InUse::default();
        for (_, step, index) in steps {
            let (ending, own) = self.traced[index];
            match step {
                Step::Start => {
                    alive += u128::from(own.sustained);
                    spikes.insert((own.peak - own.sustained, index));
                    continue;
                }
                Step::End => {
                    alive -= u128::from(own.sustained);
                    spikes.remove(&(own.peak - own.sustained, index));
                    continue;
                }
                Step::AddUp => {}
            }
            let sustained = u64::try_from(alive).unwrap_or(u64::MAX);
            let spike = spikes.last().map_or(0, |&(spike, _)| spike);
            // The processes may have taken turns, so a sum counts only as far as it was seen.
            let seen = |sum: u64| sum.min(self.sampled_peak.or(ending.capacity()).unwrap_or(sum));
            highest.sustained = highest.sustained.max(own.sustained).max(seen(sustained));
            highest.peak = highest.peak.max(own.peak).max(seen(total([sustained, spike])));
        }
        highest
    }
}

fn check(users: &GpuUsers, thresholds: Thresholds) -> Option<Finding> {
    let &(largest, largest_use) = users.traced.iter().max_by_key(|(_, in_use)| in_use.peak)?;
    if largest.has_unified_memory() {
        return unified::check(largest, users.sampled_peak?, thresholds);
    }
    let capacity = largest.capacity()?;
    let [warning, critical] =
        [thresholds.warning, thresholds.critical].map(|it| capacity / 1000 * u64::from(it));
    let InUse { sustained, peak } = users.in_use();
    let severity = if sustained >= critical {
        Severity::Critical
    } else if sustained >= warning || peak >= critical {
        Severity::warning_if(peak >= critical || !users.has_fitted(warning))
    } else {
        return None;
    };

    let traced = users
        .traced
        .iter()
        .map(|(view, in_use)| (in_use.peak, view.process.id.pid(), title(&view.process.command)));
    let untraced = users.untraced.iter().map(|it| (it.used.unwrap_or(0), it.pid, it.title.clone()));
    let mut processes: Vec<_> = traced.chain(untraced).collect();
    processes.sort_by(|a, b| b.cmp(a));
    let named: Vec<_> = processes
        .iter()
        .take(MAX_NAMED_PROCESSES)
        .map(|(bytes, pid, title)| format!("{} by {}", size(*bytes), process_name(*pid, title)))
        .collect();
    let lacks_pools = largest.ledger.is_imported() && !largest.account.pool.is_known();
    let summary = format!(
        "{} of {} is in use{} ({} of {}): {}.",
        percent(largest.share(peak)),
        largest.name,
        if lacks_pools { ", with any idle caches" } else { ", excluding idle caches" },
        size(peak),
        size(capacity),
        named.join(", ")
    );
    let is_vllm = Harness::of_command(largest.process) == Some(Harness::Vllm);
    let advice = if is_vllm && largest_use.peak >= peak / 2 {
        "vLLM fills its share of the GPU with its KV cache by design. To leave more free, lower \
         gpu_memory_utilization."
    } else if lacks_pools {
        "Much of that may be a framework's cache. `memprof top` on the node shows how much."
    } else if largest_use.peak >= peak / 2 {
        "A larger batch or a longer input will fail. `memprof analyze --optimize` ranks what would \
         save the most."
    } else {
        "Move one of these processes to another GPU."
    };
    let sites = largest.block_sets().into_iter().flat_map(|set| set.attribution.sites());
    let site = sites.max_by_key(|(_, stats)| stats.at_peak).map(|(site, _)| site);
    let finding = Finding::new(Kind::HighMemoryPressure, severity, largest, 0)
        .with_site(largest.ledger, site)
        .with_text(summary, advice)
        .with_evidence("in_use_bytes", peak)
        .with_evidence("total_bytes", capacity);
    Some(Finding { pids: processes.iter().map(|&(_, pid, _)| pid).collect(), ..finding })
}
