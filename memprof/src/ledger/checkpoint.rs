//! A checkpoint: the events that rebuild what is held now, so that a part of a trace opens alone.
//!
//! It is written from the ledger's state, and so has no rules of its own about what an event frees.

use super::Ledger;
use crate::model::{Event, Fact, Gap, Nanos, ProcessId};

impl Ledger {
    /// The checkpoint of the running processes, all stamped `time` and ending in [`Fact::Resumed`].
    /// It has no history: peaks, trends, call counts and OOMs start again.
    pub fn checkpoint(&self, time: Nanos) -> Vec<Event> {
        let of_node = |fact| Event::fact(time, ProcessId::NODE, fact);
        let running = || self.processes().iter().filter(|process| process.exited.is_none());
        let functions = self.functions.iter();
        let notes = self.notes.iter().filter(|note| Gap::of(note).is_none());
        let mut events: Vec<_> = (self.session.clone().map(Fact::Session).into_iter())
            .chain([Fact::Thresholds(self.thresholds)])
            .chain(functions.map(|(&id, name)| Fact::Function { id, name: name.clone() }))
            .chain(self.stacks.definitions())
            .chain(notes.map(|text| Fact::Note { text: text.clone() }))
            .map(of_node)
            .collect();
        events.extend(self.node.last_samples().map(|it| Event::sample(time, ProcessId::NODE, it)));

        // A gap's note marks the processes that precede it.
        running().filter(|it| it.has_missed_events).for_each(|it| it.checkpoint(time, &mut events));
        if running().any(|process| process.has_missed_events) {
            events.push(of_node(Gap::Inherited.note(
                ", so a process that was running then may hold more or less than is shown.",
            )));
        }
        running()
            .filter(|it| !it.has_missed_events)
            .for_each(|it| it.checkpoint(time, &mut events));
        events
            .extend(self.gaps.open().map(|gap| of_node(gap.note(" before this recording began."))));

        // GPU snapshots are matched with the processes' own samples, so they come after those.
        let snapshots = self.cards.latest.values().cloned().map(Fact::Card);
        events.extend(snapshots.chain([Fact::Resumed]).map(of_node));
        events
    }
}
