//! Creates a recording and appends to it.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use rusqlite::{Connection, OpenFlags};

use super::chunk;
use super::format::{APPLICATION_ID, FORMAT_VERSION, SCHEMA, connect};
use super::row::{self, Kind};
use super::state::{Mark, State};
use super::write_order::WriteOrder;
use crate::model::Event;

pub struct Writer {
    database: Connection,
    /// This field follows `database`, which must be dropped first.
    #[cfg_attr(not(test), expect(dead_code, reason = "it is only held"))]
    pub(super) write_order: WriteOrder,
    file: File,
    path: PathBuf,
    /// What the file holds.
    mark: Mark,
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
            Ok((write_order, database)) => Ok(Self {
                database,
                write_order,
                file,
                path: path.to_owned(),
                mark: Mark::default(),
            }),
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
             {SCHEMA}"
        ))?;
        State::write(&database, Mark::default(), false)?;
        database.execute_batch("COMMIT")?;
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
        if events.is_empty() {
            return Ok(());
        }
        let transaction = self.database.transaction()?;
        let mut mark = self.mark;
        for events in events.chunks(chunk::MAX_EVENTS) {
            let mut chunk_start = None;
            for event in events {
                if let Some(fact) = event.as_fact() {
                    let (columns, json) = row::encode_fact(event, fact)?;
                    Kind::Facts.insert(&transaction, mark, &columns, json.as_bytes())?;
                    mark.facts += 1;
                } else {
                    chunk_start.get_or_insert((mark, event.time));
                }
                mark.events += 1;
                mark.time = mark.time.max(event.time);
            }
            if let Some((start, time)) = chunk_start {
                let columns = [time as i64, mark.frequent() - start.frequent()];
                Kind::Chunks.insert(&transaction, start, &columns, &chunk::encode(events)?)?;
            }
        }
        State::write(&transaction, mark, false)?;
        transaction.commit()?;
        self.mark = mark;
        Ok(())
    }

    /// Marks the file as complete.
    pub fn close(self) -> Result<()> {
        State::write(&self.database, self.mark, true)?;
        Ok(self.file.sync_all()?)
    }
}
