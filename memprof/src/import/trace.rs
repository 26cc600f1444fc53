//! A trace that was made from another tool's file.

use super::snapshot::Snapshot;
use crate::model::Event;

pub enum ImportedTrace {
    Events(Vec<Event>),
    /// Its events would take several times the memory, so they are made as they are played.
    Snapshot(Box<Snapshot>),
}

impl ImportedTrace {
    pub fn play(&self, sink: &mut dyn FnMut(&Event)) {
        match self {
            Self::Events(events) => events.iter().for_each(sink),
            Self::Snapshot(snapshot) => snapshot.play(sink),
        }
    }

    pub fn into_events(self) -> Vec<Event> {
        if let Self::Events(events) = self {
            return events;
        }
        let mut events = Vec::new();
        self.play(&mut |event| events.push(event.clone()));
        events
    }
}
