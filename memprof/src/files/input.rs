//! Reads input paths: recordings, bundles, directories, and files of gpu-memory-profiler.

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use super::output;
use crate::analysis::{Detail, Plots, Report};
use crate::export::Sink;
use crate::ledger::Ledger;
use crate::model::{Event, Fact, Gap, ProcessId};
use crate::{import, recording};

/// A recording with fewer events is read too quickly to need a progress bar.
const MIN_EVENTS_FOR_PROGRESS: u64 = 2_000_000;
const EVENTS_PER_PROGRESS_UPDATE: u64 = 1 << 16;
const MAX_DIRECTORY_DEPTH: usize = 3;
/// With more traces than this, each gets a brief summary.
const MAX_DETAILED_TRACES: usize = 16;

/// The events of one node over one stretch of time.
pub struct Trace {
    pub path: PathBuf,
    /// `None` for a recording, which is read from its file at each replay.
    imported: Option<Vec<Event>>,
    /// An export replays a trace several times, and damage is worth one warning.
    has_warned: Cell<bool>,
}

impl Trace {
    pub fn play(&self, sink: &mut Sink) -> Result<()> {
        if let Some(events) = &self.imported {
            events.iter().for_each(sink);
            return Ok(());
        }
        let bar = progress_bar(
            recording::event_count(&self.path).filter(|&length| length >= MIN_EVENTS_FOR_PROGRESS),
            "events",
        );
        let (mut count, mut damage) = (0, None);
        let outcome = recording::recover_with_requests(&self.path, |event| {
            sink(event);
            if let Some(Fact::Note { text }) = event.as_fact()
                && event.process == ProcessId::NODE
                && Gap::of(text) == Some(Gap::Damage)
            {
                damage = Some(text.clone());
            }
            count += 1;
            if count % EVENTS_PER_PROGRESS_UPDATE == 0 {
                bar.set_position(count);
            }
        });
        bar.finish_and_clear();
        if let Some(text) = damage
            && !self.has_warned.replace(true)
        {
            // A forged note could hold terminal escapes.
            log::warn!("{}: {}", self.path.display(), text.replace(char::is_control, " "));
        }
        outcome
    }

    pub fn ledger(&self) -> Result<Ledger> {
        let mut ledger = Ledger::default();
        self.play(&mut |event| ledger.apply(event))?;
        Ok(ledger)
    }
}

/// A directory stands for the recordings, bundles and legacy files in it.
pub fn traces(paths: &[PathBuf]) -> Result<Vec<Trace>> {
    let mut found = Vec::new();
    for path in paths {
        let before = found.len();
        find_traces(path, 0, &mut found)?;
        ensure!(
            found.len() > before,
            "{} holds no recording or bundle. Give a file made by memprof or gpumemprof",
            path.display()
        );
    }
    Ok(found)
}

fn find_traces(path: &Path, depth: usize, found: &mut Vec<Trace>) -> Result<()> {
    let trace =
        |path: &Path, imported| Trace { path: path.into(), imported, has_warned: false.into() };
    let native = |path: &Path| trace(path, None);
    let imported = |path: &Path| {
        output::protect_input(path);
        anyhow::Ok(
            import::read(path)?
                .into_iter()
                .map(|events| trace(path, Some(events)))
                .collect::<Vec<_>>(),
        )
    };
    if !path.is_dir() {
        found.extend(if import::is_text(path) { imported(path)? } else { vec![native(path)] });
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
        entries
            .iter()
            .filter(|entry| recording::may_be_recording(entry))
            .map(|entry| native(entry)),
    );
    match import::main_file(path) {
        Some(file) if found.len() == before => return imported(&file).map(|it| found.extend(it)),
        Some(_) => {}
        None => {
            for entry in entries.iter().filter(|entry| import::may_hold_samples(entry)) {
                match imported(entry) {
                    Ok(traces) => found.extend(traces),
                    Err(error) => log::warn!("skipping a file: {error:#}"),
                }
            }
        }
    }
    entries
        .iter()
        .filter(|it| it.is_dir() && depth < MAX_DIRECTORY_DEPTH)
        .try_for_each(|it| find_traces(it, depth + 1, found))
}

/// Builds one ledger at a time, and tells `take` whether to keep only a brief summary of it.
fn each_ledger(
    paths: &[PathBuf],
    mut take: impl FnMut(&Trace, &Ledger, bool) -> Result<()>,
) -> Result<()> {
    let traces = traces(paths)?;
    let bar = progress_bar(Some(traces.len() as u64).filter(|&count| count > 10), "files");
    let is_brief = traces.len() > MAX_DETAILED_TRACES;
    for trace in bar.wrap_iter(traces.into_iter()) {
        take(&trace, &trace.ledger()?, is_brief)?;
    }
    bar.finish_and_clear();
    Ok(())
}

pub fn summary(paths: &[PathBuf], detail: Detail) -> Result<Report> {
    report(paths, detail, false)
}

/// A summary with its scores and recommendations.
pub fn optimized_summary(paths: &[PathBuf], detail: Detail) -> Result<Report> {
    let mut summary = report(paths, detail, true)?;
    summary.optimize();
    Ok(summary)
}

fn report(paths: &[PathBuf], detail: Detail, recommends: bool) -> Result<Report> {
    let mut summary = Report::default();
    each_ledger(paths, |trace, ledger, is_brief| {
        summary.add(Some(&trace.path), ledger, Detail { is_brief, ..detail });
        let recommends = recommends && summary.recordings.len() <= MAX_DETAILED_TRACES;
        summary.replay(ledger, &|sink| trace.play(sink), recommends)
    })?;
    summary.finish();
    Ok(summary)
}

/// Adds the replays of a recording that was just written. Without them the report still stands.
pub fn replay_into(report: &mut Report, path: &Path, ledger: &Ledger, recommends: bool) {
    let trace = Trace { path: path.into(), imported: None, has_warned: false.into() };
    if let Err(error) = report.replay(ledger, &|sink| trace.play(sink), recommends) {
        log::warn!("the report has no replay: {error:#}");
    }
}

pub fn plot_data(paths: &[PathBuf]) -> Result<Plots> {
    let mut data = Plots::default();
    each_ledger(paths, |trace, ledger, is_brief| {
        data.add(Some(&trace.path), ledger, is_brief);
        Ok(())
    })?;
    data.finish();
    Ok(data)
}

/// The bar shows only on a terminal.
pub fn progress_bar(length: Option<u64>, unit: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!(
        "{{wide_bar}} {{human_pos}} of {{human_len}} {unit}, {{eta}} left"
    ));
    length.zip(style.ok()).map_or_else(ProgressBar::hidden, |(length, style)| {
        ProgressBar::new(length).with_style(style)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::scenarios::leaking_job;

    #[test]
    fn a_directory_stands_for_its_recordings_but_not_the_hidden_or_deep_ones() {
        let (root, events) = (tempfile::tempdir().unwrap(), leaking_job().events());
        for name in ["b", "a", "1/2/3/c", "1/2/3/4/too-deep", ".draft/hidden"] {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            output::write_recording(&path, &events).unwrap();
        }
        fs::write(root.path().join("notes.txt"), "not a trace").unwrap();

        let found = traces(&[root.path().into()]).unwrap();
        let names: Vec<_> = found.iter().map(|it| it.path.strip_prefix(&root).unwrap()).collect();
        assert_eq!(names, ["a", "b", "1/2/3/c"].map(Path::new));
    }
}
