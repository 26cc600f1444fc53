//! Converts the ledger's units to those of the JSON.

use crate::model::Nanos;

pub fn seconds(time: Nanos) -> f64 {
    time as f64 / 1e9
}
