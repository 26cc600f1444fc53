//! The commands that look at running processes, which only Linux has.

mod agent;
mod diagnose;
mod dump;
mod info;
pub(super) mod legacy;
mod options;
mod package;
mod run;
mod serve;
pub mod top;
mod track;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use super::start::start;
use crate::capture;
use crate::model::Level;
use crate::session::diagnose::Tool;
use crate::session::{ProbeConfig, signal_witness};

pub const AFTER_HELP: Option<&str> = None;

#[derive(Subcommand)]
pub enum Command {
    /// Show the GPUs, the processes that use them, and which trace levels work on this node
    Info(info::Arguments),
    /// Run a command, and trace it and its children from the first allocation
    Run(run::Arguments),
    /// Attach to running processes or the whole node, and record a trace
    Track {
        #[command(flatten)]
        arguments: track::Arguments,
        #[command(flatten)]
        probes: options::ProbeOptions,
    },
    /// Record memory counters only, which needs no root and puts no probes in the job
    Monitor(track::Arguments),
    /// Show the current memory and Python stacks of running processes, without eBPF or a pause
    Dump(dump::Arguments),
    /// Trace briefly and write a diagnostic bundle. Exits with 2 if it finds a memory risk
    Diagnose(diagnose::Arguments),
    /// Monitor the node as a daemon, with Prometheus metrics, a rolling recording and OOM bundles
    Agent(agent::Arguments),
    /// Write the man pages into a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
    /// Answer the requests of the Python package
    #[command(hide = true)]
    Serve(serve::Arguments),
    /// Answer one request of the Python package
    #[command(hide = true, subcommand)]
    Package(package::Command),
    /// Run the collector, which is the only part that may need root
    #[command(hide = true)]
    Collect {
        #[arg(long)]
        connect: Option<String>,
    },
    /// Read jobs' symbols for the collector, as this user
    #[command(hide = true)]
    Symbolize { uid: u32 },
}

/// Runs `memprof`, or the command of gpu-memory-profiler whose name the program was started under.
pub fn main(memprof: fn(Vec<OsString>) -> ExitCode) -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let name = arguments.first().and_then(|it| Path::new(it).file_name()).unwrap_or_default();
    match name.to_str() {
        Some("gpumemprof") => {
            start(arguments, |cli: &legacy::Gpumemprof| cli.verbose, legacy::Gpumemprof::run)
        }
        Some("tfmemprof") => {
            start(arguments, |cli: &legacy::Tfmemprof| cli.verbose, legacy::Tfmemprof::run)
        }
        Some(signal_witness::NAME) => {
            signal_witness::serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }
        name => {
            if name == Some("gpu-profiler") {
                arguments.insert(1, "top".into());
            }
            memprof(arguments)
        }
    }
}

/// `describe` gives all of memprof's commands, for the man pages.
pub fn dispatch(command: Command, describe: fn() -> clap::Command) -> Result<ExitCode> {
    match command {
        Command::Run(arguments) => return run::run(arguments),
        Command::Info(arguments) => info::run(&arguments),
        Command::Track { arguments, probes } => track::run(arguments, probes.config()),
        Command::Monitor(arguments) => track::run(arguments, ProbeConfig::at(Level::Counters)),
        Command::Agent(arguments) => agent::run(arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Package(command) => package::run(&command),
        Command::Manual { directory } => Ok(clap_mangen::generate_to(describe(), directory)?),
        Command::Dump(arguments) => dump::run(&arguments),
        Command::Diagnose(arguments) => return diagnose::run(arguments, Tool::Memprof),
        Command::Symbolize { uid } => {
            capture::serve_symbols(capture::connect_to_memprof(None)?, uid)
        }
        Command::Collect { connect } => {
            capture::serve(capture::connect_to_memprof(connect.as_deref())?)
        }
    }
    .map(|()| ExitCode::SUCCESS)
}
