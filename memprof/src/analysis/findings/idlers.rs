//! Processes that hold a GPU's memory and do nothing with it.

use std::collections::BTreeMap;

use super::{Finding, Kind, REAL_SHARE, Severity};
use crate::analysis::DeviceName;
use crate::analysis::device_view::{DeviceView, device_views};
use crate::ledger::TimeSeries;
use crate::model::words::{counted, size};
use crate::model::{Nanos, title, total};

/// A stray `torch.zeros(1, device="cuda")` opens a context as surely as anything.
const TOKEN_BYTES: u64 = 64 << 10;
const SHORTEST_ORPHANHOOD: Nanos = 1_000_000_000;

pub fn find(all: &[DeviceView]) -> Vec<Finding> {
    let on_gpus = || all.iter().filter(|row| row.gpu().is_some() && held(row) > 0);
    let mut contexts: BTreeMap<DeviceName, Vec<&DeviceView>> = BTreeMap::new();
    for row in on_gpus().filter(|row| is_unused(row)) {
        contexts.entry(row.name).or_default().push(row);
    }
    contexts
        .into_values()
        .map(|rows| idle_contexts(&rows))
        .chain(on_gpus().filter_map(orphan))
        .collect()
}

fn held(row: &DeviceView) -> u64 {
    row.used().value(TimeSeries::current).unwrap_or(0)
}

fn most_taken(row: &DeviceView) -> Option<u64> {
    let libraries = row.account.library_calls.sites().map(|(_, holding)| holding.peak);
    Some(row.allocated_bytes().value(TimeSeries::peak)?.max(total(libraries)))
}

fn works_elsewhere(row: &DeviceView) -> bool {
    let is_at_work = |other: DeviceView| {
        other.gpu().is_some() && other.name != row.name && most_taken(&other) > Some(TOKEN_BYTES)
    };
    device_views(row.ledger, row.process).any(is_at_work)
}

fn is_unused(row: &DeviceView) -> bool {
    // A library's memory is not seen without probes, but no context is this large.
    let is_context_alone = held(row) <= 1 << 30;
    is_context_alone
        && most_taken(row)
            .is_some_and(|most| most == 0 || (most <= TOKEN_BYTES && works_elsewhere(row)))
}

fn idle_contexts(rows: &[&DeviceView]) -> Finding {
    let (first, bytes) = (rows[0], total(rows.iter().map(|row| held(row))));
    let is_real = rows.len() > 1 || works_elsewhere(first);
    let (who, verbs) = (
        counted(rows.len() as u64, "process", "processes"),
        if rows.len() == 1 { ["holds", "uses"] } else { ["hold", "use"] },
    );
    let summary = format!(
        "{who} {} {} on {} for a context, and {} none of it.",
        verbs[0],
        size(bytes),
        first.name,
        verbs[1]
    );
    let advice = "Call torch.cuda.set_device(local_rank) before any other CUDA call, and load checkpoints with map_location. \
                  Or give each process its own CUDA_VISIBLE_DEVICES.";
    let site = first.account.opened_by.map(|stack| &first.ledger.stacks.stack(stack).site);
    let finding = Finding::new(Kind::IdleContext, Severity::warning_if(is_real), first, bytes)
        .at(first.ledger, site);
    Finding {
        pids: rows.iter().map(|row| row.process.id.pid()).collect(),
        ..finding.saying(summary, advice)
    }
}

fn orphan(row: &DeviceView) -> Option<Finding> {
    let process = row.process;
    let since = process.orphan.flatten().filter(|&since| {
        process.exited.is_none_or(|end| end.saturating_sub(since) >= SHORTEST_ORPHANHOOD)
    })?;
    let (pid, bytes) = (process.id.pid(), held(row));
    let summary = format!(
        "Process {pid} ({}) holds {} on {}, and is idle now that its parent has died.",
        title(&process.command),
        size(bytes),
        row.name
    );
    let advice = format!(
        "If nothing needs it, end it with `kill {pid}`. Have the launcher end its whole process group when it stops."
    );
    let largest = row
        .block_sets()
        .iter()
        .flat_map(|table| table.attribution.live_sites())
        .max_by_key(|it| it.1);
    let finding = Finding::new(
        Kind::OrphanedProcess,
        Severity::warning_if(row.share(bytes) >= REAL_SHARE || bytes >= 1 << 30),
        row,
        bytes,
    );
    let idle_seconds = crate::analysis::seconds(row.ledger.end_of(process).saturating_sub(since));
    Some(
        finding
            .at(row.ledger, largest.as_ref().map(|it| &it.0))
            .saying(summary, advice)
            .with("idle_seconds", idle_seconds),
    )
}
