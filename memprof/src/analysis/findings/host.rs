//! Host memory that grows while the GPU's does not.

use std::collections::{BTreeMap, BTreeSet};

use super::{Finding, Kind, Severity, growth};
use crate::analysis::DeviceName;
use crate::analysis::device_view::DeviceView;
use crate::model::words::{counted, size};
use crate::model::{Library, total};

const MIB: u64 = 1 << 20;
const FEWEST_PINNED_SIZES: usize = 3;

pub fn growth(row: &DeviceView) -> Option<Finding> {
    pinned_cache(row).or_else(|| private_bytes(row))
}

/// PyTorch rounds a pinned buffer up to a power of two, and keeps it for another of that size.
fn pinned_cache(row: &DeviceView) -> Option<Finding> {
    let pinned = &row.account.library_calls;
    let rounded = || pinned.blocks().filter(|&(_, size)| size.is_power_of_two() && size >= MIB);
    let (sizes, bytes): (BTreeSet<_>, _) =
        (rounded().map(|it| it.1).collect(), total(rounded().map(|it| it.1)));
    (sizes.len() >= FEWEST_PINNED_SIZES && bytes >= 96 * MIB && row.has(|it| it == Library::Torch))
        .then_some(())?;
    let summary = format!(
        "{} of host memory is pinned and cached, in {} of {} sizes. Each is rounded up to a power of two, and none is given back.",
        size(bytes),
        counted(rounded().count() as u64, "buffer", "buffers"),
        sizes.len()
    );
    let advice =
        "Pin one buffer of the largest size and use slices of it, or pad batches to one size.";
    let site = pinned.site_of(rounded().max_by_key(|it| it.1)?.0);
    let finding =
        Finding::new(Kind::HostMemoryGrowth, Severity::Warning, row, bytes - sizes.last()? / 2);
    Some(finding.at(row.ledger, site).saying(summary, advice).with("pinned_bytes", bytes))
}

fn private_bytes(row: &DeviceView) -> Option<Finding> {
    let process = row.process;
    // A framework's imports take hundreds of megabytes, and some of them come only with the first step.
    let least =
        match (process.framework.is_some() || row.has(Library::is_framework), process.is_at_work) {
            (true, false) => 1536 * MIB,
            (true, true) => 384 * MIB,
            (false, _) => 256 * MIB,
        };
    let growth = growth::find(process.usage.private_trend.points(), row.ledger.end_of(process))
        .filter(|it| it.bytes() >= least)?;
    let pace = growth.pace(false);
    let summary = format!(
        "Its private host memory rises {}: from {} to {}.",
        pace.words(),
        size(growth.from.floor),
        size(growth.to.floor)
    );
    let advice = "It is not in tensors that memprof sees. Look for a list or cache of Python or NumPy objects; memray or tracemalloc will name it.";
    let finding = Finding::new(Kind::HostMemoryGrowth, Severity::Info, row, growth.bytes())
        .saying(summary, advice);
    Some(pace.forecast(finding, row, 1.0))
}

/// Reading a Python object writes its reference count, so a forked worker comes to own a copy.
pub fn copied_pages(rows: &[DeviceView]) -> Vec<Finding> {
    let mut workers: BTreeMap<u32, Vec<(&DeviceView, u64)>> = BTreeMap::new();
    for row in rows.iter().filter(|row| row.name == DeviceName::Cpu) {
        let parent = row.process.parent.and_then(|pid| row.ledger.process_with_pid(pid));
        if let Some((parent, (first, fewest, when))) = parent.zip(row.process.usage.shared)
            // Pages also become its own when the parent lets go of them.
            && parent.end().is_none_or(|end| when < end)
            && first - fewest >= (first / 3).clamp(24 * MIB, 64 * MIB)
        {
            workers.entry(parent.id.pid()).or_default().push((row, first - fewest));
        }
    }
    let describe = |(parent, workers): (u32, Vec<(&DeviceView, u64)>)| {
        let copied = total(workers.iter().map(|it| it.1));
        let summary = format!(
            "The private memory of {} of process {parent} rose by {}, in pages that they had shared with it. RSS does not show this.",
            counted(workers.len() as u64, "forked worker", "forked workers"),
            size(copied)
        );
        let advice = "Reading a Python object copies its page. Keep the dataset in a NumPy array, an Arrow table or a tensor, not in a list or dict.";
        let finding = Finding::new(
            Kind::HostMemoryGrowth,
            Severity::warning_if(copied >= 64 * MIB),
            workers[0].0,
            copied,
        );
        let pids = workers.iter().map(|it| it.0.process.id.pid()).collect();
        Finding { pids, ..finding.saying(summary, advice).with("parent_pid", parent) }
    };
    workers.into_iter().map(describe).collect()
}
