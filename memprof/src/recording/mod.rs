//! The `.memprof` file: one SQLite database that holds a stream of events.
//!
//! Rare events are rows of JSON, and the rest go into compressed chunks. Rows are only ever
//! appended, new pages first, and there is no journal beside the file. So a kill loses at most the
//! last write.

pub(crate) mod chunk;
mod fields;
mod format;
mod reader;
mod recorder;
mod write_order;
mod writer;

pub use self::reader::{event_count, is_recording, read};
pub use self::recorder::Recorder;
pub use self::writer::Writer;
#[doc(hidden)]
pub use crate::compat::recording::*;

pub const EXTENSION: &str = "memprof";

#[cfg(test)]
mod tests;
