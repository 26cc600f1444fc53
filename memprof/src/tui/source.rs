//! What the terminal UI asks of a recording or a live node.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;

use crate::analysis::{Plots, Report};
use crate::files::{output, plots};
use crate::view::plot::{Kind, Style};
use crate::view::top::Action;

/// The figures of one frame.
pub struct Reports {
    pub main: Arc<Report>,
    /// The PID and report of the process that is being traced at level `tensor`, or was last.
    pub traced: Option<(u32, Arc<Report>)>,
    pub is_tracing: bool,
    pub is_live: bool,
}

pub trait Source {
    fn reports(&self) -> Reports;

    /// Carries out what a key asked for, and returns the message to show.
    fn act(&mut self, action: Action) -> Result<String>;

    /// Returns the outcome of an action that has since finished in the background.
    fn poll(&mut self) -> Result<Option<String>> {
        Ok(None)
    }

    /// The user has opened this process's holders and sites.
    fn on_open(&self, _pid: u32) {}
}

/// A new file in the working directory.
pub fn output_path(extension: &str) -> PathBuf {
    format!("memprof-top-{}.{extension}", output::compact_time(SystemTime::now())).into()
}

/// Returns the message to show.
pub fn save_dashboard(data: &Plots) -> Result<String> {
    let path = output_path("html");
    plots::write(data, Kind::Dashboard, &Style::default(), &path)?;
    Ok(format!("Saved {}", path.display()))
}
