//! Merges the two tables into one stream, and notices what is missing from it.
//!
//! Facts know their positions, and the chunks' events fill the gaps between them.

use anyhow::{Result, ensure};

use super::chunk;
use super::damage::{Damage, Place};
use super::row::{Kind, Row};
use super::source::Source;
use super::state::Mark;
use super::table::Table;
use crate::model::{Event, Extension, Fact, Nanos, ProcessId};

const UNKNOWN_FACTS: &str = "The recording holds facts from a newer memprof, which were skipped. \
                             Upgrade memprof to see them.";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The stream stops at the first damage, and has no extensions.
    Strict,
    /// The stream goes on past damage, with a count of the events that each place lacks.
    Recover,
}

pub struct Outcome {
    /// How many stored events could be read.
    pub events: u64,
    pub damage: Damage,
}

pub fn replay(source: &Source, mode: Mode, sink: impl FnMut(Event)) -> Result<Outcome> {
    // Each table has a connection, so that one can start a new read while the other keeps its place.
    let databases = [source.connect()?, source.connect()?];
    let mut chunks = Table::open(Kind::Chunks, source, &databases[0])?;
    let mut merger = Merger {
        source,
        mode,
        sink,
        facts: Table::open(Kind::Facts, source, &databases[1])?,
        at: Mark::default(),
        time_of_row: 0,
        fact_due_at: 0,
        outcome: Outcome { events: 0, damage: Damage::default() },
        place: None,
        has_bad_payload: false,
        has_unknown_fact: false,
    };
    merger.outcome.damage.in_header = !source.is_header_intact;
    merger.run(&mut chunks)?;
    Ok(merger.finish(&chunks))
}

struct Merger<'a, Sink> {
    source: &'a Source<'a>,
    mode: Mode,
    sink: Sink,
    facts: Table<'a>,
    /// The point in the stream, which counts missing events too.
    at: Mark,
    /// The time of the last row that began. A missing fact lies after it.
    time_of_row: Nanos,
    /// The value of `at.events` at which the next fact interrupts a chunk.
    fact_due_at: i64,
    outcome: Outcome,
    /// The damage since the last chunk began.
    place: Option<Place>,
    /// A chunk failed to decode or, in format 1, a fact did.
    has_bad_payload: bool,
    has_unknown_fact: bool,
}

impl<Sink: FnMut(Event)> Merger<'_, Sink> {
    fn run(&mut self, chunks: &mut Table) -> Result<()> {
        loop {
            let position = |table: &Table| table.head().map(|row| row.position);
            let (next, is_fact) = match (position(&self.facts), position(chunks)) {
                (Some(fact), Some(chunk)) => (fact.min(chunk), fact < chunk),
                (Some(fact), None) => (fact, true),
                (None, Some(chunk)) => (chunk, false),
                (None, None) => return Ok(()),
            };
            if next != self.at.events && !self.is_gap_damage(chunks) {
                return Ok(());
            }
            // Without the session, every figure would be read at the wrong level and on no GPU.
            ensure!(
                next == 0 || self.outcome.events > 0,
                "its first event, which describes the node and its GPUs, is unreadable"
            );
            if is_fact {
                self.replay_fact();
            } else if let Some(row) = chunks.pop() {
                self.replay_chunk(&row);
            }
        }
    }

    /// Whether events that are missing here were damaged, and not just the tail of a torn commit.
    /// Only an unclosed file of format 1 leaves any doubt, since it has no high-water mark.
    fn is_gap_damage(&self, chunks: &Table) -> bool {
        let source = self.source;
        if source.has_checksums || source.is_closed() || source.state.is_none() {
            return true;
        }
        // A torn commit leaves no malformed row, and hides no chunk that has two more after it.
        let is_broken =
            |table: &Table| table.has_bad_row || (table.has_bad_page && !source.has_torn_commit);
        let has_evidence = self.has_bad_payload
            || is_broken(&self.facts)
            || is_broken(chunks)
            || chunks.has_two_rows();
        self.is_damaged() || (has_evidence && !source.has_changed())
    }

    fn is_damaged(&self) -> bool {
        self.place.is_some() || self.outcome.damage.has_places()
    }

    fn replay_chunk(&mut self, row: &Row) {
        self.move_to(row.position, row.facts_before, Some(row.time));
        self.schedule_fact();
        let mut is_first = true;
        let decoded = chunk::decode(&row.payload, |event| {
            if std::mem::take(&mut is_first) {
                self.end_place();
            }
            while self.at.events >= self.fact_due_at && self.facts.head().is_some() {
                self.replay_fact();
            }
            self.at.events = self.at.events.saturating_add(1);
            self.at.time = event.time;
            self.outcome.events += 1;
            self.emit(event);
        });
        self.has_bad_payload |= decoded.is_none();
    }

    fn replay_fact(&mut self) {
        let Some(row) = self.facts.pop() else { return };
        self.move_to(row.position, row.facts_before, Some(row.time));
        match row.to_fact() {
            Some(event) => {
                self.at.time = event.time;
                self.outcome.events += 1;
                if self.mode == Mode::Recover || event.as_fact().and_then(Extension::of).is_none() {
                    self.emit(event);
                }
            }
            // The checksum shows that the JSON is as it was written.
            None if self.source.has_checksums => {
                if !std::mem::replace(&mut self.has_unknown_fact, true) {
                    let note = Fact::Note { text: UNKNOWN_FACTS.into() };
                    self.emit(Event::fact(row.time, ProcessId::NODE, note));
                }
                self.outcome.events += 1;
            }
            None => {
                self.has_bad_payload = true;
                self.add_damage(Place { missing: 1, from: self.at.time, to: Some(row.time) });
            }
        }
        self.at.events = self.at.events.saturating_add(1);
        self.at.facts = self.at.facts.saturating_add(1);
        self.schedule_fact();
    }

    /// A fact that follows missing ones is due that much sooner, which keeps the order exact.
    fn schedule_fact(&mut self) {
        self.fact_due_at = self.facts.head().map_or(i64::MAX, |row| {
            let missing = row.facts_before.map_or(0, |facts| facts.saturating_sub(self.at.facts));
            row.position.saturating_sub(missing.max(0))
        });
    }

    /// Moves to where the next row starts, and counts the events on the way as missing.
    fn move_to(&mut self, events: i64, facts: Option<i64>, time: Option<Nanos>) {
        if events != self.at.events {
            let lacks_facts = facts != Some(self.at.facts);
            self.add_damage(Place {
                missing: events.saturating_sub(self.at.events).max(0) as u64,
                from: if lacks_facts { self.time_of_row } else { self.at.time },
                to: time,
            });
        }
        self.at.events = events;
        self.at.facts = facts.unwrap_or(self.at.facts);
        self.time_of_row = time.unwrap_or(self.time_of_row);
    }

    fn add_damage(&mut self, place: Place) {
        self.place = Some(self.place.map_or(place, |open| open.merged(place)));
    }

    fn end_place(&mut self) {
        let Some(place) = self.place.take() else { return };
        self.outcome.damage.add(place);
        place.lost_event().into_iter().for_each(|event| self.emit(event));
    }

    #[inline]
    fn emit(&mut self, event: Event) {
        if self.mode == Mode::Recover || !self.is_damaged() {
            (self.sink)(event);
        }
    }

    fn finish(mut self, chunks: &Table) -> Outcome {
        let open_end = Place { missing: 0, from: self.time_of_row, to: None };
        match self.source.state.map(|state| (state.end, state.closed_at)) {
            Some((Some(end), _)) => self.move_to(end.events, Some(end.facts), Some(end.time)),
            Some((None, Some(closed_at))) => self.move_to(closed_at, None, None),
            Some((None, None)) if self.is_damaged() || !self.is_gap_damage(chunks) => {
                self.outcome.damage.is_lower_bound = true;
            }
            Some((None, None)) | None => self.add_damage(open_end),
        }
        self.end_place();
        self.outcome
    }
}
