//! The session behind `monitor` and `track` of `gpumemprof` and `tfmemprof`: one device's totals,
//! at each interval.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal as _, Write as _};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::config::{PipelineConfig, ProbeConfig, SessionConfig};
use super::handler::{SessionHandler, UntilExit};
use super::lifecycle::Session;
use super::node;
use super::pipeline::EventPipeline;
use super::selection::TargetQuery;
use crate::analysis::{DeviceName, DeviceTotals};
use crate::export::legacy::{EventType, Telemetry, TelemetrySample};
use crate::files::output;
use crate::ledger::Ledger;
use crate::model::words::{count, duration, size};
use crate::model::{Alert, AlertKind, Event, Fact, Level, ProcessId};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub struct TelemetryConfig<'a> {
    pub pids: &'a [u32],
    pub device: Option<&'a str>,
    pub duration: Option<Duration>,
    pub interval: Duration,
    pub output: Option<&'a Path>,
    pub pipeline: PipelineConfig,
    /// Whether each tick gives an event, changed or not.
    pub is_sampled: bool,
    pub describe: Describe,
}

/// Words the running figure, which a pipe gets in place of the terminal's status line.
pub type Describe = fn(&Telemetry, &TelemetrySample) -> String;

struct Ticker {
    until_exit: UntilExit,
    telemetry: Telemetry,
    device: Option<DeviceName>,
    has_named_pids: bool,
    interval: Duration,
    last_tick: Option<Instant>,
    /// gpu-memory-profiler applies this to the device's total, not to each process.
    threshold: Option<u64>,
    is_over_threshold: bool,
    describe: Option<Describe>,
    last_progress: Option<Instant>,
}

/// Traces, calls `write` to fill the output file, and prints the totals.
pub fn run(
    config: TelemetryConfig,
    write: impl FnOnce(&Telemetry, &mut BufWriter<&mut File>) -> Result<()>,
) -> Result<()> {
    let TelemetryConfig {
        pids,
        device,
        duration,
        interval,
        output,
        mut pipeline,
        is_sampled,
        describe,
    } = config;
    let selection = TargetQuery { pids: pids.into(), ..TargetQuery::default() }.resolve()?;
    let device = node::device_or_host(device)
        .map(|wanted| node::select_device(&mut node::describe(true), wanted))
        .transpose()?;
    output.map(output::check_writable).transpose()?;
    // Only probes see the size of a failed request.
    let level = if pipeline.flight_recorder.is_some() { Level::Driver } else { Level::Counters };
    let (threshold, has_watchdog) =
        (pipeline.alerts.thresholds.bytes.take(), pipeline.alerts.watchdog);
    let (probes, pipeline) = (ProbeConfig::at_most(level), pipeline.with_walks_for_bundles());
    let session =
        Session::attach(SessionConfig::attach_to(&selection, probes, pipeline, interval)?)?;
    let start_message = format!("Tracking {}. Ctrl-C stops.", selection.description);
    let pid = pids.first().copied().unwrap_or(std::process::id());
    let mut ticker = Ticker {
        until_exit: UntilExit::new(&selection.target, Some(start_message)),
        telemetry: Telemetry::new(pid, interval, is_sampled),
        device,
        has_named_pids: !pids.is_empty(),
        interval,
        last_tick: None,
        threshold,
        is_over_threshold: false,
        describe: (!io::stdout().is_terminal()).then_some(describe),
        last_progress: None,
    };
    let stopped = session.run(&mut ticker, duration)?;
    ticker.tick(&stopped.ledger);
    ticker.telemetry.stop();
    if let Some(path) = output {
        output::write_with(path, |file| {
            let mut out = BufWriter::new(file);
            write(&ticker.telemetry, &mut out)?;
            Ok(out.flush()?)
        })?;
    }
    output::print(closing_report(&ticker.telemetry, has_watchdog, output))?;
    stopped.finish()
}

fn closing_report(telemetry: &Telemetry, has_watchdog: bool, output: Option<&Path>) -> String {
    let alerts = [EventType::Warning, EventType::Critical, EventType::Error];
    let mut text = format!(
        "Peak memory: {}\nAverage memory: {}\nDuration: {}\nSamples collected: {}\nAlerts: {}\n",
        size(telemetry.peak()),
        size(telemetry.average() as u64),
        duration(telemetry.duration()),
        count(telemetry.moments.len() as u64),
        count(telemetry.count_events(&alerts)),
    );
    if has_watchdog {
        let cleanups = count(telemetry.count_events(&[EventType::Cleanup]));
        text += &format!("Automatic cleanups: {cleanups}\n");
    }
    text.extend(output.map(|path| format!("Results saved to {}\n", path.display())));
    text
}

impl Ticker {
    /// If no device was named, this is GPU 0 until the job allocates, and then always that device.
    fn totals<'a>(&mut self, ledger: &'a Ledger) -> DeviceTotals<'a> {
        let totals = DeviceTotals::new(ledger, self.device, self.has_named_pids);
        if self.device.is_none() && totals.device == DeviceName::Cpu {
            return DeviceTotals::new(ledger, Some(DeviceName::Gpu(0)), self.has_named_pids);
        }
        self.device = self.device.or((totals.current().allocated > 0).then_some(totals.device));
        totals
    }

    fn tick(&mut self, ledger: &Ledger) {
        let totals = self.totals(ledger);
        self.telemetry.tick(&totals);
    }

    fn print_progress(&mut self) {
        let is_due = self.last_progress.is_none_or(|last| last.elapsed() >= PROGRESS_INTERVAL);
        if let (Some(describe), Some(now), true) =
            (self.describe, self.telemetry.moments.last(), is_due)
        {
            self.last_progress = Some(Instant::now());
            // The closing report meets the same error, after the output file is written.
            let _ = output::print(describe(&self.telemetry, now) + "\n");
        }
    }

    fn check_threshold(&mut self, pipeline: &mut EventPipeline) {
        let totals = self.totals(&pipeline.ledger);
        let (bytes, limit) = (totals.current().allocated, self.threshold);
        let is_over = limit.is_some_and(|limit| bytes > limit);
        if !std::mem::replace(&mut self.is_over_threshold, is_over) && is_over {
            let gpu = if let DeviceName::Gpu(gpu) = totals.device { Some(gpu) } else { None };
            log::info!(
                "Alert: {} holds {}, past {}.",
                totals.device,
                size(bytes),
                size(limit.unwrap_or(0))
            );
            let alert = Alert {
                kind: AlertKind::Threshold,
                gpu,
                pid: None,
                bytes,
                limit,
                reclaimable: None,
            };
            pipeline.push(vec![Event::fact(
                pipeline.ledger.duration,
                ProcessId::NODE,
                Fact::Alert(alert),
            )]);
        }
    }
}

impl SessionHandler for Ticker {
    fn on_start(&mut self) {
        self.until_exit.on_start();
    }

    fn on_tick(&mut self, pipeline: &mut EventPipeline) -> ControlFlow<()> {
        let has_sample = pipeline.ledger.node.resident.current().is_some();
        if has_sample && self.last_tick.is_none_or(|last| last.elapsed() >= self.interval * 19 / 20)
        {
            self.last_tick = Some(Instant::now());
            self.check_threshold(pipeline);
            self.tick(&pipeline.ledger);
            self.print_progress();
        }
        self.until_exit.on_tick(pipeline)
    }
}
