//! Text for people.

mod breakdown;
mod dump;
pub mod format;
mod holders;
mod info;
mod report;
mod status;

pub use dump::dump;
pub use info::info;
pub use report::{TIMELINE_COLUMNS, report};
pub use status::{StatusLine, status_text};
