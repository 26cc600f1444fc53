use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use super::progress;
use crate::analysis::{AllocationCounts, Detail};
use crate::cli::linux::diagnose;
use crate::cli::linux::options::{self, parse};
use crate::export::legacy;
use crate::files::{input, output, plots};
use crate::session::PipelineConfig;
use crate::session::diagnose::Tool;
use crate::session::telemetry::{self, TelemetryConfig};
use crate::view;
use crate::view::plot::{Kind, Style};

/// Monitors TensorFlow's memory, with the commands and files of gpu-memory-profiler. For call sites and OOM causes, use `memprof`.
#[derive(Parser)]
#[command(name = "tfmemprof", version)]
pub struct Cli {
    /// Print debug logs
    #[arg(short, long, global = true)]
    pub verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the system, its GPUs, and the installed frameworks
    Info {
        /// Also show the memory of this process
        #[arg(long, value_delimiter = ',')]
        pid: Vec<u32>,
    },
    /// Sample memory usage until stopped
    Monitor {
        #[command(flatten)]
        sampling: Sampling,
        /// Alert when memory usage exceeds this, in MiB or with a unit
        #[arg(long, value_name = "MIB", value_parser = parse::mebibytes)]
        threshold: Option<u64>,
        /// Write the results to this JSON file
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Sample memory usage until stopped, and save an event for each sample
    Track {
        #[command(flatten)]
        sampling: Sampling,
        /// Alert when memory usage exceeds this, in MiB or with a unit
        #[arg(long, value_name = "MIB", default_value = "4000", value_parser = parse::mebibytes)]
        threshold: u64,
        /// Write the results to this JSON file
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Analyze a file from monitor or track, a bundle, or a memprof recording
    Analyze(Analysis),
    /// Trace briefly and write a diagnostic bundle. Exits with 2 if it finds a memory risk
    Diagnose(diagnose::Arguments),
}

#[derive(Args)]
struct Sampling {
    /// Measure this process and its descendants [default: every process on the device]
    #[arg(long, value_delimiter = ',')]
    pid: Vec<u32>,
    /// The device to measure: /GPU:N or /CPU:0
    #[arg(long, default_value = "/GPU:0")]
    device: String,
    /// Time between samples, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "1", value_parser = parse::interval)]
    interval: Duration,
    /// Stop after this time, in seconds or with a unit [default: at Ctrl-C]
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    duration: Option<Duration>,
}

#[derive(Args)]
struct Analysis {
    /// The file to analyze
    #[arg(long, value_name = "FILE")]
    input: PathBuf,
    /// End the report with a verdict on memory leaks
    #[arg(long)]
    detect_leaks: bool,
    /// Add efficiency scores and recommendations
    #[arg(long)]
    optimize: bool,
    /// Plot the timeline to memory_timeline.png
    #[arg(long)]
    visualize: bool,
    /// Also write the full report to this file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

impl Cli {
    pub fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Info { pid } => super::info::run(None, false, &pid),
            Command::Monitor { sampling, threshold, output } => {
                sampling.run(threshold, output.as_deref(), false)
            }
            Command::Track { sampling, threshold, output } => {
                sampling.run(Some(threshold), Some(&output), true)
            }
            Command::Analyze(analysis) => analysis.run(),
            Command::Diagnose(arguments) => return diagnose::run(arguments, Tool::Tfmemprof),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

impl Sampling {
    fn run(&self, threshold: Option<u64>, output: Option<&Path>, has_events: bool) -> Result<()> {
        let mut pipeline = PipelineConfig::default();
        pipeline.alerts.thresholds.bytes = threshold;
        let (pids, device, duration, interval) =
            (&self.pid, Some(&*self.device), self.duration, self.interval);
        let config = TelemetryConfig {
            pids,
            device,
            duration,
            interval,
            output,
            pipeline,
            is_sampled: true,
            describe: if has_events {
                progress::tfmemprof_track
            } else {
                progress::tfmemprof_monitor
            },
        };
        telemetry::run(config, |telemetry, out| {
            legacy::write_tensorflow(telemetry, threshold, has_events, out)
        })
    }
}

impl Analysis {
    fn run(&self) -> Result<()> {
        let traces = input::traces(std::slice::from_ref(&self.input))?;
        let mut summary = input::report(
            &traces,
            Detail { timeline_points: Some(view::TIMELINE_COLUMNS), ..Detail::default() },
            true,
        )?;
        let mut counts = AllocationCounts::default();
        traces.iter().try_for_each(|trace| trace.play(&mut |event| counts.observe(event)))?;
        let basics = format!("{}{}", view::peak_and_average(&summary), counts.lines(&summary));
        let verdict = format!("\n{}\n", view::leak_verdict(&summary));
        if let Some(path) = &self.report {
            output::write_file(
                path,
                options::Format::of(path).render(
                    &summary,
                    format_args!("{basics}\n{}{verdict}", view::full_report(&summary)),
                )?,
            )?;
        }
        summary.optimization.take_if(|_| !self.optimize);
        output::print(format_args!(
            "{basics}\n{}{}",
            view::findings(&summary),
            if self.detect_leaks { &verdict } else { "" }
        ))?;
        if self.visualize {
            plots::write(
                &plots::read(&traces, Kind::Timeline, None)?,
                Kind::Timeline,
                &Style::default(),
                Path::new("memory_timeline.png"),
            )?;
        }
        Ok(())
    }
}
