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
mod process;
mod report;
mod status;
pub mod top;

pub use compare::comparison;
pub use dump::dump;
pub use findings::{basics, findings, leak_verdict};
pub use info::info;
pub use process::TIMELINE_COLUMNS;
pub use report::report;
pub use status::{StatusLine, status_text};
