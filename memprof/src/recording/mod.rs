//! The `.memprof` file: one SQLite database that holds a stream of events.
//!
//! Rare events are rows of JSON, and the rest go into compressed chunks. Rows are only ever
//! appended, new pages first, and there is no journal beside the file. So a kill loses at most the
//! last write. Every row has a checksum, and the state says how many events were written.

mod backlog;
pub(crate) mod chunk;
mod damage;
pub(crate) mod fields;
mod format;
mod header;
mod reader;
mod recorder;
mod replay;
mod row;
mod source;
mod state;
mod table;
mod write_order;
mod writer;

pub use self::format::EXTENSION;
pub use self::header::is_recording;
pub(crate) use self::header::may_be_recording;
pub(crate) use self::reader::first_event;
pub use self::reader::{event_count, read, recover, recover_with_requests};
pub use self::recorder::Recorder;
pub use self::writer::Writer;
#[doc(hidden)]
pub use crate::compat::recording::*;

#[cfg(test)]
mod tests;
