//! `memprof package`, the Python package's requests that need no trace.

use std::io;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::Subcommand;

use crate::files::output;
use crate::session::python_holders;
use crate::session::python_profile::Profile;

#[derive(Subcommand)]
pub enum Command {
    /// Print the variables that hold a process's memory, as JSON
    Holders { pid: u32 },
    /// Write a recording of the samples and calls that standard input has as JSON
    Record { path: PathBuf },
}

pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::Holders { pid } => output::print(python_holders::read(*pid)?),
        Command::Record { path } => {
            let profile: Profile = serde_json::from_str(&io::read_to_string(io::stdin())?)
                .context("a result or a snapshot has a size or a time that is out of range")?;
            output::write_recording(path, &profile.into_events()?)
        }
    }
}
