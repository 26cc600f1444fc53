//! What a recording cannot show. No data is not the same as no risk.

use super::rows::DeviceView;
use crate::ledger::{Ledger, Trend};
use crate::model::{Level, Nanos};

/// Fewer points than this cannot show a steady rise.
const FEWEST_POINTS: usize = 6;
/// A figure that held still for this long is known not to have grown.
const LONG_CALM: Nanos = 3_000_000_000;

/// Whether growth would have been seen.
pub(super) fn has_history(rows: &[DeviceView]) -> bool {
    let is_long = |trend: &Trend| trend.points().len() >= FEWEST_POINTS;
    rows.iter().any(|row| {
        let is_measured = row.allocated_bytes().gauge().is_some() || row.used().gauge().is_some();
        let watched = row.ledger.end_of(row.process) - row.process.first_seen;
        let allocations = row.tables().iter().map(|table| table.attribution.allocations).max();
        is_long(&row.account.pool.trend)
            || allocations >= Some(50)
            || (is_measured && watched >= LONG_CALM)
    })
}

pub(super) fn list(ledger: &Ledger, rows: &[DeviceView]) -> Vec<&'static str> {
    let is_measured = rows
        .iter()
        .any(|row| row.allocated_bytes().gauge().is_some() || row.used().gauge().is_some());
    if !is_measured && rows.iter().all(|row| row.process.regions.is_empty()) {
        return vec!["No process's memory was measured, so nothing can be concluded."];
    }
    let has_pool = rows.iter().any(|row| row.account.pool.is_known());
    let is_imported = ledger.is_imported();
    let caveats = [
        (!has_history(rows), "It is too short to show a leak or growth."),
        (
            !ledger.closed,
            "It is cut off: what came after, an out-of-memory error included, is not known.",
        ),
        (
            ledger.lost_events() > 0,
            "Events were lost, so a spike or a failure may be missing, and a block may have the wrong line.",
        ),
        (
            is_imported,
            "An imported file has only samples: it names no line, and a spike between two is not in it.",
        ),
        (
            ledger.level() == Level::Counters && ledger.duration > 0 && !is_imported,
            "Level counters names no line, and sees no failure outside PyTorch's pool.",
        ),
        (
            ledger.level() == Level::Driver && has_pool,
            "Level driver does not name the lines that hold tensors.",
        ),
    ];
    caveats.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
}
