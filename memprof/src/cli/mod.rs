//! Flags and commands, one file a command. Each turns its flags into a config, and calls the engine.

mod analyze;
mod compare;
mod export;
mod options;
mod plot;
mod start;
mod whatif;

#[cfg(not(target_os = "linux"))]
mod elsewhere;
#[cfg(target_os = "linux")]
mod linux;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory as _, Parser, Subcommand};

#[cfg(not(target_os = "linux"))]
use self::elsewhere as os;
#[cfg(target_os = "linux")]
use self::linux as os;
use crate::files::output;

/// A GPU memory profiler that attaches to running jobs, with no code change or restart.
#[derive(Parser)]
#[command(name = "memprof", version, propagate_version = true, after_help = os::AFTER_HELP)]
struct Cli {
    /// Print debug logs
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Live(os::Command),
    /// Report the memory usage, leaks and OOMs in a recording, a PyTorch snapshot or a log, and what to change
    Analyze(analyze::Arguments),
    /// Replay a recording to see whether the job fits another GPU, other allocator settings or a larger batch
    Whatif(whatif::Arguments),
    /// Compare two recordings by peak memory and by source line
    Compare(compare::Arguments),
    /// Plot recordings as an offline HTML dashboard, or as a single chart
    Plot(plot::Arguments),
    /// Convert a recording to CSV, JSON, Parquet, Perfetto, pprof or a PyTorch snapshot
    Export(export::Arguments),
    Top(os::top::Arguments),
    /// Print the completion script for a shell
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

pub fn main() -> ExitCode {
    os::main(|arguments| {
        start::start(arguments, |cli: &Cli| cli.verbose, |cli| dispatch(cli.command))
    })
}

fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Live(command) => return os::dispatch(command, Cli::command),
        Command::Analyze(arguments) => return analyze::run(&arguments),
        Command::Compare(arguments) => return compare::run(&arguments),
        Command::Whatif(arguments) => whatif::run(&arguments),
        Command::Plot(arguments) => plot::run(&arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Top(arguments) => os::top::run(arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "memprof", &mut script);
            output::print(String::from_utf8_lossy(&script))
        }
    }
    .map(|()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::linux::legacy;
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
