//! macOS and Windows, which read recordings but cannot make them.

pub mod top;

use std::ffi::OsString;
use std::process::ExitCode;
use std::thread;

use anyhow::{Result, anyhow};
use clap::{Args, Subcommand};

/// Linux gives its main thread this much, and Windows as little as 1 MiB.
const STACK_BYTES: usize = 8 << 20;

pub const AFTER_HELP: &str = "The commands that look at running processes need Linux: info, run, \
    track, monitor, dump, diagnose and agent. Record there, and read the file here.";

#[derive(Subcommand, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Command {
    Info(Ignored),
    Run(Ignored),
    Track(Ignored),
    Monitor(Ignored),
    Dump(Ignored),
    Diagnose(Ignored),
    Agent(Ignored),
}

// Any flags are accepted, so that the error is about Linux and not about a flag.
#[derive(Args)]
#[command(hide = true, disable_help_flag = true, about = "This command needs Linux")]
pub struct Ignored {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn main(memprof: fn(Vec<OsString>) -> ExitCode) -> ExitCode {
    // Windows' shells leave `*.memprof` for the program to expand.
    let arguments = wild::args_os().collect();
    match thread::Builder::new().stack_size(STACK_BYTES).spawn(move || memprof(arguments)) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(error) => {
            eprintln!("memprof: error: cannot start a thread: {error}");
            ExitCode::FAILURE
        }
    }
}

pub fn dispatch(command: Command, _describe: fn() -> clap::Command) -> Result<ExitCode> {
    Err(anyhow!(
        "`memprof {}` needs Linux. Record the job there with `memprof run`, copy the .memprof \
         file here, and read it with `memprof analyze FILE`",
        <&str>::from(command)
    ))
}
