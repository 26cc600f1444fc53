//! Holds events for a disk that is full or does not answer, in bounded memory.

use crate::model::{Block, Event, Fact, LossReason, Nanos, ProcessId, Request};

/// The most that may wait for the disk, in units of [`weight`].
pub const MAX_WEIGHT: usize = 1 << 20;
const BYTES_PER_WEIGHT: usize = 256;

/// One for most events, and more for the facts that can be large.
pub fn weight(event: &Event) -> usize {
    let bytes = match event.as_fact() {
        Some(Fact::Note { text }) => text.len(),
        Some(Fact::Blocks { table, .. }) => {
            table.segments.iter().map(|segment| size_of_val::<[Block]>(&segment.blocks)).sum()
        }
        _ => 0,
    };
    1 + bytes / BYTES_PER_WEIGHT
}

/// Keeps facts, which later events refer to, while they fit. It only counts the other events.
#[derive(Default)]
pub struct Backlog {
    facts: Vec<Event>,
    weight: usize,
    lost: u64,
    time: Nanos,
}

impl Backlog {
    /// Returns how many of `events` were dropped.
    pub fn add(&mut self, events: impl IntoIterator<Item = Event>) -> u64 {
        let mut dropped = 0;
        for event in events {
            self.time = event.time;
            match event.as_fact() {
                Some(Fact::Lost { reason: LossReason::NotWritten, count }) => self.lost += count,
                Some(_) if self.weight + weight(&event) <= MAX_WEIGHT => {
                    self.weight += weight(&event);
                    self.facts.push(event);
                }
                _ if Request::is_encoded_in(&event.kind) => {}
                _ => dropped += 1,
            }
        }
        self.lost += dropped;
        dropped
    }

    /// The kept facts, and then one that counts the dropped events.
    pub fn take(&mut self) -> Vec<Event> {
        let Self { mut facts, lost, time, .. } = std::mem::take(self);
        if lost > 0 {
            let lost = Fact::Lost { reason: LossReason::NotWritten, count: lost };
            facts.push(Event::fact(time, ProcessId::NODE, lost));
        }
        facts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn facts_are_kept_while_they_fit_and_every_other_event_is_counted_once() {
        let note = |bytes| Event::fact(1, ProcessId::NODE, Fact::Note { text: "x".repeat(bytes) });
        let lost = |count| {
            Event::fact(1, ProcessId::NODE, Fact::Lost { reason: LossReason::NotWritten, count })
        };
        let mut backlog = Backlog { weight: MAX_WEIGHT - 3, ..Backlog::default() };
        let too_large = note(3 * BYTES_PER_WEIGHT);
        assert_eq!(backlog.add([note(1), lost(5), too_large, note(BYTES_PER_WEIGHT), note(2)]), 2);
        assert_eq!(backlog.take(), [note(1), note(BYTES_PER_WEIGHT), lost(7)]);
        assert_eq!(backlog.take(), []);
    }
}
