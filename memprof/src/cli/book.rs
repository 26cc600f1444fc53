//! Where each event of a live trace goes.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;

use super::alarm::{Alarm, AlertOptions};
use super::flight::{FlightOptions, FlightRecorder};
use crate::ledger::Ledger;
use crate::model::{Event, Fact, Nanos, ProcessId};
use crate::recording::Recorder;

#[derive(Args, Clone)]
pub struct WatchOptions {
    #[command(flatten)]
    pub alerts: AlertOptions,
    #[command(flatten)]
    pub flight: FlightOptions,
}

pub struct Book {
    pub ledger: Ledger,
    pub recorder: Option<Recorder>,
    /// Commands are kept without their arguments.
    pub is_redacted: bool,
    alarm: Alarm,
    flight: Option<FlightRecorder>,
    interval: Duration,
    last_check: Option<Instant>,
}

impl Book {
    pub fn new(options: &WatchOptions, interval: Duration) -> Result<Self> {
        let mut book = Self {
            ledger: Ledger::default(),
            recorder: None,
            is_redacted: false,
            alarm: Alarm::new(&options.alerts, interval),
            flight: FlightRecorder::new(&options.flight)?,
            interval,
            last_check: None,
        };
        book.ledger.thresholds = options.alerts.thresholds.if_given()?.unwrap_or_default();
        Ok(book)
    }

    /// Folds `events` in and returns them, with any alerts, as they are to be recorded.
    pub fn fold(&mut self, events: Vec<Event>) -> Vec<Event> {
        self.fold_with(events, |_, _| {})
    }

    /// The same, and shows each to `observe` just after the ledger has taken it.
    pub fn fold_with(
        &mut self,
        mut events: Vec<Event>,
        mut observe: impl FnMut(&Event, &Ledger),
    ) -> Vec<Event> {
        if self.is_redacted {
            events = events.into_iter().map(Event::redacted).collect();
        }
        for event in &events {
            self.apply(event);
            observe(event, &self.ledger);
        }
        let is_last = self.ledger.closed;
        if self.last_check.is_none_or(|last| last.elapsed() >= self.interval * 9 / 10) || is_last {
            self.last_check = Some(Instant::now());
            let alerts = self.alarm.check(&self.ledger);
            alerts.iter().for_each(|event| self.apply(event));
            let end = events.len() - usize::from(is_last);
            events.splice(end..end, alerts);
        }
        self.flight.iter_mut().for_each(|flight| flight.tick(&self.ledger, is_last));
        events
    }

    pub fn enter(&mut self, events: Vec<Event>) {
        let events = self.fold(events);
        if let Some(recorder) = &mut self.recorder {
            recorder.record(events);
        }
    }

    /// Looks for alerts before their time.
    pub fn check_now(&mut self) {
        self.last_check = None;
        self.enter(Vec::new());
    }

    /// Writes the bundles that are waiting, and gives the newest.
    pub fn finish_bundles(&mut self) -> Option<PathBuf> {
        self.flight.as_mut()?.finish(&self.ledger)
    }

    /// An error means that the recording lacks events.
    pub fn close(&mut self, time: Nanos) -> Result<()> {
        self.enter(vec![Event::fact(time, ProcessId::NODE, Fact::Closed)]);
        self.alarm.finish();
        self.recorder.take().map_or(Ok(()), Recorder::close)
    }

    fn apply(&mut self, event: &Event) {
        self.ledger.apply(event);
        self.flight.iter_mut().for_each(|flight| flight.observe(event, &self.ledger));
    }
}
