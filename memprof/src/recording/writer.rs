//! Creates a recording and appends to it.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use rusqlite::{Connection, OpenFlags, params};

use super::chunk;
use super::format::{APPLICATION_ID, FORMAT_VERSION, SCHEMA, connect};
use super::write_order::WriteOrder;
use crate::model::Event;

pub struct Writer {
    database: Connection,
    /// This field follows `database`, which must be dropped first.
    #[cfg_attr(not(test), expect(dead_code, reason = "it is only held"))]
    pub(super) write_order: WriteOrder,
    file: File,
    path: PathBuf,
    /// How many events the file holds.
    position: i64,
}

impl Writer {
    /// Creates a file that only its owner can read. Whatever is already at `path`, even a dangling
    /// link, is an error of kind [`io::ErrorKind::AlreadyExists`].
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        // Windows has no mode: there the file inherits its directory's access list.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create_new(true).open(path)?;
        match Self::initialize(path) {
            Ok((write_order, database)) => {
                Ok(Self { database, write_order, file, path: path.to_owned(), position: 0 })
            }
            Err(error) => {
                let _ = std::fs::remove_file(path);
                Err(io::Error::other(error))
            }
        }
    }

    fn initialize(path: &Path) -> Result<(WriteOrder, Connection)> {
        // SQLite refuses a link anywhere in the path, and only the last part could be planted.
        let absolute = std::path::absolute(path)?;
        let (dir, name) = absolute.parent().zip(absolute.file_name()).context("not a file name")?;
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NOFOLLOW;
        let database = connect(&dir.canonicalize()?.join(name), flags)?;
        database.execute_batch(&format!(
            "PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;
             BEGIN;
             PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};
             {SCHEMA}
             COMMIT;"
        ))?;
        Ok((WriteOrder::install(&database)?, database))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Writes all of `events` or none.
    pub fn append(&mut self, events: &[Event]) -> Result<()> {
        let transaction = self.database.transaction()?;
        let mut position = self.position;
        for events in events.chunks(chunk::MAX_EVENTS) {
            let mut frequent = events.len() as i64;
            for (position, event) in (position..).zip(events) {
                let Some(fact) = event.as_fact() else { continue };
                frequent -= 1;
                let json = serde_json::to_string(fact)?;
                transaction.prepare_cached("INSERT INTO facts VALUES (?, ?, ?, ?, ?)")?.execute(
                    params![
                        position,
                        event.time as i64,
                        event.process.0 as i64,
                        event.thread,
                        json
                    ],
                )?;
            }
            if let Some(first) = events.iter().position(|event| event.as_fact().is_none()) {
                transaction.prepare_cached("INSERT INTO chunks VALUES (?, ?, ?, ?)")?.execute(
                    params![
                        position + first as i64,
                        events[first].time as i64,
                        frequent,
                        chunk::encode(events)?
                    ],
                )?;
            }
            position += events.len() as i64;
        }
        transaction.commit()?;
        self.position = position;
        Ok(())
    }

    /// Marks the file as complete, so that a reader can tell damage from a kill.
    pub fn close(self) -> Result<()> {
        self.database.execute("UPDATE state SET closed_at_position = ?", [self.position])?;
        Ok(self.file.sync_all()?)
    }
}
