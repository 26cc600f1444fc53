//! The commands, one file each: the only place that wires the parts together.

mod alarm;
mod analyze;
mod book;
mod budget;
mod bundle;
mod compare;
mod diagnose;
mod dump;
mod flight;
mod info;
mod input;
mod options;
mod output;
mod run;
mod session;
mod signals;
mod track;
mod whom;

use std::io::Write as _;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use log::LevelFilter;

use crate::capture;
use crate::model::Level;

/// Traces GPU memory from outside the job, with no change to it and no restart.
#[derive(Parser)]
#[command(name = "memprof", version)]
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
    /// The privileged half of `run` and `track`
    #[command(hide = true)]
    Collect {
        #[arg(long)]
        connect: Option<String>,
    },
}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            // clap would exit with 2, which here means a risk.
            return if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    start_logging(cli.verbose);
    dispatch(cli.command).unwrap_or_else(|error| {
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
