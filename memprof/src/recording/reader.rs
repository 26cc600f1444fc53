//! Replays a recording.

use std::fs::File;
use std::io::{self, ErrorKind, Read as _};
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use rusqlite::{Connection, OpenFlags, Rows};

use super::chunk;
use super::format::{APPLICATION_ID, FORMAT_VERSION, connect};
use crate::model::{Event, EventKind, ProcessId};

const BATCH_EVENTS: usize = 2048;
const MAX_QUEUED_BATCHES: usize = 48;

// SQLite's database header. Its numbers are big-endian.
const HEADER_BYTES: u64 = 100;
const HEADER_MAGIC: &[u8] = b"SQLite format 3\0";
/// `PRAGMA user_version`, which holds the format version.
const USER_VERSION_OFFSET: usize = 60;
/// `PRAGMA application_id`.
const APPLICATION_ID_OFFSET: usize = 68;

/// Gives each event to `sink`, in order, in bounded memory.
///
/// A recording that was never closed ends where it can no longer be read. In a closed recording, an
/// unreadable part is damage, and an error.
pub fn read(path: &Path, mut sink: impl FnMut(&Event)) -> Result<()> {
    check_header(path)?;
    let damaged = |cause: anyhow::Error| {
        anyhow!(
            "{} is damaged ({cause}). If it is a copy, copy the original again; otherwise record again",
            path.display()
        )
    };
    let (database, closed_at) = open(path).map_err(damaged)?;
    let mut position = 0;
    // Decoding takes a third of the time, so it has a core of its own.
    let (sender, batches) = mpsc::sync_channel(MAX_QUEUED_BATCHES);
    let outcome = thread::scope(|scope| {
        let decoder = scope.spawn(move || replay_in_batches(&database, &sender));
        for batch in batches {
            position += batch.len() as i64;
            batch.iter().for_each(&mut sink);
        }
        decoder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    match closed_at {
        None if position > 0 => Ok(()),
        None => {
            outcome.map_err(damaged)?;
            bail!(
                "{} holds no events: memprof was stopped before it wrote any. Record again",
                path.display()
            )
        }
        Some(expected) => {
            outcome.map_err(damaged)?;
            ensure!(
                position == expected,
                damaged(anyhow!("it holds {position} of its {expected} events"))
            );
            Ok(())
        }
    }
}

/// The number of events in a recording, which is an estimate if it was never closed.
pub fn event_count(path: &Path) -> Option<u64> {
    let (database, closed_at) = open(Some(path).filter(|path| is_recording(path))?).ok()?;
    let last = || database.query_row("SELECT max(position) FROM chunks", [], |row| row.get(0)).ok();
    closed_at.or_else(last)?.try_into().ok()
}

/// Whether `path` is a recording of any format version, complete or not.
pub fn is_recording(path: &Path) -> bool {
    path.is_file() && read_header(path).is_ok_and(|header| format_version(&header).is_some())
}

fn read_header(path: &Path) -> io::Result<Vec<u8>> {
    let mut header = Vec::new();
    File::open(path)?.take(HEADER_BYTES).read_to_end(&mut header)?;
    Ok(header)
}

/// Returns `None` if this is not the SQLite header of a recording.
fn format_version(header: &[u8]) -> Option<i32> {
    let word = |offset: usize| Some(i32::from_be_bytes(*header.get(offset..)?.first_chunk()?));
    word(USER_VERSION_OFFSET).filter(|_| {
        header.starts_with(HEADER_MAGIC) && word(APPLICATION_ID_OFFSET) == Some(APPLICATION_ID)
    })
}

/// Gives each kind of wrong file its own message.
fn check_header(path: &Path) -> Result<()> {
    let name = path.display();
    const EXPECTED_INPUT: &str = "Give a .memprof file made by `memprof run` or `memprof track`";
    let header = read_header(path).map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => {
                "A recording is private to whoever made it: ask them for a copy, or use sudo"
            }
            _ => EXPECTED_INPUT,
        };
        anyhow!("cannot read {name}: {error}. {fix}")
    })?;
    ensure!(
        !header.is_empty(),
        "{name} is empty. If it is a copy, copy the original again; otherwise record again"
    );
    let version = format_version(&header)
        .with_context(|| format!("{name} is not a memprof recording. {EXPECTED_INPUT}"))?;
    ensure!(path.is_file(), "{name} is not a regular file. Save the recording to one first");
    ensure!(
        version <= FORMAT_VERSION,
        "{name} has format {version}, from a newer memprof; this one ({}) reads up to format {FORMAT_VERSION}. \
         Upgrade memprof to open it",
        env!("CARGO_PKG_VERSION")
    );
    Ok(())
}

fn open(path: &Path) -> Result<(Connection, Option<i64>)> {
    let database = connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    // `writable_schema` lets SQLite open a file that is shorter than its header says.
    database.execute_batch(
        "PRAGMA writable_schema = ON; PRAGMA cell_size_check = ON; PRAGMA trusted_schema = OFF",
    )?;
    // A view in a table's place could run forever.
    let views = "SELECT count(*) FROM sqlite_schema WHERE type = 'view' AND name IN ('state', 'facts', 'chunks')";
    ensure!(database.query_row(views, [], |row| row.get::<_, i64>(0))? == 0, "a table is missing");
    let closed_at =
        database.query_row("SELECT closed_at_position FROM state", [], |row| row.get(0))?;
    Ok((database, closed_at))
}

fn replay_in_batches(database: &Connection, sender: &SyncSender<Vec<Event>>) -> Result<()> {
    let mut batch = Vec::new();
    let outcome = replay(database, |event| {
        batch.push(event);
        if batch.len() == BATCH_EVENTS {
            let _ = sender.send(std::mem::replace(&mut batch, Vec::with_capacity(BATCH_EVENTS)));
        }
    });
    let _ = sender.send(batch);
    outcome
}

/// Merges the two tables: facts know their positions, and the chunks' events fill the gaps.
fn replay(database: &Connection, sink: impl FnMut(Event)) -> Result<()> {
    let mut facts = database
        .prepare("SELECT position, time_ns, process, thread, fact FROM facts ORDER BY position")?;
    let mut chunks = database.prepare("SELECT position, data FROM chunks ORDER BY position")?;
    let (mut facts, mut chunks) = (facts.query([])?, chunks.query([])?);

    let mut merger = Merger { next_fact: read_fact(&mut facts), facts, position: 0, sink };
    merger.replay_due_facts();
    while let Some(row) = chunks.next()? {
        let position = merger.position;
        ensure!(row.get::<_, i64>(0)? == position, "events are missing after the first {position}");
        chunk::decode(row.get_ref(1)?.as_blob()?, |event| merger.replay(event))
            .context("a chunk of events fails its checksum")?;
    }
    merger.next_fact.map(drop)
}

struct Merger<'a, Sink> {
    facts: Rows<'a>,
    next_fact: Result<Option<(i64, Event)>>,
    position: i64,
    sink: Sink,
}

impl<Sink: FnMut(Event)> Merger<'_, Sink> {
    #[inline]
    fn replay(&mut self, event: Event) {
        (self.sink)(event);
        self.position += 1;
        self.replay_due_facts();
    }

    #[inline]
    fn replay_due_facts(&mut self) {
        while let Ok(Some((at, fact))) = &self.next_fact
            && *at == self.position
        {
            (self.sink)(fact.clone());
            self.position += 1;
            self.next_fact = read_fact(&mut self.facts);
        }
    }
}

fn read_fact(rows: &mut Rows) -> Result<Option<(i64, Event)>> {
    let Some(row) = rows.next()? else { return Ok(None) };
    let event = Event {
        time: row.get::<_, i64>(1)? as u64,
        process: ProcessId(row.get::<_, i64>(2)? as u64),
        thread: row.get(3)?,
        stack: 0,
        kind: EventKind::Fact(serde_json::from_str(row.get_ref(4)?.as_str()?)?),
    };
    Ok(Some((row.get(0)?, event)))
}
