use crate::model::{DriverChange, Event, EventKind, Nanos, ProcessId, StackId};

/// Collects one process's part of a checkpoint.
pub(super) struct CheckpointWriter<'a> {
    pub time: Nanos,
    pub process: ProcessId,
    pub events: &'a mut Vec<Event>,
}

impl CheckpointWriter<'_> {
    pub fn push(&mut self, kind: impl Into<EventKind>) {
        self.push_at(None, kind);
    }

    pub fn push_at(&mut self, stack: Option<StackId>, kind: impl Into<EventKind>) {
        let event = Event::new(self.time, self.process, kind);
        self.events.push(Event { stack: stack.unwrap_or(0), ..event });
    }

    pub fn push_change(&mut self, change: DriverChange) {
        self.push(EventKind::Driver(change));
    }

    /// Appends an event that the ledger has yet to apply.
    pub fn push_deferred(&mut self, event: &Event) {
        self.events.push(Event { time: self.time, ..event.clone() });
    }
}
