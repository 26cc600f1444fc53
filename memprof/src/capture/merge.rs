//! Interleaves the sampler's events with the collector's, by time.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::sampler::Reading;
use crate::model::{Event, EventKind, Fact, Nanos, ProcessId, Sample};

/// Past this many, readings go ahead of a collector that lags.
const MAX_WAITING_READINGS: usize = 4096;

#[derive(Default)]
pub struct Merger {
    /// Readings that wait for the collector's events of their time.
    waiting: VecDeque<Reading>,
    /// The processes that began to tear down since the last merged reading, and when.
    endings: Vec<(ProcessId, Nanos)>,
    /// When each process last changed its driver memory, if it has since the last merged reading.
    driver_changes: FxHashMap<ProcessId, Nanos>,
    /// The time up to which events have been merged.
    merged_until: Nanos,
    /// The time of the last reading that did not wait for the collector.
    overtaken_until: Nanos,
}

impl Merger {
    pub fn push(&mut self, reading: Reading) {
        self.waiting.push_back(reading);
    }

    /// Merges into `probed` the readings up to `complete_until`. Later ones stay queued, because
    /// the collector may still send events that precede them.
    pub fn merge(&mut self, mut probed: Vec<Event>, complete_until: Nanos) -> Vec<Event> {
        // Time never runs backwards, so what a reading has overtaken is stamped late.
        for event in probed.iter_mut().take_while(|event| event.time < self.overtaken_until) {
            event.time = self.overtaken_until;
        }
        self.merged_until = self.merged_until.max(complete_until);
        // Most batches have no reading, and need no copy.
        if self.waiting.is_empty() {
            probed.iter().for_each(|event| self.observe(event));
            return probed;
        }
        let mut merged = Vec::with_capacity(probed.len());
        for event in probed {
            self.take_until(event.time, &mut merged);
            self.observe(&event);
            merged.push(event);
        }
        self.take_until(complete_until, &mut merged);
        if self.waiting.len() > MAX_WAITING_READINGS {
            merged.extend(self.take_all());
        }
        merged
    }

    /// The events of all queued readings, for when no probed event will follow.
    pub fn take_all(&mut self) -> Vec<Event> {
        let (Some(last), mut merged) = (self.waiting.back(), Vec::new()) else { return Vec::new() };
        self.merged_until = self.merged_until.max(last.finished);
        self.overtaken_until = self.merged_until;
        self.take_until(Nanos::MAX, &mut merged);
        merged
    }

    /// A fact of the node, as an event that follows all those merged so far.
    pub fn stamp(&self, fact: Fact) -> Event {
        Event::fact(self.merged_until, ProcessId::NODE, fact)
    }

    fn observe(&mut self, event: &Event) {
        match event.kind {
            EventKind::Driver(_) => _ = self.driver_changes.insert(event.process, event.time),
            EventKind::Fact(_) => self.endings.extend(as_ending(event)),
            _ => {}
        }
    }

    fn take_until(&mut self, time: Nanos, merged: &mut Vec<Event>) {
        while let Some(mut reading) = self.waiting.pop_front_if(|it| it.finished <= time) {
            // The ledger takes the first sample after an ending as final. A reading that began
            // earlier may miss the last allocation, and the ending has requested its own.
            for (process, _) in self.endings.drain(..).filter(|it| reading.started < it.1) {
                let has_raced = self.driver_changes.get(&process) >= Some(&reading.started);
                reading.events.retain(|event| match event.kind {
                    _ if event.process != process => true,
                    EventKind::Sample(Sample::Gpu { .. }) if has_raced => false,
                    EventKind::Sample(_) => !reading.is_periodic,
                    _ => true,
                });
            }
            self.driver_changes.clear();
            let time = reading.finished;
            merged.extend(reading.events.into_iter().map(|event| Event { time, ..event }));
        }
    }
}

fn as_ending(event: &Event) -> Option<(ProcessId, Nanos)> {
    matches!(event.as_fact(), Some(Fact::Ending(_))).then_some((event.process, event.time))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{DriverChange, Ending};

    fn job() -> ProcessId {
        ProcessId::new(7, 1)
    }

    fn probed(time: Nanos) -> Event {
        Event::fact(time, job(), Fact::Exec)
    }

    fn ending(time: Nanos) -> Event {
        Event::fact(time, job(), Fact::Ending(Ending::Finalizing))
    }

    fn sample(time: Nanos) -> Event {
        Event::sample(time, job(), Sample::Gpu { gpu: 0, used: None })
    }

    fn periodic(started: Nanos, finished: Nanos) -> Reading {
        Reading { started, finished, is_periodic: true, events: vec![sample(0)] }
    }

    fn merger<const N: usize>(readings: [Reading; N]) -> Merger {
        Merger { waiting: readings.into(), ..Merger::default() }
    }

    #[test]
    fn samples_are_interleaved_by_time_and_go_first_on_a_tie() {
        let mut merger = merger([periodic(1, 5), periodic(8, 20), periodic(21, 25)]);
        assert_eq!(
            merger.merge(vec![probed(10), probed(20)], 30),
            [sample(5), probed(10), sample(20), probed(20), sample(25)]
        );
    }

    #[test]
    fn a_sample_waits_until_the_collector_has_reached_its_time() {
        let mut merger = merger([periodic(30, 40)]);
        assert_eq!(merger.merge(Vec::new(), 39), []);
        assert_eq!(merger.merge(vec![probed(39)], 40), [probed(39), sample(40)]);
    }

    #[test]
    fn samples_overtake_a_collector_that_lags_too_far_and_time_still_runs_forwards() {
        let mut merger = Merger::default();
        (1..=5000).for_each(|time| merger.push(periodic(time, time)));
        assert_eq!(merger.merge(Vec::new(), 0).len(), 5000);
        assert_eq!(merger.merge(vec![probed(9), probed(6000)], 6000), [probed(5000), probed(6000)]);
    }

    #[test]
    fn a_periodic_reading_that_spans_an_ending_loses_only_the_samples_of_that_process() {
        let of_node = |time| Event { process: ProcessId::NODE, ..sample(time) };
        let mut merger = Merger::default();
        assert_eq!(merger.merge(vec![ending(15)], 16), [ending(15)]);

        merger.push(Reading { events: vec![sample(0), probed(0), of_node(0)], ..periodic(10, 20) });
        merger.push(periodic(21, 25));
        assert_eq!(merger.take_all(), [probed(20), of_node(20), sample(25)]);
    }

    #[test]
    fn a_reading_is_kept_if_it_began_after_the_ending_or_was_requested() {
        for reading in [periodic(16, 20), Reading { is_periodic: false, ..periodic(10, 20) }] {
            assert_eq!(merger([reading]).merge(vec![ending(15)], 20), [ending(15), sample(20)]);
        }
    }

    #[test]
    fn a_requested_reading_that_spans_an_ending_is_dropped_if_the_driver_was_called_during_it() {
        let is_kept_after_a_call_at = |time| {
            let change = EventKind::Driver(DriverChange::Released { handle: 1 });
            let mut merger = merger([Reading { is_periodic: false, ..periodic(10, 20) }]);
            let probed = vec![Event::new(time, job(), change), ending(15)];
            merger.merge(probed, 20).contains(&sample(20))
        };
        assert_eq!([9, 12].map(is_kept_after_a_call_at), [true, false]);
    }
}
