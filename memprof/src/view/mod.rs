//! Text for people.

pub mod format;
mod holders;
mod info;
mod report;
mod status;

pub use info::info;
pub use report::{TIMELINE_COLUMNS, report};
pub use status::{StatusLine, status_text};
