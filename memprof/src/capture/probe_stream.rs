//! The collector's events, and what becomes of them when it stalls, dies or is replaced.

use std::time::Duration;

use anyhow::Result;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::remote::{Batch, Collector, CollectorConnection, CollectorSettings};
use super::sampler::Sampler;
use crate::model::{Event, ExitStatus, Nanos};

/// A collector that sends nothing for this many seconds counts as stalled.
pub const STALL_SECONDS: u32 = 10;
/// A stopped collector is continued after this many, which is before a hold times out.
const CONTINUE_SECONDS: u32 = 4;
const MIN_RESTART_DELAY: Duration = Duration::from_secs(1);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(60);

pub enum Update {
    /// Events, and the time up to which no more will come.
    Events(Vec<Event>, Nanos),
    Stalled,
    Died(Option<ExitStatus>),
    Restarted,
    Stopped,
}

pub struct ProbeStream {
    state: State,
    settings: CollectorSettings,
    sampler: Sampler,
    pub restarts_collector: bool,
    restart_delay: Duration,
    connected: Instant,
    /// Silence is counted second by second, so that the time for which memprof was stopped is not.
    silent_seconds: u32,
    next_second: Instant,
}

enum State {
    Running(CollectorConnection),
    Restarting(oneshot::Receiver<Result<Collector>>),
    /// The connection closes once the collector has detached its probes.
    Ended(Option<CollectorConnection>),
}

impl ProbeStream {
    pub fn new(collector: Collector, sampler: Sampler) -> Result<Self> {
        let (settings, now) = (collector.settings.clone(), Instant::now());
        Ok(Self {
            state: State::Running(collector.connect(sampler.clone())?),
            settings,
            sampler,
            restarts_collector: false,
            restart_delay: MIN_RESTART_DELAY,
            connected: now,
            silent_seconds: 0,
            next_second: now,
        })
    }

    pub fn connection(&self) -> Option<&CollectorConnection> {
        if let State::Running(connection) = &self.state { Some(connection) } else { None }
    }

    /// Whether events are arriving, so that samples must wait for those of their time.
    pub fn is_flowing(&self) -> bool {
        self.connection().is_some() && self.silent_seconds <= STALL_SECONDS
    }

    /// Gives up on the collector.
    pub fn abandon(&mut self) {
        if !matches!(self.state, State::Ended(_)) {
            self.state = State::Ended(None);
        }
    }

    /// This method is cancel safe. After the last update it never returns.
    pub async fn next(&mut self) -> Update {
        loop {
            let update = match &mut self.state {
                State::Running(connection) => {
                    let batch = connection.batches.recv();
                    match tokio::time::timeout_at(self.next_second, batch).await {
                        Ok(batch) => Some(self.on_batch(batch)),
                        Err(_) => self.on_silence(),
                    }
                }
                State::Restarting(started) => {
                    let started = started.await.map_err(anyhow::Error::from).flatten();
                    self.on_restart(started)
                }
                State::Ended(_) => std::future::pending().await,
            };
            if let Some(update) = update {
                return update;
            }
        }
    }

    pub async fn wait_for_exit(self) {
        if let State::Ended(Some(mut connection)) = self.state {
            connection.batches.recv().await;
        }
    }

    fn on_silence(&mut self) -> Option<Update> {
        self.next_second = Instant::now() + Duration::from_secs(1);
        self.silent_seconds = self.silent_seconds.saturating_add(1);
        if self.silent_seconds == CONTINUE_SECONDS {
            self.connection().inspect(|connection| connection.continue_if_holding());
        }
        (self.silent_seconds == STALL_SECONDS + 1).then_some(Update::Stalled)
    }

    fn on_batch(&mut self, batch: Option<Batch>) -> Update {
        self.silent_seconds = 0;
        let status = match batch {
            Some(Batch::Events(events, complete_until)) => {
                return Update::Events(events, complete_until);
            }
            Some(Batch::Stopped) => {
                if let State::Running(it) = std::mem::replace(&mut self.state, State::Ended(None)) {
                    self.state = State::Ended(Some(it));
                }
                return Update::Stopped;
            }
            Some(Batch::Exited { status, last_id }) => {
                self.settings.last_id = last_id;
                status
            }
            None => None,
        };
        if self.connected.elapsed() > MAX_RESTART_DELAY {
            self.restart_delay = MIN_RESTART_DELAY;
        }
        self.state = if self.restarts_collector { self.restart() } else { State::Ended(None) };
        Update::Died(status)
    }

    fn restart(&mut self) -> State {
        let (settings, delay) = (self.settings.clone(), self.restart_delay);
        self.restart_delay = (2 * delay).min(MAX_RESTART_DELAY);
        let (started, outcome) = oneshot::channel();
        // If the thread cannot start, the closed channel reports it.
        let _ = std::thread::Builder::new().name("restart".into()).spawn(move || {
            std::thread::sleep(delay);
            if !started.is_closed() {
                let _ = started.send(Collector::restart(settings));
            }
        });
        State::Restarting(outcome)
    }

    fn on_restart(&mut self, started: Result<Collector>) -> Option<Update> {
        match started.and_then(|collector| collector.connect(self.sampler.clone())) {
            Ok(connection) => {
                (self.state, self.connected) = (State::Running(connection), Instant::now());
                Some(Update::Restarted)
            }
            Err(error) => {
                let seconds = self.restart_delay.as_secs();
                log::warn!(
                    "cannot restart the collector: {error:#}. The next try is in {seconds} s"
                );
                self.state = self.restart();
                None
            }
        }
    }
}
