//! `memprof top FILE`.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::Args;

use crate::tui::{self, Recording};

/// Browse a recording in an interactive terminal UI
#[derive(Args)]
pub struct Arguments {
    /// A recording to browse
    file: Option<PathBuf>,
}

pub fn run(Arguments { file }: Arguments) -> Result<()> {
    let file = file.context(
        "`memprof top` needs Linux to show running processes. Record the job there with \
         `memprof run`, copy the .memprof file here, and browse it with `memprof top FILE`",
    )?;
    tui::require_terminal("`memprof analyze`")?;
    // Ctrl-C arrives as a key, so there is no signal to look for.
    tui::run(&mut Recording::read(&file)?, &|| Ok(false))
}
