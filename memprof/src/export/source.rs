//! The trace that an exporter reads.

use anyhow::Result;
use rustc_hash::FxHashMap;

use crate::analysis::{DeviceName, device_names};
use crate::ledger::Ledger;
use crate::model::{Device, Event, ProcessId};

pub type Sink<'a> = dyn FnMut(&Event) + 'a;

pub struct Source<'a> {
    /// The ledger of the whole trace.
    pub ledger: &'a Ledger,
    /// Replays the trace into a sink.
    pub play: &'a dyn Fn(&mut Sink) -> Result<()>,
}

impl Source<'_> {
    /// Replays the trace, and skips the remaining events after `sink` fails.
    pub(super) fn try_play(&self, mut sink: impl FnMut(&Event) -> Result<()>) -> Result<()> {
        let mut result = Ok(());
        (self.play)(&mut |event| {
            if result.is_ok() {
                result = sink(event);
            }
        })?;
        result
    }

    pub(super) fn device_names(&self) -> FxHashMap<(ProcessId, Device), DeviceName> {
        let all = self
            .ledger
            .processes()
            .iter()
            .map(|process| (process.id, device_names(self.ledger, process)));
        all.flat_map(|(id, names)| {
            names.into_iter().map(move |(device, name)| ((id, device), name))
        })
        .collect()
    }

    /// Whether `event` belongs to an interpreter's teardown, which no total counts.
    pub(super) fn is_after_end(&self, event: &Event) -> bool {
        self.ledger.process(event.process).is_some_and(|process| {
            process.end().is_some_and(|end| event.time >= end && process.has_torn_down())
        })
    }
}
