//! A session on a background thread, which publishes summaries for `top`.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tempfile::TempDir;

use super::bundle::RECORDING;
use super::config::{HeapPolicy, PipelineConfig, ProbeConfig, SessionConfig};
use super::handler::{SessionHandler, stop_if};
use super::lifecycle::Session;
use super::pipeline::EventPipeline;
use super::selection::TargetSelection;
use crate::analysis::{Detail, Plots, Report};
use crate::files::input::Trace;
use crate::files::plots;
use crate::model::{Keys, Level};
use crate::recording::Writer;
use crate::view::plot::Kind;
use crate::view::top::TIMELINE_POINTS;

pub struct Feed {
    latest: Arc<Mutex<Arc<Report>>>,
    /// Dropping this sender ends the trace.
    requests: Option<Sender<Request>>,
    thread: Option<JoinHandle<Result<()>>>,
    directory: TempDir,
}

enum Request {
    Plots(Sender<Plots>),
    WalkHeap(u32),
}

struct Publisher {
    latest: Arc<Mutex<Arc<Report>>>,
    requests: Receiver<Request>,
    interval: Duration,
    due: Instant,
}

impl Feed {
    pub fn start(selection: TargetSelection, level: Level, interval: Duration) -> Result<Self> {
        let (latest, directory) = (Arc::<Mutex<Arc<Report>>>::default(), tempfile::tempdir()?);
        let ((sender, requests), (attached, is_attached)) = (mpsc::channel(), mpsc::channel());
        let mut publisher =
            Publisher { latest: Arc::clone(&latest), requests, interval, due: Instant::now() };
        let path = directory.path().join(RECORDING);
        let thread = thread::spawn(move || {
            let heap =
                if level == Level::Counters { HeapPolicy::OnDemand } else { HeapPolicy::Trace };
            let (probes, pipeline) =
                (ProbeConfig::at(level), PipelineConfig { heap, ..<_>::default() });
            let mut session =
                Session::attach(SessionConfig::attach_to(&selection, probes, pipeline, interval)?)?;
            session.ignore_signals();
            session.record_to(Writer::create(&path)?)?;
            let _ = attached.send(());
            session.run(&mut publisher, None)?.finish()
        });
        let mut feed = Self { latest, requests: Some(sender), thread: Some(thread), directory };
        if is_attached.recv().is_err() {
            feed.stop()?;
        }
        Ok(feed)
    }

    pub fn summary(&self) -> Arc<Report> {
        Arc::clone(&self.latest.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn is_running(&self) -> bool {
        self.requests.is_some()
    }

    pub fn recording(&self) -> PathBuf {
        self.directory.path().join(RECORDING)
    }

    pub fn plot_data(&self) -> Result<Plots> {
        let (reply, data) = mpsc::channel();
        self.requests
            .iter()
            .for_each(|requests| drop(requests.send(Request::Plots(reply.clone()))));
        drop(reply);
        let trace = Trace::recording(&self.recording());
        let Ok(mut data) = data.recv() else { return plots::read(&[trace], Kind::Dashboard, None) };
        data.add_histories(&|sink| trace.play(sink), Keys::Shown)?;
        Ok(data)
    }

    /// A later summary will have the process's holders.
    pub fn walk_heap(&self, pid: u32) {
        self.requests.iter().for_each(|requests| drop(requests.send(Request::WalkHeap(pid))));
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

impl SessionHandler for Publisher {
    fn on_tick(&mut self, pipeline: &mut EventPipeline) -> ControlFlow<()> {
        let start = Instant::now();
        if start >= self.due {
            let summary = Report::of(
                None,
                &pipeline.ledger,
                Detail { timeline_points: Some(TIMELINE_POINTS), ..Detail::default() },
            );
            *self.latest.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(summary);
            self.due = start + (self.interval / 2).max(start.elapsed() * 10);
        }
        let request = self.requests.try_recv();
        match &request {
            Ok(Request::Plots(reply)) => {
                drop(reply.send(Plots::of(None, &pipeline.ledger, Keys::Shown)))
            }
            Ok(Request::WalkHeap(pid)) => pipeline
                .ledger
                .process_with_pid(*pid)
                .into_iter()
                .for_each(|it| pipeline.heap_schedule.request(it.id)),
            Err(_) => {}
        }
        stop_if(matches!(request, Err(TryRecvError::Disconnected)))
    }
}
