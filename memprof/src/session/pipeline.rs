//! Passes each event of a live trace to the ledger, the alerts, the flight recorder and the recording.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::alerts::AlertDispatcher;
use super::config::{HeapPolicy, PipelineConfig};
use super::flight_recorder::FlightRecorder;
use super::heap_schedule::HeapSchedule;
use crate::capture::{CaptureHealth, Target};
use crate::ledger::Ledger;
use crate::model::{Event, Fact, Nanos, ProcessId};
use crate::recording::Recorder;

pub struct EventPipeline {
    pub ledger: Ledger,
    pub capture: CaptureHealth,
    pub(super) heap_schedule: HeapSchedule,
    recorder: Option<Recorder>,
    redact_commands: bool,
    alerts: AlertDispatcher,
    pub(super) flight_recorder: Option<FlightRecorder>,
    interval: Duration,
    last_alert_check: Option<Instant>,
}

impl EventPipeline {
    pub(super) fn new(
        config: &PipelineConfig,
        target: &Target,
        interval: Duration,
    ) -> Result<Self> {
        let mut ledger = Ledger::default();
        ledger.thresholds = config.alerts.thresholds;
        Ok(Self {
            ledger,
            capture: CaptureHealth::default(),
            heap_schedule: HeapSchedule::new(config.heap, target.clone()),
            recorder: None,
            redact_commands: config.redact_commands,
            alerts: AlertDispatcher::new(config.alerts.clone(), interval),
            flight_recorder: config
                .flight_recorder
                .clone()
                .map(|it| FlightRecorder::new(it, config.heap != HeapPolicy::Never))
                .transpose()?,
            interval,
            last_alert_check: None,
        })
    }

    pub(super) fn record_to(&mut self, recorder: Recorder) {
        self.recorder = Some(recorder);
    }

    /// The trace goes on unrecorded, and the caller closes the recording.
    pub(super) fn take_recorder(&mut self) -> Option<Recorder> {
        self.recorder.take()
    }

    /// Applies `events`, and records them.
    pub fn push(&mut self, events: Vec<Event>) {
        self.push_with(events, |_, _| {});
    }

    /// [`Self::push`], with the `observe` of [`Self::apply_with`].
    pub(super) fn push_with(&mut self, events: Vec<Event>, observe: impl FnMut(&Event, &Ledger)) {
        let events = self.apply_with(events, observe);
        if let Some(recorder) = &mut self.recorder {
            recorder.record(events);
        }
    }

    /// Applies `events` without recording them. Returns what to record: them, and any alerts.
    pub fn apply(&mut self, events: Vec<Event>) -> Vec<Event> {
        self.apply_with(events, |_, _| {})
    }

    /// [`Self::apply`], and calls `observe` with each event just after the ledger has taken it.
    pub fn apply_with(
        &mut self,
        mut events: Vec<Event>,
        mut observe: impl FnMut(&Event, &Ledger),
    ) -> Vec<Event> {
        if self.redact_commands {
            events = events.into_iter().map(Event::redacted).collect();
        }
        for event in &events {
            self.apply_one(event);
            observe(event, &self.ledger);
        }
        let is_last = self.ledger.closed;
        let is_due = |last: Instant| last.elapsed() >= self.interval * 9 / 10;
        if self.last_alert_check.is_none_or(is_due) || is_last {
            self.last_alert_check = Some(Instant::now());
            let alerts = self.alerts.check(&self.ledger);
            alerts.iter().for_each(|event| self.apply_one(event));
            // `Closed` stays the last event.
            let end = events.len() - usize::from(is_last);
            events.splice(end..end, alerts);
        }
        self.flight_recorder.iter_mut().for_each(|it| it.on_tick(&self.ledger, is_last));
        events
    }

    /// Checks for alerts without waiting for the interval.
    pub fn check_alerts_now(&mut self) {
        self.last_alert_check = None;
        self.push(Vec::new());
    }

    /// Makes the next check for alerts give the job no more time to recover from an OOM.
    pub(super) fn skip_oom_grace(&mut self) {
        self.alerts.skip_grace();
    }

    /// Writes the pending OOM bundles, and returns the newest.
    pub fn flush_bundles(&mut self) -> Option<PathBuf> {
        self.flight_recorder.as_mut()?.flush(&self.ledger)
    }

    /// An error means that the recording lacks events.
    pub(super) fn close(&mut self, time: Nanos) -> Result<()> {
        self.push(vec![Event::fact(time, ProcessId::NODE, Fact::Closed)]);
        self.alerts.wait_for_commands();
        self.recorder.take().map_or(Ok(()), Recorder::close)
    }

    fn apply_one(&mut self, event: &Event) {
        self.ledger.apply(event);
        self.flight_recorder.iter_mut().for_each(|it| it.on_event(event, &self.ledger));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::AlertKind;
    use crate::testing::scenarios::out_of_memory_job;

    fn apply(config: &PipelineConfig) -> Vec<Event> {
        let mut pipeline =
            EventPipeline::new(config, &Target::Node, Duration::from_secs(1)).unwrap();
        pipeline.apply(out_of_memory_job().events())
    }

    #[test]
    fn the_last_alerts_are_recorded_before_the_end() {
        let events = apply(&PipelineConfig::default());
        let (last, rest) = events.split_last().unwrap();
        let is_oom_alert = |event: &Event| matches!(event.as_fact(), Some(Fact::Alert(it)) if it.kind == AlertKind::OutOfMemory);
        assert_eq!(last.as_fact(), Some(&Fact::Closed));
        assert_eq!(rest.iter().filter(|event| is_oom_alert(event)).count(), 1);
    }

    #[test]
    fn redaction_drops_the_arguments_of_commands() {
        let has_argument = |redact_commands| {
            let events = apply(&PipelineConfig { redact_commands, ..<_>::default() });
            format!("{events:?}").contains("--epochs")
        };
        assert_eq!([has_argument(false), has_argument(true)], [true, false]);
    }
}
