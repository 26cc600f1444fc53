//! Where a pool's allocated and reserved totals come from.

/// A pool starts as `Summed`, and never loses a source that it has gained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TotalsSource {
    /// memprof adds up the traced blocks, so a late attach or a lost event skews the totals.
    #[default]
    Summed,
    /// The allocator's counters are read from outside at intervals, and nothing between is seen.
    Polled,
    /// The framework reports its totals with each event, so they survive a late attach or a loss.
    Reported { also_polled: bool },
    /// As `Reported`, and a block table has corrected the live blocks, so every segment is known.
    Reconciled { also_polled: bool },
}

impl TotalsSource {
    /// Whether the framework reports its own totals, as PyTorch does and BFC does not.
    pub fn is_reported(self) -> bool {
        matches!(self, Self::Reported { .. } | Self::Reconciled { .. })
    }

    /// Whether the counters have been polled, whatever other source there is.
    pub fn is_polled(self) -> bool {
        match self {
            Self::Summed => false,
            Self::Polled => true,
            Self::Reported { also_polled } | Self::Reconciled { also_polled } => also_polled,
        }
    }

    pub fn is_reconciled(self) -> bool {
        matches!(self, Self::Reconciled { .. })
    }

    pub(super) fn after_poll(self) -> Self {
        match self {
            Self::Summed | Self::Polled => Self::Polled,
            Self::Reported { .. } => Self::Reported { also_polled: true },
            Self::Reconciled { .. } => Self::Reconciled { also_polled: true },
        }
    }

    pub(super) fn after_report(self) -> Self {
        if self.is_reported() { self } else { Self::Reported { also_polled: self.is_polled() } }
    }

    pub(super) fn after_reconcile(self) -> Self {
        Self::Reconciled { also_polled: self.is_polled() }
    }
}
