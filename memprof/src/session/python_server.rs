//! The engine behind the Python package: traces the process that started it, and replies to each
//! line of JSON on standard input with another.

use std::collections::BTreeMap;
use std::io::BufRead as _;
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::config::{CaptureMethod, PipelineConfig, ProbeConfig, SessionConfig};
use super::handler::{SessionHandler, stop_if};
use super::lifecycle::Session;
use super::pipeline::EventPipeline;
use super::selection::TargetQuery;
use super::tracers::PreloadedLibrary;
use crate::analysis::{DeviceName, DeviceTotals, HighWaterMarks, OomCounter, SampleRow};
use crate::export::legacy::Telemetry;
use crate::files::output;
use crate::ledger::Ledger;
use crate::model::{Device, Event, EventKind, Level, Library, ProcessId};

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
    };
    session.run(&mut server, None)?.finish()
}

impl SessionHandler for Server {
    fn on_tick(&mut self, pipeline: &mut EventPipeline) -> ControlFlow<()> {
        let process = pipeline.ledger.process(self.process);
        stop_if(self.is_disconnected || process.is_some_and(|it| it.exited.is_some()))
    }

    /// A signal to the job's whole group must not take its results away.
    fn on_signal(&mut self, _: Signal) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    async fn next_request(&mut self) -> ProcessId {
        self.current_request = self.requests.recv().await;
        self.process
    }

    fn on_events(&mut self, pipeline: &mut EventPipeline, events: Vec<Event>) {
        pipeline.apply_with(events, |event, ledger| self.peaks.observe(event, ledger));
    }

    fn on_request(&mut self, pipeline: &mut EventPipeline) {
        let reply = match self.current_request.take() {
            Some(Request::Read) => self.read(&pipeline.ledger),
            Some(Request::Tick { gpu, is_last }) => self.tick(pipeline, gpu, is_last),
            Some(Request::Failure { gpu }) => self.failure(pipeline, gpu),
            None => return self.is_disconnected = true,
        };
        self.is_disconnected = output::print(format_args!("{reply}\n")).is_err();
    }
}

impl Server {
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
        let has_torch = process.libraries.iter().any(|it| it.library == Library::Torch);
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
            (
                if row.device == DeviceName::Cpu {
                    "cpu".into()
                } else {
                    format!("cuda:{}", row.ordinal.unwrap_or(0))
                },
                figures,
            )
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
            "sees_host_tensors": is_probed && has_torch,
            "library": self.library.take().map(|it| json!({ "path": it.path.to_string_lossy(), "config": it.config.to_string() })),
        })
    }
}
