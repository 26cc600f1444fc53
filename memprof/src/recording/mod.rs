//! The `.memprof` file: one SQLite database that holds a stream of events.
//!
//! Rare events are rows of JSON, and the rest go into compressed chunks. Rows are only ever
//! appended, new pages first, and there is no journal beside the file. So a kill loses at most the
//! last write.

mod checkpoint;
pub(crate) mod chunk;
mod fields;
mod reader;
mod recorder;
mod write_order;
mod writer;

use std::fmt::Write as _;
use std::path::Path;

use rusqlite::{Connection, OpenFlags};

pub use self::checkpoint::Checkpoint;
pub use self::reader::{event_count, is_recording, read};
pub use self::recorder::Recorder;
pub use self::writer::Writer;
#[doc(hidden)]
pub use crate::compat::recording::*;

pub const EXTENSION: &str = "memprof";

/// "MPRF".
const APPLICATION_ID: i32 = 0x4d50_5246;
const FORMAT_VERSION: i32 = 1;

const SCHEMA: &str = "
    CREATE TABLE state (closed_at_position INTEGER);
    INSERT INTO state VALUES (NULL);
    CREATE TABLE facts (
        position INTEGER PRIMARY KEY,
        time_ns INTEGER NOT NULL,
        process INTEGER NOT NULL,
        thread INTEGER NOT NULL,
        fact TEXT NOT NULL
    );
    CREATE TABLE chunks (
        position INTEGER PRIMARY KEY,
        time_ns INTEGER NOT NULL,
        events INTEGER NOT NULL,
        data BLOB NOT NULL
    );";

/// Opens without locks: cluster file systems often lack them, and no reader may stall the writer.
fn connect(path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
    let mut uri = String::from("file:");
    for &byte in path.as_os_str().as_encoded_bytes() {
        let _ = write!(uri, "%{byte:02X}");
    }
    Connection::open_with_flags(uri + "?nolock=1", flags | OpenFlags::SQLITE_OPEN_URI)
}

#[cfg(test)]
mod tests;
