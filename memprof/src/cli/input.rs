//! Reads the files that commands are given.

use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use super::bundle;
use crate::analysis::{Detail, Summary};
use crate::ledger::Ledger;
use crate::model::Event;
use crate::recording;

/// Fewer are read too quickly for a progress bar to be of use.
const MANY_EVENTS: u64 = 2_000_000;
const EVENTS_A_TICK: u64 = 1 << 16;

/// Gives each event of a recording or a bundle to `sink`.
pub fn read(path: &Path, mut sink: impl FnMut(&Event)) -> Result<()> {
    let inside = path.join(bundle::RECORDING);
    let path = if inside.is_file() { &inside } else { path };
    let bar = progress(recording::length(path).filter(|&length| length >= MANY_EVENTS), "events");
    let mut count = 0;
    let outcome = recording::read(path, |event| {
        sink(event);
        count += 1;
        if count % EVENTS_A_TICK == 0 {
            bar.set_position(count);
        }
    });
    bar.finish_and_clear();
    outcome
}

pub fn ledger(path: &Path) -> Result<Ledger> {
    let mut ledger = Ledger::default();
    read(path, |event| ledger.apply(event))?;
    Ok(ledger)
}

/// One ledger at a time, so that memory does not follow the number of files.
pub fn summary(paths: &[PathBuf], detail: Detail) -> Result<Summary> {
    let bar = progress(Some(paths.len() as u64).filter(|&count| count > 10), "files");
    let mut summary = Summary::default();
    for path in bar.wrap_iter(paths.iter()) {
        summary.add(Some(path), &ledger(path)?, detail);
    }
    bar.finish_and_clear();
    summary.conclude();
    Ok(summary)
}

/// It shows only on a terminal.
fn progress(length: Option<u64>, unit: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!(
        "{{wide_bar}} {{human_pos}} of {{human_len}} {unit}, {{eta}} left"
    ));
    length.zip(style.ok()).map_or_else(ProgressBar::hidden, |(length, style)| {
        ProgressBar::new(length).with_style(style)
    })
}
