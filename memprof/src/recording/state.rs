//! The `state` table: how many events were written, and whether the recording was closed.

use rusqlite::{Connection, params};

use super::format::{FORMAT_VERSION, checksum};
use crate::model::Nanos;

/// A point in the stream, given by what comes before it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    pub events: i64,
    /// How many of the events are facts.
    pub facts: i64,
    /// The latest time among the events.
    pub time: Nanos,
}

impl Mark {
    pub fn frequent(self) -> i64 {
        self.events.saturating_sub(self.facts)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct State {
    pub closed_at: Option<i64>,
    /// The high-water mark: the end of the last whole commit. Format 1 has none.
    pub end: Option<Mark>,
}

impl State {
    pub fn write(database: &Connection, end: Mark, is_closed: bool) -> rusqlite::Result<()> {
        let (Mark { events, facts, .. }, time) = (end, end.time as i64);
        let closed_at = is_closed.then_some(events);
        let sum = sum(closed_at, [FORMAT_VERSION.into(), events, facts, time]);
        let mut replace = database.prepare_cached(
            "REPLACE INTO state (rowid, closed_at_position, format, events, facts, time_ns, checksum)
             VALUES (1, ?, ?, ?, ?, ?, ?)",
        )?;
        replace.execute(params![closed_at, FORMAT_VERSION, events, facts, time, sum]).map(drop)
    }

    /// Returns `None` unless the state is an intact one of format 2.
    pub fn read(database: &Connection) -> Option<Self> {
        let query =
            "SELECT closed_at_position, format, events, facts, time_ns, checksum FROM state";
        let (closed_at, format, events, facts, time, stored): (_, _, _, _, _, i64) =
            database.query_row(query, [], |row| row.try_into()).ok()?;
        let end = Some(Mark { events, facts, time: time as u64 });
        (format == i64::from(FORMAT_VERSION)
            && stored == sum(closed_at, [format, events, facts, time]))
        .then_some(Self { closed_at, end })
    }

    pub fn read_format_1(database: &Connection) -> Option<Self> {
        let query = "SELECT closed_at_position FROM state";
        Some(Self { closed_at: database.query_row(query, [], |row| row.get(0)).ok()?, end: None })
    }
}

fn sum(closed_at: Option<i64>, [format, events, facts, time]: [i64; 4]) -> i64 {
    checksum(&[closed_at.unwrap_or(-1), format, events, facts, time], &[])
}
