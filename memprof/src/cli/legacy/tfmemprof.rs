use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use super::watch::{Watch, device_or_host};
use crate::analysis::{self, Detail};
use crate::cli::book::WatchOptions;
use crate::cli::{diagnose, input, options, output, plot};
use crate::export::legacy;
use crate::view;
use crate::view::plot::{Kind, Style};

/// Watches TensorFlow's memory, with the commands and files of gpu-memory-profiler. `memprof` does more.
#[derive(Parser)]
#[command(name = "tfmemprof", version)]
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
        /// Show what this process holds too
        #[arg(long, value_delimiter = ',')]
        pid: Vec<u32>,
    },
    /// Take samples until stopped
    Monitor {
        #[command(flatten)]
        sampling: Sampling,
        /// Alert above this many MiB
        #[arg(long, value_name = "MIB", value_parser = options::mebibytes)]
        threshold: Option<u64>,
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// The same, with an event for each sample
    Track {
        #[command(flatten)]
        sampling: Sampling,
        #[arg(long, value_name = "MIB", default_value = "4000", value_parser = options::mebibytes)]
        threshold: u64,
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Analyze a file from monitor or track, a bundle, or a memprof recording
    Analyze(Analysis),
    /// Write a bundle to pass on, and exit with 2 at a risk
    Diagnose(diagnose::Arguments),
}

#[derive(Args)]
struct Sampling {
    /// A process, with its descendants [default: all on the device]
    #[arg(long, value_delimiter = ',')]
    pid: Vec<u32>,
    /// /GPU:N or /CPU:0
    #[arg(long, default_value = "/GPU:0")]
    device: String,
    #[arg(long, value_name = "S", default_value = "1", value_parser = options::interval)]
    interval: Duration,
    #[arg(long, value_name = "S", value_parser = options::duration)]
    duration: Option<Duration>,
}

#[derive(Args)]
struct Analysis {
    #[arg(long, value_name = "FILE")]
    input: PathBuf,
    /// End with a verdict on leaks
    #[arg(long)]
    detect_leaks: bool,
    /// Add scores and recommendations
    #[arg(long)]
    optimize: bool,
    /// Write memory_timeline.png
    #[arg(long)]
    visualize: bool,
    /// Also write the whole report to this file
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
            Command::Diagnose(mut arguments) => {
                arguments.device = device_or_host(arguments.device.as_deref()).map(str::to_owned);
                return diagnose::run(&arguments.without_need_of_root(), "tfmemprof");
            }
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

impl Sampling {
    fn run(&self, threshold: Option<u64>, output: Option<&Path>, has_events: bool) -> Result<()> {
        let mut options: WatchOptions = options::defaults();
        options.alerts.thresholds.threshold = threshold;
        let (pids, device, duration, interval) =
            (&self.pid, Some(&*self.device), self.duration, self.interval);
        let watch = Watch { pids, device, duration, interval, output, options, is_sampled: true };
        watch.run(|telemetry, out| legacy::write_tensorflow(telemetry, threshold, has_events, out))
    }
}

impl Analysis {
    fn run(&self) -> Result<()> {
        let files = std::slice::from_ref(&self.input);
        let mut summary = input::summary(
            files,
            Detail { timeline_points: Some(view::TIMELINE_COLUMNS), ..Detail::default() },
        )?;
        summary.optimization = Some(analysis::optimize(&summary));
        let (basics, verdict) =
            (view::basics(&summary), format!("\n{}\n", view::leak_verdict(&summary)));
        if let Some(path) = &self.report {
            output::write_report(
                path,
                options::Format::of(path).render(
                    &summary,
                    format_args!("{basics}\n{}{verdict}", view::report(&summary)),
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
            plot::write(
                &input::story(files)?,
                Kind::Timeline,
                &Style::default(),
                Path::new("memory_timeline.png"),
            )?;
        }
        Ok(())
    }
}
