//! Flags and commands, one file a command. Each turns its flags into a config, and calls the engine.

mod agent;
mod analyze;
mod compare;
mod diagnose;
mod dump;
mod export;
mod info;
mod legacy;
mod options;
mod plot;
mod run;
mod serve;
mod top;
mod track;
mod whatif;

use std::io::Write as _;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory as _, Parser, Subcommand};
use log::LevelFilter;

use crate::capture;
use crate::files::output;
use crate::model::Level;
use crate::session::diagnose::Tool;
use crate::session::{ProbeConfig, signal_witness};

/// A GPU memory profiler that attaches to running jobs, with no code change or restart.
#[derive(Parser)]
#[command(name = "memprof", version, propagate_version = true)]
struct Cli {
    /// Print debug logs
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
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
    /// Report the memory usage, leaks and OOMs in a recording, and what to change
    Analyze(analyze::Arguments),
    /// Replay a recording to see whether the job fits another GPU, other allocator settings or a larger batch
    Whatif(whatif::Arguments),
    /// Compare two recordings by peak memory and by source line
    Compare(compare::Arguments),
    /// Trace briefly and write a diagnostic bundle. Exits with 2 if it finds a memory risk
    Diagnose(diagnose::Arguments),
    /// Plot recordings as an offline HTML dashboard, or as a single chart
    Plot(plot::Arguments),
    /// Convert a recording to CSV, JSON, Parquet, Perfetto, pprof or a PyTorch snapshot
    Export(export::Arguments),
    /// Show GPUs and processes in an interactive terminal UI, live or from a recording
    Top(top::Arguments),
    /// Monitor the node as a daemon, with Prometheus metrics, a rolling recording and OOM bundles
    Agent(agent::Arguments),
    /// Print the completion script for a shell
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a directory
    #[command(hide = true)]
    Manual { directory: std::path::PathBuf },
    /// Answer the requests of the Python package
    #[command(hide = true)]
    Serve(serve::Arguments),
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
pub fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let name = arguments
        .first()
        .and_then(|argument| std::path::Path::new(argument).file_name())
        .unwrap_or_default();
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
            start(arguments, |cli: &Cli| cli.verbose, |cli| dispatch(cli.command))
        }
    }
}

fn start<T: Parser>(
    arguments: Vec<std::ffi::OsString>,
    is_verbose: fn(&T) -> bool,
    run: fn(T) -> Result<ExitCode>,
) -> ExitCode {
    let cli = match T::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            // clap would exit with 2, which here means a memory risk.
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
        Command::Track { arguments, probes } => track::run(arguments, probes.config()),
        Command::Monitor(arguments) => track::run(arguments, ProbeConfig::at(Level::Counters)),
        Command::Agent(arguments) => agent::run(arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "memprof", &mut script);
            output::print(String::from_utf8_lossy(&script))
        }
        Command::Manual { directory } => Ok(clap_mangen::generate_to(Cli::command(), directory)?),
        Command::Plot(arguments) => plot::run(&arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Whatif(arguments) => whatif::run(&arguments),
        Command::Top(arguments) => top::run(arguments),
        Command::Dump(arguments) => dump::run(&arguments),
        Command::Analyze(arguments) => return analyze::run(&arguments),
        Command::Compare(arguments) => return compare::run(&arguments),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn without_help(command: &clap::Command) -> Vec<String> {
        let flags = command.get_arguments().filter(|it| !it.is_hide_set());
        let unexplained = flags.filter(|flag| {
            flag.get_help().is_none_or(|help| help.to_string().starts_with("[default"))
        });
        let subcommands = command.get_subcommands().filter(|it| !it.is_hide_set());
        unexplained
            .map(|flag| format!("{} {}", command.get_name(), flag.get_id()))
            .chain(subcommands.flat_map(without_help))
            .collect()
    }

    #[test]
    fn a_renamed_flag_keeps_its_released_name() {
        for flag in ["--investigate-cooldown", "--investigate-rest"] {
            assert!(Cli::try_parse_from(["memprof", "agent", flag, "5m"]).is_ok(), "{flag}");
        }
    }

    #[test]
    fn every_flag_has_help_of_its_own() {
        for command in [Cli::command(), legacy::Gpumemprof::command(), legacy::Tfmemprof::command()]
        {
            assert_eq!(without_help(&command), [""; 0]);
            command.debug_assert();
        }
    }
}
