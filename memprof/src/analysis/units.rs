//! Converts the ledger's units to those of the JSON.

use crate::model::Nanos;

pub fn seconds(time: Nanos) -> f64 {
    time as f64 / 1e9
}

/// Undoes [`seconds`], exactly for the first weeks of a trace.
pub(super) fn nanos(seconds: f64) -> Nanos {
    (seconds * 1e9).round() as Nanos
}
