//! What a recording cannot show. No data is not the same as no risk.

use super::attribution::omits_stacks;
use super::completeness;
use super::device_view::{DeviceView, used_block_sets};
use crate::ledger::{Ledger, Trend};
use crate::model::{ImportedFile, Level, Nanos};

/// Fewer points than this cannot show a steady rise.
const MIN_TREND_POINTS: usize = 6;
/// This many traced allocations would show a leak, however short the recording.
const MIN_ALLOCATIONS: u64 = 50;
/// A leak shows at the start of this many turns of a loop.
const MIN_TURNS: u64 = 4;
/// A value that stayed constant for this long is known not to have grown.
const MIN_OBSERVED_TIME: Nanos = 3_000_000_000;

/// Whether growth would have been seen.
pub(super) fn has_history(views: &[DeviceView]) -> bool {
    let is_long = |trend: &Trend| trend.points().len() >= MIN_TREND_POINTS;
    views.iter().any(|view| {
        let observed = view.ledger.end_of(view.process) - view.process.first_seen;
        match view.ledger.imported_file() {
            Some(ImportedFile::SnapshotWithoutHistory | ImportedFile::ShortMemoryTimeline) => {
                return false;
            }
            Some(ImportedFile::JobLog) => {
                return view.account.pool.counts.is_some() && is_long(&view.account.pool.trend);
            }
            // People often record one step, whose thousands of allocations cannot show a leak.
            Some(ImportedFile::Snapshot | ImportedFile::ProfilerTrace)
                if view.process.loops.has_calls() =>
            {
                return view.process.loops.turns() >= MIN_TURNS;
            }
            Some(ImportedFile::GpuLog | ImportedFile::ProcessLog) => {
                return view.process.usage.gpu_trends.values().any(is_long);
            }
            _ => {}
        }
        let allocations = view.block_sets().iter().map(|set| set.attribution.allocations).max();
        is_long(&view.account.pool.trend)
            || allocations >= Some(MIN_ALLOCATIONS)
            || (is_measured(view) && observed >= MIN_OBSERVED_TIME)
    })
}

fn is_measured(view: &DeviceView) -> bool {
    view.allocated_bytes().series().is_some() || view.used().series().is_some()
}

pub(super) fn list(ledger: &Ledger, views: &[DeviceView]) -> Vec<&'static str> {
    if !views.iter().any(is_measured) && views.iter().all(|view| view.process.regions.is_empty()) {
        let nothing = "No process's memory was measured, so nothing can be concluded.";
        return [nothing].into_iter().chain(completeness::caveats(ledger)).collect();
    }
    let has_pool = views.iter().any(|view| view.account.pool.is_known());
    let is_imported = ledger.is_imported();
    let caveats = [
        (
            is_imported && ledger.imported_file().is_none(),
            "An imported file has only samples: it has no call sites, and misses spikes between samples.",
        ),
        (
            !ledger.has_times() && has_history(views),
            "The file has no timestamps, so a time gives only the order of events.",
        ),
        (
            ledger.level() == Level::Counters && ledger.duration > 0 && !is_imported,
            "Level counters records no call sites, and no OOMs outside PyTorch's pool or after a process's last reading.",
        ),
        (
            ledger.lacks_ebpf()
                && views.iter().any(|it| it.level == Level::Counters && it.account.pool.is_known()),
            "A process's pool has only counters, and no call sites: it is not PyTorch's, or memprof's library did not load there, as in a container. --sudo traces it with eBPF.",
        ),
        (
            ledger.level() == Level::Driver && has_pool,
            "Level driver records no call sites for tensors.",
        ),
        (
            views.iter().any(|view| view.account.pool.tensors.has_folded()),
            "A pool had over 3,500,000 live blocks, so its oldest small ones were folded. They count in totals and call sites, but are missing from block lists and lifetimes.",
        ),
        (
            views.iter().any(|view| view.account.pool.tensors.has_freed_folded()),
            "Some folded blocks were freed, so the bytes of their call sites are estimates. So are the later totals of an allocator that reports no size with a free, such as PyTorch's on the host.",
        ),
        (
            ledger
                .processes()
                .iter()
                .any(|it| omits_stacks(&ledger.stacks, &used_block_sets(ledger, it))),
            "A process's call sites have over 500,000 frames in all, so JSON gives stack traces only for the largest sites. An export to pprof has all.",
        ),
    ];
    let of_file = ledger.imported_file().map(of_imported_file);
    let is_a_moment = matches!(
        ledger.imported_file(),
        Some(ImportedFile::SnapshotWithoutHistory | ImportedFile::JobLog)
    );
    let too_short = (!has_history(views) && !is_a_moment)
        .then_some("The recording is too short to show a leak or growth.");
    let others = caveats.into_iter().filter_map(|(applies, text)| applies.then_some(text));
    too_short
        .into_iter()
        .chain(of_file)
        .chain(completeness::caveats(ledger))
        .chain(others)
        .collect()
}

/// What the file cannot show, and the command that would.
fn of_imported_file(file: ImportedFile) -> &'static str {
    match file {
        ImportedFile::Snapshot => {
            "A snapshot has only PyTorch's pool. `memprof run -- COMMAND` also names the variables that hold the tensors, and shows the rest of the GPU."
        }
        ImportedFile::SnapshotWithoutHistory => {
            "Without history, a snapshot shows one moment, and no peak, leak or OOM. Call torch.cuda.memory._record_memory_history() as the job starts, or use `memprof run -- COMMAND`."
        }
        ImportedFile::ProfilerTrace => {
            "A profiler trace has only PyTorch's pool, while the profiler ran. `memprof run -- COMMAND` also names the variables that hold the tensors, and shows the rest of the GPU."
        }
        ImportedFile::MemoryTimeline | ImportedFile::ShortMemoryTimeline => {
            "A memory timeline has only the tensors that the profiler saw, with no call sites or cache. `memprof run -- COMMAND` shows those."
        }
        ImportedFile::GpuLog => {
            "This log has each GPU's total, so all its processes count as one job. It cannot tell tensors from idle cache, and misses spikes between samples. `memprof top` shows the processes and their tensors, and `memprof run -- COMMAND` the lines."
        }
        ImportedFile::ProcessLog => {
            "nvidia-smi cannot tell tensors from idle cache, and misses spikes between samples. `memprof dump --pid PID` names a running job's tensors, and `memprof run -- COMMAND` their lines."
        }
        ImportedFile::JobLog => {
            "A log has rounded totals, from the moments that it printed. It cannot show which lines and variables hold the memory, whether that is a leak, or which change would fit: the line that fails is often not the cause. `memprof run -- COMMAND` shows those."
        }
    }
}
