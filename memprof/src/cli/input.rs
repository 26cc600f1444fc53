//! Reads the files that commands are given, whatever each turns out to be.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use crate::analysis::{Detail, PlotData, Summary};
use crate::export::Sink;
use crate::ledger::Ledger;
use crate::model::Event;
use crate::{import, recording};

/// Fewer are read too quickly for a progress bar to be of use.
const MANY_EVENTS: u64 = 2_000_000;
const EVENTS_A_TICK: u64 = 1 << 16;
const DEEPEST_FOLDER: usize = 3;
const MOST_IN_FULL: usize = 16;

/// The events of one node over one stretch of time.
pub struct Trace {
    pub path: PathBuf,
    /// A recording is read from its file each time.
    imported: Option<Vec<Event>>,
}

impl Trace {
    pub fn play(&self, sink: &mut Sink) -> Result<()> {
        if let Some(events) = &self.imported {
            events.iter().for_each(sink);
            return Ok(());
        }
        let bar = progress(
            recording::length(&self.path).filter(|&length| length >= MANY_EVENTS),
            "events",
        );
        let mut count = 0;
        let outcome = recording::read(&self.path, |event| {
            sink(event);
            count += 1;
            if count % EVENTS_A_TICK == 0 {
                bar.set_position(count);
            }
        });
        bar.finish_and_clear();
        outcome
    }

    pub fn ledger(&self) -> Result<Ledger> {
        let mut ledger = Ledger::default();
        self.play(&mut |event| ledger.apply(event))?;
        Ok(ledger)
    }
}

/// A folder stands for the recordings, bundles and older tools' files in it.
pub fn traces(paths: &[PathBuf]) -> Result<Vec<Trace>> {
    let mut found = Vec::new();
    for path in paths {
        let before = found.len();
        gather(path, 0, &mut found)?;
        ensure!(
            found.len() > before,
            "{} holds no recording or bundle. Give a file made by memprof or gpumemprof",
            path.display()
        );
    }
    Ok(found)
}

fn gather(path: &Path, depth: usize, found: &mut Vec<Trace>) -> Result<()> {
    let own = |path: &Path| Trace { path: path.into(), imported: None };
    let imported = |path: &Path| {
        super::output::protect(path);
        anyhow::Ok(
            import::read(path)?
                .into_iter()
                .map(|events| Trace { path: path.into(), imported: Some(events) })
                .collect::<Vec<_>>(),
        )
    };
    if !path.is_dir() {
        found.extend(if import::is_text(path) { imported(path)? } else { vec![own(path)] });
        return Ok(());
    }
    let mut entries: Vec<_> = fs::read_dir(path)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"."))
        .map(|it| it.path())
        .collect();
    entries.sort();
    let before = found.len();
    found.extend(
        entries.iter().filter(|entry| recording::is_recording(entry)).map(|entry| own(entry)),
    );
    match import::main_file(path) {
        Some(file) if found.len() == before => return imported(&file).map(|it| found.extend(it)),
        Some(_) => {}
        None => {
            for entry in entries.iter().filter(|entry| import::may_hold_samples(entry)) {
                match imported(entry) {
                    Ok(traces) => found.extend(traces),
                    Err(error) => log::warn!("a file is left out: {error:#}"),
                }
            }
        }
    }
    entries
        .iter()
        .filter(|it| it.is_dir() && depth < DEEPEST_FOLDER)
        .try_for_each(|it| gather(it, depth + 1, found))
}

/// One ledger at a time, each with whether it is one of too many to keep every detail of.
fn each_ledger(paths: &[PathBuf], mut take: impl FnMut(&Path, &Ledger, bool)) -> Result<()> {
    let traces = traces(paths)?;
    let bar = progress(Some(traces.len() as u64).filter(|&count| count > 10), "files");
    let is_many = traces.len() > MOST_IN_FULL;
    for trace in bar.wrap_iter(traces.into_iter()) {
        take(&trace.path, &trace.ledger()?, is_many);
    }
    bar.finish_and_clear();
    Ok(())
}

pub fn summary(paths: &[PathBuf], detail: Detail) -> Result<Summary> {
    let mut summary = Summary::default();
    each_ledger(paths, |path, ledger, is_brief| {
        summary.add(Some(path), ledger, Detail { is_brief, ..detail })
    })?;
    summary.conclude();
    Ok(summary)
}

pub fn story(paths: &[PathBuf]) -> Result<PlotData> {
    let mut story = PlotData::default();
    each_ledger(paths, |path, ledger, is_brief| story.add(Some(path), ledger, is_brief))?;
    story.conclude();
    Ok(story)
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
