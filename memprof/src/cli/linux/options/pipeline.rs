//! The flags for heap walks, alerts and the flight recorder.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, value_parser};
use nix::sys::signal::Signal;

use super::parse;
use crate::cli::options::ThresholdOptions;
use crate::session::{AlertConfig, FlightRecorderConfig, HeapPolicy, PipelineConfig};

#[derive(Args)]
pub struct PipelineOptions {
    /// Do not read the job's Python heap, which names the variables that hold its tensors
    #[arg(long, help_heading = None::<&str>)]
    no_heap: bool,
    #[command(flatten)]
    pub alerts: AlertOptions,
    #[command(flatten)]
    pub flight_recorder: FlightRecorderOptions,
}

impl PipelineOptions {
    pub fn config(&self) -> Result<PipelineConfig> {
        let (flags, config) = (&self.flight_recorder, self.flight_recorder.config());
        if !flags.oom_flight_recorder
            && config.directory != FlightRecorderConfig::default().directory
        {
            log::warn!("--oom-dump-dir gets no bundles without --oom-flight-recorder");
        }
        Ok(PipelineConfig {
            alerts: self.alerts.config()?,
            flight_recorder: flags.oom_flight_recorder.then_some(config),
            redact_commands: false,
            heap: self.heap_policy(HeapPolicy::Trace),
        })
    }

    pub fn heap_policy(&self, usual: HeapPolicy) -> HeapPolicy {
        if self.no_heap { HeapPolicy::Never } else { usual }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Alerts")]
pub struct AlertOptions {
    #[command(flatten)]
    thresholds: ThresholdOptions,
    /// Run this shell command at each alert, with the alert as JSON on its standard input
    #[arg(long, value_name = "COMMAND")]
    on_alert: Option<String>,
    /// At each alert, report the idle cache that could be reclaimed. A job that has imported memprof, gpumemprof or tfmemprof is made to free it, which is unsafe while it captures a CUDA graph
    #[arg(long)]
    watchdog: bool,
    /// When a threshold is crossed, send this signal (such as USR1) to the process that holds the most memory. An OOM sends none. Needs --watchdog
    #[arg(long, value_name = "SIGNAL", requires = "watchdog", value_parser = parse::signal)]
    watchdog_signal: Option<Signal>,
}

impl AlertOptions {
    pub fn config(&self) -> Result<AlertConfig> {
        Ok(AlertConfig {
            thresholds: self.thresholds.if_given()?.unwrap_or_default(),
            on_alert: self.on_alert.clone(),
            watchdog: self.watchdog,
            watchdog_signal: self.watchdog_signal,
        })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Flight recorder")]
pub struct FlightRecorderOptions {
    /// Write a post-mortem bundle each time that a process runs out of memory (OOM)
    #[arg(long)]
    oom_flight_recorder: bool,
    /// Directory for the OOM bundles
    #[arg(long, value_name = "DIR", default_value = "oom_dumps")]
    oom_dump_dir: PathBuf,
    /// Number of recent events in each OOM bundle
    #[arg(long, value_name = "EVENTS", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=10_000_000))]
    oom_buffer_size: u32,
    /// Maximum number of OOM bundles to keep. The oldest are deleted first
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    oom_max_dumps: u32,
    /// Maximum total size of the OOM bundles. The newest is always kept
    #[arg(long, value_name = "MIB", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    oom_max_total_mb: u32,
}

impl FlightRecorderOptions {
    pub fn config(&self) -> FlightRecorderConfig {
        FlightRecorderConfig {
            directory: self.oom_dump_dir.clone(),
            max_events: self.oom_buffer_size as usize,
            max_bundles: self.oom_max_dumps,
            max_total_bytes: u64::from(self.oom_max_total_mb) << 20,
        }
    }
}
