//! What the reader and the writer share: the file's identity, its schema, its checksum, and how
//! it is opened.

use std::fmt::Write as _;
use std::path::Path;

use rusqlite::{Connection, OpenFlags};

pub const EXTENSION: &str = "memprof";
/// "MPRF".
pub const APPLICATION_ID: i32 = 0x4d50_5246;
pub const FORMAT_VERSION: i32 = 2;
/// A larger row is damaged. The largest real ones are block tables, at about 60 bytes a block.
pub const MAX_ROW_BYTES: i32 = 256 << 20;

/// `state` comes first, so that it has the page that `write_order` writes last.
pub const SCHEMA: &str = "
    CREATE TABLE state (
        closed_at_position INTEGER,
        format INTEGER NOT NULL,
        events INTEGER NOT NULL,
        facts INTEGER NOT NULL,
        time_ns INTEGER NOT NULL,
        checksum INTEGER NOT NULL
    );
    CREATE TABLE facts (
        position INTEGER PRIMARY KEY,
        time_ns INTEGER NOT NULL,
        process INTEGER NOT NULL,
        thread INTEGER NOT NULL,
        fact TEXT NOT NULL,
        facts_before INTEGER NOT NULL,
        checksum INTEGER NOT NULL
    );
    CREATE TABLE chunks (
        position INTEGER PRIMARY KEY,
        time_ns INTEGER NOT NULL,
        events INTEGER NOT NULL,
        data BLOB NOT NULL,
        facts_before INTEGER NOT NULL,
        checksum INTEGER NOT NULL
    );";

/// The CRC-32 of a row: its integers as 8 little-endian bytes each, and then its text or blob.
pub fn checksum(integers: &[i64], payload: &[u8]) -> i64 {
    let mut hasher = crc32fast::Hasher::new();
    integers.iter().for_each(|integer| hasher.update(&integer.to_le_bytes()));
    hasher.update(payload);
    hasher.finalize().into()
}

/// Opens without locks: cluster file systems often lack them, and no reader may stall the writer.
pub fn connect(path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
    // Windows opens a path of over 260 characters only in its canonical form, `\\?\C:\...`.
    let canonical = cfg!(windows).then(|| path.canonicalize().ok()).flatten();
    let path = canonical.as_deref().unwrap_or(path);
    let mut uri = String::from("file:");
    for &byte in path.as_os_str().as_encoded_bytes() {
        let _ = write!(uri, "%{byte:02X}");
    }
    Connection::open_with_flags(uri + "?nolock=1", flags | OpenFlags::SQLITE_OPEN_URI)
}
