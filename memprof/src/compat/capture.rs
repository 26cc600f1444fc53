//! Former names in [`crate::capture`].

#[deprecated = "call `Ledger::gaps` instead of comparing notes"]
pub const COLLECTOR_DIED: &str = crate::capture::COLLECTOR_DIED_NOTE;
