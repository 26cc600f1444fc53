//! The least ledger that `whatif` needs, which takes a fraction of the time of a whole one.

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::job::Play;
use crate::ledger::Ledger;
use crate::model::{Device, EventKind, PoolTotals, ProcessId};

/// A ledger with the right peaks, reserved bytes and ends of processes, but not the right blocks.
/// Of a pool that reports its totals, it has only the events that change one of those.
pub fn outline(play: &Play) -> Result<Ledger> {
    let mut ledger = Ledger::default();
    // Each pool's peak of allocated, and its reserved bytes.
    let mut pools: FxHashMap<(ProcessId, Device), PoolTotals> = FxHashMap::default();
    play(&mut |event| {
        if let EventKind::Alloc { device, totals: Some(now), .. }
        | EventKind::Free { device, totals: Some(now), .. } = event.kind
        {
            let known = pools
                .entry((event.process, device))
                .or_insert(PoolTotals { allocated: 0, reserved: 0 });
            let updated = PoolTotals { allocated: known.allocated.max(now.allocated), ..now };
            // An allocation after the first sign of a teardown shows that the job goes on.
            let may_be_ending =
                || ledger.process(event.process).is_some_and(|it| it.has_torn_down());
            if std::mem::replace(known, updated) == updated && !may_be_ending() {
                return;
            }
        }
        ledger.apply(event);
    })?;
    Ok(ledger)
}
