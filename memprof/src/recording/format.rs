//! What the reader and the writer share: the file's identity, its schema, and how it is opened.

use std::fmt::Write as _;
use std::path::Path;

use rusqlite::{Connection, OpenFlags};

/// "MPRF".
pub const APPLICATION_ID: i32 = 0x4d50_5246;
pub const FORMAT_VERSION: i32 = 1;

pub const SCHEMA: &str = "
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
pub fn connect(path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
    let mut uri = String::from("file:");
    for &byte in path.as_os_str().as_encoded_bytes() {
        let _ = write!(uri, "%{byte:02X}");
    }
    Connection::open_with_flags(uri + "?nolock=1", flags | OpenFlags::SQLITE_OPEN_URI)
}
