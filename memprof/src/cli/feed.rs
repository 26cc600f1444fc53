//! A live trace on a thread of its own, for a screen to look at.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tempfile::TempDir;

use super::book::Book;
use super::options::{self, ProbeOptions};
use super::session::{Referee, Session};
use super::track;
use super::whom::Whom;
use crate::analysis::{Detail, PlotData, Summary};
use crate::model::Level;
use crate::recording::Writer;
use crate::view::top::TIMELINE_POINTS;

pub struct Feed {
    latest: Arc<Mutex<Arc<Summary>>>,
    /// Each asks for the story. Dropping this ends the trace.
    requests: Option<Sender<Sender<PlotData>>>,
    thread: Option<JoinHandle<Result<()>>>,
    folder: TempDir,
}

struct Publisher {
    latest: Arc<Mutex<Arc<Summary>>>,
    requests: Receiver<Sender<PlotData>>,
    interval: Duration,
    due: Instant,
}

impl Feed {
    pub fn start(whom: Whom, level: Level, interval: Duration) -> Result<Self> {
        let (latest, folder) = (Arc::<Mutex<Arc<Summary>>>::default(), tempfile::tempdir()?);
        let ((sender, requests), (attached, is_attached)) = (mpsc::channel(), mpsc::channel());
        let mut publisher =
            Publisher { latest: Arc::clone(&latest), requests, interval, due: Instant::now() };
        let path = folder.path().join(super::bundle::RECORDING);
        let thread = thread::spawn(move || {
            let (watch, probes) =
                (options::defaults(), ProbeOptions { level: Some(level), ..options::defaults() });
            let mut session = Session::attach(track::plan(&whom, &probes, &watch, interval)?)?;
            session.signals = None;
            session.record_to(Writer::create(&path)?)?;
            let _ = attached.send(());
            session.follow(&mut publisher, None)?.finish()
        });
        let mut feed = Self { latest, requests: Some(sender), thread: Some(thread), folder };
        if is_attached.recv().is_err() {
            feed.stop()?;
        }
        Ok(feed)
    }

    pub fn summary(&self) -> Arc<Summary> {
        Arc::clone(&self.latest.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn is_running(&self) -> bool {
        self.requests.is_some()
    }

    pub fn recording(&self) -> PathBuf {
        self.folder.path().join(super::bundle::RECORDING)
    }

    pub fn story(&self) -> Result<PlotData> {
        let (answer, story) = mpsc::channel();
        self.requests.iter().for_each(|requests| drop(requests.send(answer.clone())));
        drop(answer);
        story.recv().or_else(|_| super::input::story(&[self.recording()]))
    }

    pub fn stop(&mut self) -> Result<()> {
        self.requests = None;
        self.thread.take().map_or(Ok(()), |thread| {
            thread.join().map_err(|_| anyhow!("the trace's thread panicked"))?
        })
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

impl Referee for Publisher {
    fn is_over(&mut self, book: &mut Book) -> bool {
        let start = Instant::now();
        if start >= self.due {
            let summary = Summary::of(
                None,
                &book.ledger,
                Detail { timeline_points: Some(TIMELINE_POINTS), ..Detail::default() },
            );
            *self.latest.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(summary);
            self.due = start + (self.interval / 2).max(start.elapsed() * 10);
        }
        let request = self.requests.try_recv();
        request.iter().for_each(|answer| drop(answer.send(PlotData::of(None, &book.ledger))));
        matches!(request, Err(TryRecvError::Disconnected))
    }
}
