//! The engine behind the Python package: traces the process that started it, and replies to each
//! line of JSON on standard input with another.

mod excerpt;
mod leak_watch;
mod new_blocks;

use std::collections::BTreeMap;
use std::io::BufRead as _;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use self::excerpt::Excerpt;
use self::leak_watch::LeakWatch;
use self::new_blocks::NewBlocks;
use super::config::{
    CaptureMethod, FlightRecorderConfig, PipelineConfig, ProbeConfig, SessionConfig,
};
use super::flight_recorder::FlightRecorder;
use super::handler::{SessionHandler, stop_if};
use super::lifecycle::Session;
use super::pipeline::EventPipeline;
use super::python_holders;
use super::selection::TargetQuery;
use super::tracers::PreloadedLibrary;
use crate::analysis::{DeviceName, DeviceTotals, HighWaterMarks, OomCounter, SampleRow};
use crate::export::legacy::Telemetry;
use crate::files::output;
use crate::ledger::{Account, Ledger, Process};
use crate::model::{
    Device, Event, EventKind, Extension, HeapWalk, Level, Library, ProcessId, WalkFailure,
    WalkReason,
};

/// A walk gives up sooner, so only a collector that dies in the middle of one takes this long.
const WALK_TIMEOUT: Duration = Duration::from_secs(12);

type WalkOutcome = Result<Box<HeapWalk>, WalkFailure>;

pub struct ServerConfig {
    pub pid: u32,
    /// The level to use if it can be had. Otherwise it is `counters`.
    pub level: Level,
    pub interval: Duration,
    pub pipeline: PipelineConfig,
}

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Request {
    /// The current figures, and the peaks since the last such request. The first reply also names
    /// the library that the job is to load.
    Read,
    /// The telemetry events since the last such request.
    Tick { gpu: Option<u8>, is_last: bool },
    /// The job has caught an OOM error, and wants the path of its bundle.
    Failure { gpu: Option<u8> },
    /// Starts to watch for leaks, and to write a bundle at each OOM.
    Watch { directory: PathBuf, max_bundles: u32 },
    /// The leaks and the bundle that are new since the last such request. The last ends the watch.
    Check { is_last: bool },
    /// Starts to follow the blocks that are allocated from now on.
    Follow,
    /// Leaves the next allocations out of those, or stops doing so.
    Pause { is_paused: bool },
    /// The peak of those blocks, and which are left. A heap walk names their holders.
    NewBlocks { with_walk: bool },
    /// Stops following blocks.
    Unfollow,
    /// Starts a recording, with a checkpoint.
    Record { path: PathBuf },
    /// Ends that recording, with a heap walk.
    StopRecording,
}

/// A request whose reply waits for a heap walk.
struct Deferred {
    request: Request,
    reason: WalkReason,
    deadline: Instant,
    outcome: Option<WalkOutcome>,
}

struct Server {
    process: ProcessId,
    requests: mpsc::UnboundedReceiver<Request>,
    current_request: Option<Request>,
    is_disconnected: bool,
    peaks: HighWaterMarks,
    telemetry: Telemetry,
    ooms: OomCounter,
    library: Option<PreloadedLibrary>,
    deferred: Option<Deferred>,
    leaks: LeakWatch,
    /// A recording that lacks only its heap walk.
    excerpt: Option<Excerpt>,
    /// The blocks that are followed, and how many events had been lost before them.
    new_blocks: Option<(NewBlocks, u64)>,
}

pub fn run(config: ServerConfig) -> Result<()> {
    let ServerConfig { pid, level, interval, pipeline } = config;
    // The job sends a line once it has allowed this process to read its memory.
    std::io::stdin().read_line(&mut String::new())?;
    let selection = TargetQuery::single(pid).resolve()?;
    let capture = (level == Level::Tensor).then_some(CaptureMethod::Auto);
    let probes = capture.map_or_else(|| ProbeConfig::at_most(level), |_| ProbeConfig::default());
    let config =
        SessionConfig::attach_to(&selection, probes, pipeline.with_walks_for_bundles(), interval)?;
    let mut session = Session::attach(SessionConfig { capture, ..config })?;

    let (sender, requests) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        let lines = std::io::stdin().lock().lines().map_while(Result::ok);
        lines
            .map_while(|line| serde_json::from_str(&line).ok())
            .try_for_each(|request| sender.send(request))
    });
    let (process, telemetry) = (selection.target.roots()[0], Telemetry::new(pid, interval, false));
    let mut server = Server {
        process,
        requests,
        current_request: None,
        is_disconnected: false,
        peaks: HighWaterMarks::default(),
        ooms: OomCounter::default(),
        library: session.library.take(),
        telemetry,
        deferred: None,
        leaks: LeakWatch::default(),
        new_blocks: None,
        excerpt: None,
    };
    session.run(&mut server, None)?.finish()
}

impl SessionHandler for Server {
    fn on_tick(&mut self, pipeline: &mut EventPipeline) -> ControlFlow<()> {
        let is_over = |it: &mut Deferred| it.outcome.is_some() || Instant::now() >= it.deadline;
        if let Some(Deferred { request, outcome, .. }) = self.deferred.take_if(is_over) {
            self.reply(pipeline, request, Some(outcome.unwrap_or(Err(WalkFailure::TimedOut))));
        }
        let process = pipeline.ledger.process(self.process);
        stop_if(self.is_disconnected || process.is_some_and(|it| it.exited.is_some()))
    }

    /// A signal to the job's whole group must not take its results away.
    fn on_signal(&mut self, _: Signal) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    async fn next_request(&mut self) -> ProcessId {
        if self.deferred.is_some() {
            // Replies keep the order of their requests.
            std::future::pending::<()>().await;
        }
        self.current_request = self.requests.recv().await;
        self.process
    }

    fn on_events(&mut self, pipeline: &mut EventPipeline, events: Vec<Event>) {
        pipeline.push_with(events, |event, ledger| {
            self.peaks.observe(event, ledger);
            if event.process == self.process {
                self.new_blocks.iter_mut().for_each(|it| it.0.observe(event, ledger));
                self.deferred.iter_mut().for_each(|it| it.observe(event));
            }
        });
    }

    fn on_request(&mut self, pipeline: &mut EventPipeline) {
        let Some(request) = self.current_request.take() else { return self.is_disconnected = true };
        let Some(reason) = self.walk_for(&request, pipeline) else {
            return self.reply(pipeline, request, None);
        };
        pipeline.heap_schedule.request_now(self.process, reason);
        let deadline = Instant::now() + WALK_TIMEOUT;
        self.deferred = Some(Deferred { request, reason, deadline, outcome: None });
    }
}

impl Deferred {
    fn observe(&mut self, event: &Event) {
        match event.as_fact().and_then(Extension::of) {
            Some(Extension::Heap(walk)) if walk.reason == self.reason => {
                self.outcome = Some(Ok(walk))
            }
            Some(Extension::HeapUnreadable(failure)) => self.outcome = Some(Err(failure)),
            _ => {}
        }
    }
}

impl Server {
    /// Why the heap must be walked before the reply to `request`, if it must.
    fn walk_for(&mut self, request: &Request, pipeline: &mut EventPipeline) -> Option<WalkReason> {
        match *request {
            Request::Check { is_last } => {
                let recorder = pipeline.flight_recorder.as_mut();
                // A job that is dying still has the frames that failed, in its traceback.
                if let Some(recorder) = recorder.filter(|it| is_last && it.has_pending()) {
                    recorder.is_held = true;
                    return Some(WalkReason::End);
                }
                let ledger = &pipeline.ledger;
                let bytes = leak_watch::leaked_bytes(ledger, ledger.process(self.process)?);
                self.leaks.is_walk_due(bytes, is_last).then_some(WalkReason::Growth)
            }
            Request::NewBlocks { with_walk: true } => Some(WalkReason::Request),
            Request::StopRecording => {
                self.excerpt = Excerpt::stop(pipeline);
                Some(WalkReason::End)
            }
            _ => None,
        }
    }

    fn reply(&mut self, pipeline: &mut EventPipeline, request: Request, walk: Option<WalkOutcome>) {
        let error_of = |outcome: Result<()>| json!(outcome.err().map(|it| format!("{it:#}")));
        let reply = match request {
            Request::Read => self.read(&pipeline.ledger),
            Request::Tick { gpu, is_last } => self.tick(pipeline, gpu, is_last),
            Request::Failure { gpu } => self.failure(pipeline, gpu),
            Request::Watch { directory, max_bundles } => error_of(self.watch(
                pipeline,
                FlightRecorderConfig { directory, max_bundles, ..<_>::default() },
            )),
            Request::Check { is_last } => self.check(pipeline, walk.is_some(), is_last),
            Request::Follow => {
                self.new_blocks = Some((NewBlocks::default(), pipeline.ledger.lost_events()));
                Value::Null
            }
            Request::Pause { is_paused } => {
                self.new_blocks.iter_mut().for_each(|it| it.0.is_paused = is_paused);
                Value::Null
            }
            Request::NewBlocks { .. } => self.new_blocks(&pipeline.ledger, walk),
            Request::Unfollow => {
                self.new_blocks = None;
                Value::Null
            }
            Request::Record { path } => error_of(Excerpt::start(pipeline, &path)),
            Request::StopRecording => {
                let excerpt = self.excerpt.take().zip(walk);
                error_of(excerpt.map_or(Ok(()), |(it, walk)| it.close(self.process, walk)))
            }
        };
        self.is_disconnected = output::print(format_args!("{reply}\n")).is_err();
    }

    fn watch(&mut self, pipeline: &mut EventPipeline, config: FlightRecorderConfig) -> Result<()> {
        self.leaks = LeakWatch::default();
        pipeline.flush_bundles();
        pipeline.flight_recorder = Some(FlightRecorder::from_now(config, &pipeline.ledger)?);
        pipeline.heap_schedule.walks_at_ooms = true;
        Ok(())
    }

    fn check(&mut self, pipeline: &mut EventPipeline, has_walked: bool, is_last: bool) -> Value {
        let is_post_mortem = pipeline.flight_recorder.as_ref().is_some_and(|it| it.is_held);
        let leaks = (has_walked && !is_post_mortem).then(|| self.leaks.take_new(&pipeline.ledger));
        let bundle = if is_last {
            pipeline.flight_recorder.take().and_then(|mut it| it.flush(&pipeline.ledger))
        } else {
            pipeline.flight_recorder.as_mut().and_then(FlightRecorder::take_written)
        };
        json!({ "leaks": leaks, "bundle": bundle.as_deref().map(Path::to_string_lossy) })
    }

    fn new_blocks(&self, ledger: &Ledger, walk: Option<WalkOutcome>) -> Value {
        let Some(((blocks, lost), process)) =
            self.new_blocks.as_ref().zip(ledger.process(self.process))
        else {
            return json!({ "unknown": "the process is not traced" });
        };
        let unknown = if ledger.lost_events() > *lost || ledger.has_gap_in(process) {
            Some("some of the trace's events were lost")
        } else if !has_torch(process) || ledger.level_of(process) != Level::Tensor {
            Some("PyTorch is not loaded, or memprof's library could not hook it")
        } else {
            let mut gpus = process.accounts().iter().filter(|it| *it.0 != Device::Cpu);
            let reason = "PyTorch is not using its caching allocator, as with cudaMallocAsync";
            gpus.any(|(_, account)| bypasses_pool(account)).then_some(reason)
        };
        json!({
            "unknown": unknown,
            "walk_failure": walk.as_ref().and_then(why_partial),
            "devices": blocks.usage(ledger, walk.and_then(Result::ok).as_deref()),
        })
    }

    /// The node's name for the GPU that the process calls `ordinal`.
    fn node_name(&self, ledger: &Ledger, ordinal: u8) -> DeviceName {
        let process = ledger.process(self.process);
        let known = process.and_then(|it| it.gpus(ledger.gpus()).get(&ordinal).copied());
        DeviceName::Gpu(known.unwrap_or(ordinal.into()))
    }

    fn tick(&mut self, pipeline: &mut EventPipeline, gpu: Option<u8>, is_last: bool) -> Value {
        if is_last {
            pipeline.skip_oom_grace();
        }
        pipeline.check_alerts_now();
        let device = gpu.map_or(DeviceName::Cpu, |gpu| self.node_name(&pipeline.ledger, gpu));
        self.telemetry.tick(&DeviceTotals::new(&pipeline.ledger, Some(device), true));
        self.telemetry.moments.drain(..self.telemetry.moments.len() - 1);
        if is_last {
            self.telemetry.stop();
        }
        json!(std::mem::take(&mut self.telemetry.events))
    }

    fn failure(&mut self, pipeline: &mut EventPipeline, gpu: Option<u8>) -> Value {
        // The trace misses an OOM on the host, or in a framework whose allocator is not read.
        if self.take_new_ooms(&pipeline.ledger) == 0 {
            let device = gpu.map_or(Device::Cpu, Device::Gpu);
            let oom = EventKind::OutOfMemory { device, size: 0, totals: None };
            pipeline.push(vec![Event::new(pipeline.ledger.duration, self.process, oom)]);
            self.take_new_ooms(&pipeline.ledger);
        }
        // The job itself calls this a failure.
        pipeline.skip_oom_grace();
        pipeline.check_alerts_now();
        json!(pipeline.flush_bundles())
    }

    fn take_new_ooms(&mut self, ledger: &Ledger) -> u64 {
        ledger.process(self.process).map_or(0, |process| self.ooms.take_new(process))
    }

    fn read(&mut self, ledger: &Ledger) -> Value {
        let Some(process) = ledger.process(self.process) else {
            return json!({ "devices": {}, "has_gpus": false, "sees_host_tensors": false });
        };
        let is_probed = ledger.level_of(process) == Level::Tensor && ledger.lost_events() == 0;
        let describe = |row: SampleRow| {
            let pool = match row.device {
                DeviceName::Gpu(_) => row.ordinal.map(Device::Gpu),
                _ => Some(Device::Cpu),
            };
            let pool = pool
                .and_then(|device| process.accounts().get(&device))
                .map(|account| &account.pool);
            let figures = json!({
                "allocated": row.allocated,
                "peak_allocated": row.highest_allocated,
                "reserved": row.reserved,
                "used": row.used,
                "peak_used": row.highest_used,
                "allocations": pool.map(|pool| pool.allocated.allocations),
                "frees": pool.map(|pool| pool.allocated.frees),
                "is_exact": is_probed && pool.is_none_or(|pool| pool.totals_source().is_reported() || !pool.totals_source().is_polled()),
            });
            (python_holders::name(row.device, row.ordinal), figures)
        };
        let devices: BTreeMap<String, _> =
            self.peaks.take(ledger, process, 0).into_iter().map(describe).collect();
        let node_names: BTreeMap<_, _> = (0..ledger.gpus().len() as u8)
            .map(|it| (format!("cuda:{it}"), self.node_name(ledger, it)))
            .collect();
        json!({
            "devices": devices,
            "has_gpus": !node_names.is_empty(),
            "node_names": node_names,
            "sees_host_tensors": is_probed && has_torch(process),
            "library": self.library.take().map(|it| json!({ "path": it.path.to_string_lossy(), "config": it.config.to_string() })),
        })
    }
}

fn has_torch(process: &Process) -> bool {
    process.libraries.iter().any(|it| it.library == Library::Torch)
}

/// Whether the framework's tensors come straight from the driver.
fn bypasses_pool(account: &Account) -> bool {
    let calls_driver =
        account.stream_ordered.is_used() || account.framework_calls.entries().next().is_some();
    calls_driver && !account.pool.allocated.is_used()
}

fn why_partial(walk: &WalkOutcome) -> Option<&'static str> {
    match walk {
        Ok(walk) if walk.is_cut => Some("the heap walk stopped at its limit"),
        Ok(walk) => walk.was_busy.then_some("another thread kept changing the heap"),
        Err(failure) => Some(failure.reason()),
    }
}
