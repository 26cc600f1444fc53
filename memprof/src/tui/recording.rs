//! A recording as the source of the terminal UI.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::source::{Reports, Source, save_dashboard};
use crate::analysis::{Detail, Report};
use crate::files::{input, plots};
use crate::view::top::{Action, TIMELINE_POINTS};

pub struct Recording {
    paths: [PathBuf; 1],
    report: Arc<Report>,
}

impl Recording {
    pub fn read(path: &Path) -> Result<Self> {
        let paths = [path.to_owned()];
        let detail = Detail { timeline_points: Some(TIMELINE_POINTS), ..Detail::default() };
        Ok(Self { report: Arc::new(input::summary(&paths, detail)?), paths })
    }
}

impl Source for Recording {
    fn reports(&self) -> Reports {
        Reports { main: Arc::clone(&self.report), traced: None, is_tracing: false, is_live: false }
    }

    fn act(&mut self, action: Action) -> Result<String> {
        ensure!(action == Action::Plot, "That needs a live node, and this is a recording.");
        save_dashboard(&plots::read_dashboard(&input::traces(&self.paths)?, &self.paths)?)
    }
}
