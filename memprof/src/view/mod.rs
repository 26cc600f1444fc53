//! Text for people.

mod breakdown;
mod compare;
mod dump;
mod findings;
pub mod format;
mod holders;
mod info;
mod jobs;
pub mod plot;
mod report;
mod status;
pub mod top;

pub use compare::comparison;
pub use dump::dump;
pub use findings::{basics, findings, leak_verdict};
pub use info::info;
pub use report::{TIMELINE_COLUMNS, report};
pub use status::{StatusLine, status_text};
