//! Which one thing a failure is blamed on.

use serde::Serialize;

use super::PostMortem;
use crate::analysis::DeviceName;
use crate::analysis::device_view::DeviceView;
use crate::ledger::{Failure, OomEvent};
use crate::model::{Library, total};

/// More than any context takes.
const LARGEST_CONTEXT: u64 = 768 << 20;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    LiveTensors,
    Fragmentation,
    CachedByFramework,
    OutsideFramework,
    OtherProcess,
    OversizedRequest,
    MemoryLimit,
}

/// With the bytes that are to blame.
pub(super) fn cause(row: &DeviceView, incident: &OomEvent, facts: &PostMortem) -> (Cause, u64) {
    let (asked, idle) = (facts.requested_bytes.unwrap_or(0), facts.idle_cache_bytes.unwrap_or(0));
    let has_framework = incident.allocated.is_some();
    let live = incident.allocated.unwrap_or(incident.library_bytes);
    if facts.total_bytes.is_some_and(|all| asked > all) {
        return (Cause::OversizedRequest, 0);
    }
    let is_library = matches!(incident.request.failure, Failure::Call(_));
    let has_not_asked = incident.request.failure == Failure::Framework { asked_driver: false };
    if row.name == DeviceName::Cpu || has_not_asked && row.has(Library::is_gpu_api) {
        // A pool that has taken most of the device at the start is at its limit by design.
        let is_bfc = !row.account.pool.states_totals;
        return if is_bfc && idle >= asked.max(live / 8) {
            (Cause::Fragmentation, idle)
        } else if is_bfc && row.share(total([live, idle])) >= 0.7 {
            (Cause::LiveTensors, live)
        } else {
            (Cause::MemoryLimit, 0)
        };
    }

    let outside = total([
        if has_framework { incident.library_bytes } else { 0 },
        incident.unattributed.saturating_sub(LARGEST_CONTEXT),
    ]);
    let others = total(facts.other_processes.iter().filter_map(|other| other.used_bytes));
    let shortfall = asked.saturating_sub(facts.free_bytes.unwrap_or(0)).max(1);
    if is_library && idle >= shortfall && row.share(idle) >= 0.05 {
        return (Cause::CachedByFramework, idle);
    }
    let suspects = [
        (if is_library { Cause::CachedByFramework } else { Cause::Fragmentation }, idle),
        (Cause::OutsideFramework, if has_framework { outside } else { 0 }),
        (Cause::OtherProcess, others),
    ];
    // To be blamed, it must be large, and the request would have had to fit without it.
    let is_guilty = |&(_, bytes): &(Cause, u64)| {
        row.share(bytes) >= 0.1
            && bytes >= live / 3
            && (bytes >= shortfall || bytes > live.max(asked))
    };
    suspects
        .into_iter()
        .filter(is_guilty)
        .max_by_key(|it| it.1)
        .unwrap_or((Cause::LiveTensors, live))
}
