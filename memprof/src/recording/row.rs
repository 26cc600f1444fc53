//! The rows of the `facts` and `chunks` tables, and their checks.

use rusqlite::types::ValueRef;
use rusqlite::{Connection, params_from_iter};

use super::format::{MAX_ROW_BYTES, checksum};
use super::state::Mark;
use crate::model::{Event, Extension, Fact, LossReason, Nanos, ProcessId};

/// The most that a row holds besides its text or blob.
const MAX_ROW_OVERHEAD_BYTES: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Facts,
    Chunks,
}

pub struct Row {
    pub position: i64,
    /// With `position`, this shows how many events of each kind should come before the row. Format
    /// 1 does not have it.
    pub facts_before: Option<i64>,
    pub time: Nanos,
    /// How many events the row holds.
    pub events: i64,
    process: ProcessId,
    thread: u32,
    /// A fact's JSON, or a chunk.
    pub payload: Vec<u8>,
}

impl Kind {
    /// `columns` are those between the position and the payload.
    pub fn insert(
        self,
        database: &Connection,
        at: Mark,
        columns: &[i64],
        payload: &[u8],
    ) -> rusqlite::Result<()> {
        let (statement, value) = match self {
            Self::Facts => {
                ("INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?, ?)", ValueRef::Text(payload))
            }
            Self::Chunks => {
                ("INSERT INTO chunks VALUES (?, ?, ?, ?, ?, ?)", ValueRef::Blob(payload))
            }
        };
        let sum = checksum(&[&[at.events], columns, &[at.facts]].concat(), payload);
        let values = [&at.events].into_iter().chain(columns).map(|&it| ValueRef::Integer(it));
        let values = values.chain([value, ValueRef::Integer(at.facts), ValueRef::Integer(sum)]);
        database.prepare_cached(statement)?.execute(params_from_iter(values)).map(drop)
    }

    /// The query for the rows from a position on. It names `rowid`, which is `position` in an intact
    /// schema, because a damaged one would make SQLite sort the whole table.
    pub fn query(self, has_checksums: bool) -> String {
        let (table, columns) = match self {
            Self::Facts => ("facts", "process, thread, fact"),
            Self::Chunks => ("chunks", "events, data"),
        };
        let checks = if has_checksums { ", facts_before, checksum" } else { "" };
        format!(
            "SELECT rowid, time_ns, {columns}{checks} FROM {table} WHERE rowid >= ? ORDER BY rowid"
        )
    }

    /// The column of [`Self::query`] that has the payload. Those before it are integers.
    pub fn payload_column(self) -> usize {
        match self {
            Self::Facts => 4,
            Self::Chunks => 3,
        }
    }

    /// Returns `None` if the row fails its checks.
    pub fn check(self, stored: &rusqlite::Row, has_checksums: bool) -> Option<Row> {
        let integer = |column| stored.get_ref(column).ok()?.as_i64().ok();
        let count = self.payload_column();
        let payload = stored.get_ref(count).ok()?.as_bytes().ok()?;
        let mut integers = [0; 5];
        for (column, value) in integers[..count].iter_mut().enumerate() {
            *value = integer(column)?;
        }
        if has_checksums {
            integers[count] = integer(count + 1)?;
            if integer(count + 2)? != checksum(&integers[..=count], payload) {
                return None;
            }
        }
        let (events, process, thread) = match self {
            Self::Facts => (1, ProcessId(integers[2] as u64), integers[3].try_into().ok()?),
            Self::Chunks => (integers[2], ProcessId::NODE, 0),
        };
        Some(Row {
            position: integers[0],
            facts_before: has_checksums.then_some(integers[count]),
            time: integers[1] as u64,
            events,
            process,
            thread,
            payload: payload.to_vec(),
        })
    }

    /// How many of the events before `mark` belong in this table.
    pub fn count_before(self, mark: Mark) -> i64 {
        match self {
            Self::Facts => mark.facts,
            Self::Chunks => mark.frequent(),
        }
    }
}

impl Row {
    /// Where the row starts, if the format says.
    pub fn mark(&self) -> Option<Mark> {
        Some(Mark { events: self.position, facts: self.facts_before?, time: self.time })
    }

    /// Returns `None` if the JSON is not that of a known fact or extension.
    pub fn to_fact(&self) -> Option<Event> {
        let json = str::from_utf8(&self.payload).ok()?;
        let extension = |_| serde_json::from_str::<Extension>(json).map(Fact::from);
        let fact = serde_json::from_str(json).or_else(extension).ok()?;
        Some(Event { thread: self.thread, ..Event::fact(self.time, self.process, fact) })
    }
}

/// Returns the columns and the JSON to store. A fact that is too large to be read back becomes a
/// lost event.
pub fn encode_fact(event: &Event, fact: &Fact) -> serde_json::Result<([i64; 3], String)> {
    let json = match Extension::of(fact) {
        Some(extension) => serde_json::to_string(&extension)?,
        None => serde_json::to_string(fact)?,
    };
    if json.len() + MAX_ROW_OVERHEAD_BYTES > MAX_ROW_BYTES as usize {
        let lost = Fact::Lost { reason: LossReason::NotWritten, count: 1 };
        return encode_fact(&Event::fact(event.time, ProcessId::NODE, lost.clone()), &lost);
    }
    Ok(([event.time as i64, event.process.0 as i64, event.thread.into()], json))
}
