use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::{Args, Parser, Subcommand, ValueEnum};

use super::watch::{Watch, device_or_host};
use crate::analysis::{self, Detail};
use crate::cli::book::WatchOptions;
use crate::cli::options::{self, Format, Report};
use crate::cli::{bundle, diagnose, input, plot};
use crate::export::legacy;
use crate::view;

/// Watches GPU memory, with the commands and files of gpu-memory-profiler. `memprof` does more.
#[derive(Parser)]
#[command(name = "gpumemprof", version)]
pub struct Cli {
    /// Log what it does
    #[arg(short, long, global = true)]
    pub verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the system, its GPUs, and the frameworks that are installed
    Info {
        #[arg(long, value_name = "N")]
        device: Option<String>,
        #[arg(long)]
        detailed: bool,
        /// Show what this process holds too
        #[arg(long, value_delimiter = ',')]
        pid: Vec<u32>,
    },
    /// Take snapshots for a while
    Monitor {
        #[command(flatten)]
        sampling: Sampling,
        #[arg(long, value_name = "S", default_value = "10", value_parser = options::duration)]
        duration: Duration,
    },
    /// Record changes and alerts until stopped
    Track {
        #[command(flatten)]
        sampling: Sampling,
        #[arg(long, value_name = "S", value_parser = options::duration)]
        duration: Option<Duration>,
        #[command(flatten)]
        watch: WatchOptions,
    },
    /// Analyze a file from monitor or track, a bundle, or a memprof recording
    Analyze {
        file: PathBuf,
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
        #[arg(long, default_value = "json")]
        format: Format,
        #[arg(long)]
        visualization: bool,
        #[arg(long, value_name = "DIR", default_value = "plots")]
        plot_dir: PathBuf,
    },
    /// Write a bundle to pass on, and exit with 2 at a risk
    Diagnose(diagnose::Arguments),
}

#[derive(Args)]
struct Sampling {
    /// A process, with its descendants [default: all on the device]
    #[arg(long, value_delimiter = ',')]
    pid: Vec<u32>,
    /// [default: the GPU in use, or with none the host]
    #[arg(long, value_name = "N")]
    device: Option<String>,
    #[arg(long, value_name = "S", default_value = "0.1", value_parser = options::interval)]
    interval: Duration,
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// [default: by the output's extension, else csv]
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

    fn watch(&self, duration: Option<Duration>, options: WatchOptions) -> Watch<'_> {
        let (pids, device, output) = (&self.pid, self.device.as_deref(), self.output.as_deref());
        Watch {
            pids,
            device,
            duration,
            interval: self.interval,
            output,
            options,
            is_sampled: false,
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
            Command::Monitor { sampling, duration } => {
                sampling.watch(Some(duration), options::defaults()).run(|telemetry, out| {
                    let exported =
                        bundle::compact_time(SystemTime::now()).replace('T', "_").replace('Z', "");
                    legacy::write_snapshots(telemetry, &exported, sampling.is_json(), out)
                })
            }
            Command::Track { sampling, duration, watch } => {
                sampling.watch(duration, watch).run(|telemetry, out| {
                    legacy::write_events(&telemetry.events, sampling.is_json(), out)
                })
            }
            Command::Analyze { file, output, format, visualization, plot_dir } => analyze(
                file,
                &Report { format: Some(format), output },
                visualization.then_some(&plot_dir),
            ),
            Command::Diagnose(mut arguments) => {
                arguments.device = device_or_host(arguments.device.as_deref()).map(str::to_owned);
                return diagnose::run(&arguments.without_need_of_root(), "gpumemprof");
            }
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

fn analyze(file: PathBuf, report: &Report, plots: Option<&Path>) -> Result<()> {
    let (files, timeline_points) =
        ([file], (report.format() == Format::Txt).then_some(view::TIMELINE_COLUMNS));
    let mut summary = input::summary(&files, Detail { timeline_points, ..Detail::default() })?;
    summary.optimization = Some(analysis::optimize(&summary));
    report.write(&summary, view::report(&summary))?;
    plots.map_or(Ok(()), |folder| plot::write_all(&input::story(&files)?, folder))
}
