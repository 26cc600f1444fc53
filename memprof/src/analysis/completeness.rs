//! Why a recording lacks events. Each reason is a caveat, and keeps a budget from passing.

use crate::ledger::{Ledger, Process};
use crate::model::{ExitStatus, Gap, Level, UNTRACED_ALLOCATIONS};

const NOT_CLOSED: Reason = Reason {
    caveat: "The recording is truncated, so later events are missing, including any OOM.",
    cause: "the recording was not closed. Wait for memprof to end, or record again",
};
const LOST: Reason = Reason {
    caveat: "Events were lost, so a spike or an OOM may be missing, and a block may have the wrong call site.",
    cause: "events were lost. The report says why; record again",
};
const DAMAGED: Reason = Reason {
    caveat: "The file is damaged, so any figure may be wrong, and a spike or an OOM may be missing.",
    cause: "the file is damaged. Copy the original again, or record again",
};
const COLLECTOR_DIED: Reason = Reason {
    caveat: "The collector died, so allocations are missing, figures from probes are stale, and an OOM may be missing.",
    cause: "the collector died. Record again",
};
const COLLECTOR_STALLED: Reason = Reason {
    caveat: "The collector had stopped answering, so the last allocations are missing, including any OOM.",
    cause: "the collector stopped answering. Record again",
};
const LATE_PROBES: Reason = Reason {
    caveat: "Some probes were attached late, so early allocations may be missing.",
    cause: "memprof stalled and attached probes late. Record again",
};
const PROBES_DETACHED: Reason = Reason {
    caveat: "A library changed on disk and lost its probes, so later allocations may be missing.",
    cause: "a library changed on disk while it was traced. Record again",
};
const UNPROBED: Reason = Reason {
    caveat: "A library could not be probed, so its allocations are missing, including any OOM.",
    cause: "a library could not be probed. The report says why",
};
const INHERITED: Reason = Reason {
    caveat: "Events were missed before this recording began, so what it starts with may be wrong.",
    cause: "events were missed before the recording began. Record again",
};
const FAILED_UNSEEN: Reason = Reason {
    caveat: "A process failed between two readings of its counters, so a last spike or an OOM may be missing.",
    cause: "a process failed between two readings of its counters. Record again with --level driver or tensor, and --sudo",
};
/// The most telling first: damage also counts as lost events.
const ALL: [Reason; 10] = [
    DAMAGED,
    COLLECTOR_DIED,
    COLLECTOR_STALLED,
    LOST,
    LATE_PROBES,
    PROBES_DETACHED,
    UNPROBED,
    INHERITED,
    FAILED_UNSEEN,
    NOT_CLOSED,
];

#[derive(Clone, Copy)]
struct Reason {
    caveat: &'static str,
    /// The cause and the fix, for an error.
    cause: &'static str,
}

pub(super) fn caveats(ledger: &Ledger) -> impl Iterator<Item = &'static str> {
    let of_gap = |gap| match gap {
        Gap::CollectorDied => COLLECTOR_DIED,
        Gap::CollectorStalled => COLLECTOR_STALLED,
        Gap::LateProbes => LATE_PROBES,
        Gap::ProbesDetached => PROBES_DETACHED,
        Gap::Damage => DAMAGED,
        Gap::Inherited => INHERITED,
    };
    let others = [
        (!ledger.closed).then_some(NOT_CLOSED),
        (ledger.lost_events() > 0).then_some(LOST),
        ledger.processes().iter().any(has_unprobed_library).then_some(UNPROBED),
        has_failed_unseen(ledger).then_some(FAILED_UNSEEN),
    ];
    others.into_iter().flatten().chain(ledger.gaps().map(of_gap)).map(|reason| reason.caveat)
}

fn has_unprobed_library(process: &Process) -> bool {
    process.notes.iter().any(|note| note.trim_end_matches('.').ends_with(UNTRACED_ALLOCATIONS))
}

/// Without probes, an OOM shows only if the allocator is read before the process is gone.
fn has_failed_unseen(ledger: &Ledger) -> bool {
    let has_oom = ledger.processes().iter().any(|process| process.oom_count() > 0);
    let is_unprobed = |process: &Process| ledger.level_of(process) == Level::Counters;
    let has_failed = |process: &Process| {
        let is_abnormal = process.exit_status().is_some_and(ExitStatus::is_failure);
        // A job can die before any reading has seen it on a GPU, or has found its framework.
        let is_job = || process.parent.and_then(|pid| ledger.process_with_pid(pid)).is_none();
        let may_use_gpu = process.framework.is_some() || !process.usage.gpus.is_empty();
        // A launcher fails with the process that it started, whose hooks would have shown an OOM.
        let is_job = || is_job() && !ledger.processes().iter().any(|it| !is_unprobed(it));
        is_unprobed(process)
            && is_abnormal
            && process.oom_count() == 0
            && (may_use_gpu || !has_oom && is_job())
    };
    ledger.processes().iter().any(has_failed)
}

/// Whether `caveat` is of events that were missed, and not of those that have yet to come.
pub fn is_loss(caveat: &&'static str) -> bool {
    *caveat != NOT_CLOSED.caveat && missing_events([caveat]).is_some()
}

/// Why events are missing and what to do about it, if one of `caveats` says that they are.
pub fn missing_events<'a>(
    caveats: impl IntoIterator<Item = &'a &'static str>,
) -> Option<&'static str> {
    let rank = |caveat: &&str| ALL.iter().position(|reason| reason.caveat == *caveat);
    caveats.into_iter().filter_map(rank).min().map(|rank| ALL[rank].cause)
}
