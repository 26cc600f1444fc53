use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::{Args, Parser, Subcommand, ValueEnum};

use super::progress;
use crate::analysis::Detail;
use crate::cli::linux::diagnose;
use crate::cli::linux::options::{Format, PipelineOptions, ReportOptions, parse};
use crate::export::legacy;
use crate::files::{input, output, plots};
use crate::session::PipelineConfig;
use crate::session::diagnose::Tool;
use crate::session::node::device_or_host;
use crate::session::telemetry::{self, Describe, TelemetryConfig};
use crate::view;

/// Monitors GPU memory, with the commands and files of gpu-memory-profiler. For call sites and OOM causes, use `memprof`.
#[derive(Parser)]
#[command(name = "gpumemprof", version)]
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
        /// Show only this GPU
        #[arg(long, value_name = "N")]
        device: Option<String>,
        /// Also show UUIDs, PCI addresses and full command lines
        #[arg(long)]
        detailed: bool,
        /// Also show the memory of this process
        #[arg(long, value_delimiter = ',')]
        pid: Vec<u32>,
    },
    /// Take memory snapshots for a fixed time
    Monitor {
        #[command(flatten)]
        sampling: Sampling,
        /// How long to monitor, in seconds or with a unit
        #[arg(long, value_name = "TIME", default_value = "10", value_parser = parse::duration)]
        duration: Duration,
    },
    /// Record memory changes and alerts until stopped
    #[command(mut_arg("threshold", |it| it.help("Alert when the traced processes together hold more than this on the device, in MiB or with a unit")))]
    Track {
        #[command(flatten)]
        sampling: Sampling,
        /// Stop after this time, in seconds or with a unit [default: at Ctrl-C]
        #[arg(long, value_name = "TIME", value_parser = parse::duration)]
        duration: Option<Duration>,
        #[command(flatten)]
        pipeline: PipelineOptions,
    },
    /// Analyze a file from monitor or track, a bundle, or a memprof recording
    Analyze {
        /// The file to analyze
        file: PathBuf,
        /// Write the report to this file instead of standard output
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Format of the report
        #[arg(long, default_value = "json")]
        format: Format,
        /// Also write the dashboard and every plot to --plot-dir
        #[arg(long)]
        visualization: bool,
        /// Directory for the files of --visualization
        #[arg(long, value_name = "DIR", default_value = "plots")]
        plot_dir: PathBuf,
    },
    /// Trace briefly and write a diagnostic bundle. Exits with 2 if it finds a memory risk
    Diagnose(diagnose::Arguments),
}

#[derive(Args)]
struct Sampling {
    /// Measure this process and its descendants [default: every process on the device]
    #[arg(long, value_delimiter = ',')]
    pid: Vec<u32>,
    /// The GPU to measure [default: the GPU in use, or the host if there is none]
    #[arg(long, value_name = "N")]
    device: Option<String>,
    /// Time between samples, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "0.1", value_parser = parse::interval)]
    interval: Duration,
    /// Write the results to this file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Output format [default: from the extension of --output, else csv]
    #[arg(long)]
    format: Option<Layout>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Layout {
    Csv,
    Json,
}

impl Sampling {
    fn is_json(&self) -> bool {
        self.format.map_or(self.output.as_deref().map(Format::of) == Some(Format::Json), |it| {
            it == Layout::Json
        })
    }

    fn config(
        &self,
        duration: Option<Duration>,
        pipeline: PipelineConfig,
        describe: Describe,
    ) -> TelemetryConfig<'_> {
        TelemetryConfig {
            pids: &self.pid,
            device: self.device.as_deref(),
            duration,
            interval: self.interval,
            output: self.output.as_deref(),
            pipeline,
            is_sampled: false,
            describe,
        }
    }
}

impl Cli {
    pub fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Info { device, detailed, pid } => super::info::run(
                device_or_host(device.as_deref()).filter(|_| device.is_some()),
                detailed,
                &pid,
            ),
            Command::Monitor { sampling, duration } => telemetry::run(
                sampling.config(
                    Some(duration),
                    PipelineConfig::default(),
                    progress::gpumemprof_monitor,
                ),
                |telemetry, out| {
                    let exported =
                        output::compact_time(SystemTime::now()).replace('T', "_").replace('Z', "");
                    legacy::write_snapshots(telemetry, &exported, sampling.is_json(), out)
                },
            ),
            Command::Track { sampling, duration, pipeline } => telemetry::run(
                sampling.config(duration, pipeline.config()?, progress::gpumemprof_track),
                |telemetry, out| legacy::write_events(&telemetry.events, sampling.is_json(), out),
            ),
            Command::Analyze { file, output, format, visualization, plot_dir } => analyze(
                file,
                &ReportOptions { format: Some(format), output },
                visualization.then_some(&plot_dir),
            ),
            Command::Diagnose(arguments) => return diagnose::run(arguments, Tool::Gpumemprof),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

fn analyze(file: PathBuf, report: &ReportOptions, plot_dir: Option<&Path>) -> Result<()> {
    let (traces, timeline_points) = (
        input::traces(std::slice::from_ref(&file))?,
        (report.format() == Format::Txt).then_some(view::TIMELINE_COLUMNS),
    );
    let summary = input::report(&traces, Detail { timeline_points, ..Detail::default() }, true)?;
    report.write(&summary, view::full_report(&summary))?;
    plot_dir.map_or(Ok(()), |directory| {
        plots::write_all(&plots::read_dashboard(&traces, &[file])?, directory)
    })
}
