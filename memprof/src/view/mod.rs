//! Text for people.

mod breakdown;
mod compare;
mod dump;
mod findings;
pub mod format;
mod holders;
mod info;
mod report;
mod status;

pub use compare::comparison;
pub use dump::dump;
pub use findings::{findings, leak_verdict};
pub use info::info;
pub use report::{TIMELINE_COLUMNS, report};
pub use status::{StatusLine, status_text};
