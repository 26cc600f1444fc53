//! A recording that is open for reading: its format, its state, and whether it still grows.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use rusqlite::limits::Limit;
use rusqlite::{Connection, OpenFlags};

use super::damage::unreadable;
use super::format::{FORMAT_VERSION, MAX_ROW_BYTES, connect};
use super::header::Header;
use super::state::State;

/// A file that changed this recently may be in the middle of a commit.
const RECENT: Duration = Duration::from_secs(5);
/// The waits between retries double from 1 ms, so this many take half a second.
const MAX_RETRIES: u32 = 9;
/// After this many reads that no retry helped, the file is damaged and waiting would only add up.
const MAX_FAILED_WAITS: u32 = 2;

pub struct Source<'a> {
    path: &'a Path,
    /// The file's size and modification time when it was opened.
    bytes: u64,
    modified: Option<SystemTime>,
    failed_waits: Cell<u32>,
    /// False for format 1.
    pub has_checksums: bool,
    /// `None` if it is damaged.
    pub state: Option<State>,
    pub is_header_intact: bool,
    /// The file is longer than its header says, as it is when a commit was cut off.
    pub has_torn_commit: bool,
}

impl<'a> Source<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let header = Header::of_recording(path)?;
        let metadata = fs::metadata(path)?;
        let mut source = Self {
            path,
            bytes: metadata.len(),
            modified: metadata.modified().ok(),
            failed_waits: Cell::new(0),
            has_checksums: true,
            state: None,
            is_header_intact: true,
            has_torn_commit: metadata.len() > header.file_bytes(),
        };
        let mut found = source.read_state();
        if !matches!(found, Ok((_, Some(_)))) {
            source.retry(|| {
                found = source.read_state();
                matches!(found, Ok((_, Some(_))))
            });
        }
        // The header's version has no checksum, so the tables overrule it.
        let version = header.format_version();
        if version > FORMAT_VERSION && !matches!(found, Ok((1, _) | (_, Some(_)))) {
            bail!(
                "{} has format {version}, from a newer memprof; this one ({}) reads up to format {FORMAT_VERSION}. \
                 Upgrade memprof to open it",
                path.display(),
                env!("CARGO_PKG_VERSION")
            );
        }
        let (format, state) = found.map_err(|cause| unreadable(path, cause))?;
        source.is_header_intact = header.is_recording() && version == format;
        Ok(Self { has_checksums: format > 1, state, ..source })
    }

    /// Returns the format that the tables have, and the state if it is intact.
    fn read_state(&self) -> Result<(i32, Option<State>)> {
        let database = self.connect()?;
        let columns = |table: &str| {
            database.prepare(&format!("SELECT * FROM {table}")).map_or(0, |it| it.column_count())
        };
        Ok(if (columns("state"), columns("facts")) == (1, 5) {
            (1, State::read_format_1(&database))
        } else {
            (FORMAT_VERSION, State::read(&database))
        })
    }

    pub fn connect(&self) -> Result<Connection> {
        // One thread uses the connection, and SQLite's mutex would be taken for every column.
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let database = connect(self.path, flags)?;
        database.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_ROW_BYTES)?;
        // `writable_schema` lets SQLite open a file that is shorter than its header says. The cache's
        // size would otherwise come from the header.
        database.execute_batch(
            "PRAGMA writable_schema = ON; PRAGMA cell_size_check = ON; PRAGMA trusted_schema = OFF;
             PRAGMA cache_size = -2000",
        )?;
        // A view in a table's place could run forever.
        let views = "SELECT count(*) FROM sqlite_schema WHERE type = 'view' AND name IN ('state', 'facts', 'chunks')";
        let views: i64 = database.query_row(views, [], |row| row.get(0))?;
        ensure!(views == 0, "a table is missing");
        Ok(database)
    }

    pub fn bytes(&self) -> u64 {
        fs::metadata(self.path).map_or(self.bytes, |now| now.len())
    }

    pub fn is_closed(&self) -> bool {
        self.state.is_some_and(|state| state.closed_at.is_some())
    }

    /// Whether the file was written to since it was opened.
    pub fn has_changed(&self) -> bool {
        fs::metadata(self.path)
            .is_ok_and(|now| (now.len(), now.modified().ok()) != (self.bytes, self.modified))
    }

    /// Repeats a failed read while a writer may be the cause: without locks, a read can mix pages
    /// from before and after a commit. Returns whether `attempt` succeeded.
    pub fn retry(&self, mut attempt: impl FnMut() -> bool) -> bool {
        if attempt() {
            return true;
        }
        let age = |time: SystemTime| time.elapsed().unwrap_or_else(|ahead| ahead.duration());
        let is_recent = self.modified.is_some_and(|time| age(time) < RECENT);
        if self.is_closed()
            || self.failed_waits.get() >= MAX_FAILED_WAITS
            || !(is_recent || self.has_changed())
        {
            return false;
        }
        let has_succeeded = (0..MAX_RETRIES).any(|retry| {
            thread::sleep(Duration::from_millis(1 << retry));
            attempt()
        });
        self.failed_waits.update(|count| count + u32::from(!has_succeeded));
        has_succeeded
    }
}
