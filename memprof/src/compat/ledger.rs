//! Former names in [`crate::ledger`].

use crate::ledger::{Pool, TotalsSource};

#[deprecated = "renamed to `GpuSnapshots`"]
pub type Cards = crate::ledger::GpuSnapshots;

#[deprecated = "renamed to `TimeSeries`"]
pub type Gauge = crate::ledger::TimeSeries;

#[deprecated = "renamed to `AttributionKey`"]
pub use crate::ledger::AttributionKey as Holder;

#[deprecated = "renamed to `OomEvent`"]
pub type Incident = crate::ledger::OomEvent;

#[deprecated = "renamed to `SegmentBlocker`"]
pub type Pin = crate::ledger::SegmentBlocker;

#[deprecated = "renamed to `Log2Histogram`"]
pub type Spread = crate::ledger::Log2Histogram;

#[deprecated = "renamed to `AllocationCounter`"]
pub type Tally = crate::ledger::AllocationCounter;

// All of `Pool`'s fields were released as public, so another would break struct literals and
// patterns. The three released flags therefore store the enum, and only these two methods use them.
#[allow(deprecated)]
impl Pool {
    /// Where the pool's allocated and reserved totals come from.
    pub fn totals_source(&self) -> TotalsSource {
        match (self.is_reconciled, self.states_totals, self.is_polled) {
            (true, _, also_polled) => TotalsSource::Reconciled { also_polled },
            (false, true, also_polled) => TotalsSource::Reported { also_polled },
            (false, false, true) => TotalsSource::Polled,
            (false, false, false) => TotalsSource::Summed,
        }
    }

    pub(crate) fn update_totals_source(&mut self, next: impl FnOnce(TotalsSource) -> TotalsSource) {
        let source = next(self.totals_source());
        self.states_totals = source.is_reported();
        self.is_polled = source.is_polled();
        self.is_reconciled = source.is_reconciled();
    }
}
