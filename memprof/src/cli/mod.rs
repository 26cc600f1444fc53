//! The commands, one file each: the only place that wires the parts together.

mod agent;
mod alarm;
mod analyze;
mod book;
mod budget;
mod bundle;
mod cleanup;
mod compare;
mod diagnose;
mod dump;
mod export;
mod feed;
mod flight;
mod info;
mod input;
mod legacy;
mod options;
mod output;
mod plot;
mod run;
mod serve;
mod session;
mod signals;
mod top;
mod track;
mod whom;

use std::io::Write as _;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory as _, Parser, Subcommand};
use log::LevelFilter;

use crate::capture;
use crate::model::Level;

/// Traces GPU memory from outside the job, with no change to it and no restart.
#[derive(Parser)]
#[command(name = "memprof", version, propagate_version = true)]
struct Cli {
    /// Log what memprof does
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the host, its devices, who is on them, and which levels work here
    Info(info::Arguments),
    /// Run a command and trace it, children included, from its first allocation
    Run(run::Arguments),
    /// Trace running processes, or the whole node
    Track {
        #[command(flatten)]
        arguments: track::Arguments,
        #[command(flatten)]
        probes: options::ProbeOptions,
    },
    /// Record counters alone, which needs no root and costs the job nothing
    Monitor(track::Arguments),
    /// Show what running processes hold now, and where their threads are. It needs no eBPF and pauses nothing
    Dump(dump::Arguments),
    /// Say who held the memory in a recording, what is wrong and what to change
    Analyze(analyze::Arguments),
    /// Show how two recordings differ, in their peaks and by line
    Compare(compare::Arguments),
    /// Watch for a moment, write a bundle to pass on, and exit with 2 at a risk
    Diagnose(diagnose::Arguments),
    /// Draw recordings: a dashboard that works offline, or one plot
    Plot(plot::Arguments),
    /// Write a recording in another tool's format
    Export(export::Arguments),
    /// Watch the node's GPUs and processes on a live screen, or look through a recording
    Top(top::Arguments),
    /// Watch the node for months: a rolling recording, OOM bundles, and metrics for Prometheus
    Agent(agent::Arguments),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
    /// The engine of the Python package
    #[command(hide = true)]
    Serve(serve::Arguments),
    /// The privileged half of `run` and `track`
    #[command(hide = true)]
    Collect {
        #[arg(long)]
        connect: Option<String>,
    },
}

/// It is also the older tool's commands, by the name that it is started under.
pub fn main() -> ExitCode {
    let mut words: Vec<_> = std::env::args_os().collect();
    let name =
        words.first().and_then(|word| std::path::Path::new(word).file_name()).unwrap_or_default();
    match name.to_str() {
        Some("gpumemprof") => {
            start(words, |cli: &legacy::Gpumemprof| cli.verbose, legacy::Gpumemprof::run)
        }
        Some("tfmemprof") => {
            start(words, |cli: &legacy::Tfmemprof| cli.verbose, legacy::Tfmemprof::run)
        }
        name => {
            if name == Some("gpu-profiler") {
                words.insert(1, "top".into());
            }
            start(words, |cli: &Cli| cli.verbose, |cli| dispatch(cli.command))
        }
    }
}

fn start<T: Parser>(
    words: Vec<std::ffi::OsString>,
    is_verbose: fn(&T) -> bool,
    run: fn(T) -> Result<ExitCode>,
) -> ExitCode {
    let cli = match T::try_parse_from(words) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            // clap would exit with 2, which here means a risk.
            return if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    start_logging(is_verbose(&cli));
    run(cli).unwrap_or_else(|error| {
        log::error!("{error:#}");
        ExitCode::FAILURE
    })
}

fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Run(arguments) => return run::run(arguments),
        Command::Info(arguments) => info::run(&arguments),
        Command::Track { arguments, probes } => track::run(&arguments, &probes),
        Command::Monitor(arguments) => {
            track::run(&arguments, &options::ProbeOptions::at(Level::Counters))
        }
        Command::Agent(arguments) => agent::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "memprof", &mut script);
            output::print(String::from_utf8_lossy(&script))
        }
        Command::Manual { folder } => Ok(clap_mangen::generate_to(Cli::command(), folder)?),
        Command::Plot(arguments) => plot::run(&arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Dump(arguments) => dump::run(&arguments),
        Command::Analyze(arguments) => return analyze::run(&arguments),
        Command::Compare(arguments) => return compare::run(&arguments),
        Command::Diagnose(arguments) => return diagnose::run(&arguments, "memprof"),
        Command::Collect { connect } => {
            capture::serve(capture::connect_to_memprof(connect.as_deref())?)
        }
    }
    .map(|()| ExitCode::SUCCESS)
}

fn start_logging(verbose: bool) {
    env_logger::Builder::new()
        .filter_level(if verbose { LevelFilter::Debug } else { LevelFilter::Off })
        .filter_module("aya_obj", LevelFilter::Off)
        .filter_module("aya::", LevelFilter::Off)
        .filter_module("memprof", if verbose { LevelFilter::Debug } else { LevelFilter::Info })
        .format(|out, record| {
            let prefix = match record.level() {
                log::Level::Error => "memprof: error: ",
                log::Level::Warn => "memprof: warning: ",
                log::Level::Info => "",
                log::Level::Debug | log::Level::Trace => "memprof: ",
            };
            // Messages quote paths and names from traced processes.
            let lines: Vec<_> =
                record.args().to_string().lines().map(crate::view::format::plain).collect();
            writeln!(out, "{prefix}{}", lines.join("\n"))
        })
        .init();
}
