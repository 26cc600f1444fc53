//! Feeds a [`Writer`] from a thread of its own, so that a slow or full disk stalls nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::backlog::{Backlog, MAX_WEIGHT, weight};
use super::{Writer, chunk};
use crate::model::Event;

/// A kill must lose at most two seconds of events, and this is well inside that.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);

pub struct Recorder {
    batches: Sender<Vec<Event>>,
    /// The weight of the events in `batches`.
    queued: Arc<AtomicUsize>,
    /// What came while the queue was full.
    backlog: Backlog,
    thread: JoinHandle<Result<()>>,
    dropped: u64,
    is_failing: Arc<AtomicBool>,
}

impl Recorder {
    /// `first` is on disk when this returns, so the file opens from then on.
    pub fn start(mut writer: Writer, first: &[Event]) -> Result<Self> {
        writer.append(first)?;
        let (batches, receiver) = mpsc::channel();
        let (queued, is_failing) = (Arc::default(), Arc::default());
        let thread = thread::Builder::new().name("recorder".into()).spawn({
            let (queued, is_failing) = (Arc::clone(&queued), Arc::clone(&is_failing));
            move || write_all(writer, &receiver, &queued, &is_failing)
        })?;
        Ok(Self { batches, queued, backlog: Backlog::default(), thread, dropped: 0, is_failing })
    }

    /// Whether the last write failed.
    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Ordering::Relaxed)
    }

    pub fn record(&mut self, events: Vec<Event>) {
        if self.queued.load(Ordering::Relaxed) > MAX_WEIGHT {
            self.dropped += self.backlog.add(events);
        } else {
            self.send_backlog();
            self.send(events);
        }
    }

    fn send_backlog(&mut self) {
        let events = self.backlog.take();
        if !events.is_empty() {
            self.send(events);
        }
    }

    fn send(&self, events: Vec<Event>) {
        self.queued.fetch_add(events.iter().map(weight).sum(), Ordering::Relaxed);
        // If the thread has died, `close` reports it.
        let _ = self.batches.send(events);
    }

    /// An error means that the file lacks events; it still opens, and says how many.
    pub fn close(mut self) -> Result<()> {
        self.send_backlog();
        drop(self.batches);
        self.thread.join().map_err(|_| anyhow!("the thread that writes it panicked"))??;
        anyhow::ensure!(self.dropped == 0, "the disk was too slow for {} events", self.dropped);
        Ok(())
    }
}

fn write_all(
    mut writer: Writer,
    batches: &Receiver<Vec<Event>>,
    queued: &AtomicUsize,
    is_failing: &AtomicBool,
) -> Result<()> {
    let mut pending = Vec::new();
    let mut first_error = None;
    let mut is_open = true;
    while is_open {
        let deadline = Instant::now() + FLUSH_INTERVAL;
        let kept = pending.len();
        while pending.len() - kept < chunk::MAX_EVENTS && Instant::now() < deadline {
            match batches.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(events) => {
                    queued.fetch_sub(events.iter().map(weight).sum(), Ordering::Relaxed);
                    pending.extend(events);
                }
                Err(error) => {
                    is_open = error == RecvTimeoutError::Timeout;
                    break;
                }
            }
        }
        let written = writer.append(&pending);
        is_failing.store(written.is_err(), Ordering::Relaxed);
        match written {
            Ok(()) => {
                let needed = pending.len();
                pending.clear();
                pending.shrink_to(4 * needed);
            }
            Err(error) => {
                if first_error.is_none() {
                    log::warn!(
                        "cannot write to {}: {error}. Tracing continues, and recording resumes when the disk has free space",
                        writer.path().display()
                    );
                }
                first_error.get_or_insert(error);
                let mut backlog = Backlog::default();
                backlog.add(pending);
                pending = backlog.take();
            }
        }
    }
    // If the chunks did not fit on the disk, the count of lost events still may.
    if pending.is_empty() || writer.append(&pending).is_ok() {
        writer.close()?;
    }
    first_error.map_or(Ok(()), Err)
}
