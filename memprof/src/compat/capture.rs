//! Former names in [`crate::capture`].

#[deprecated = "call `Capture::collector_died` instead of comparing notes"]
pub const COLLECTOR_DIED: &str = crate::capture::COLLECTOR_DIED_NOTE;
