//! Finds the traces that input paths stand for, and reports on them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

pub use super::progress::progress_bar;
use super::trace::STANDARD_INPUT;
pub use super::trace::Trace;
use crate::analysis::{self, Detail, Report, seconds};
use crate::ledger::Ledger;
use crate::model::Nanos;
use crate::{import, recording};

const MAX_DIRECTORY_DEPTH: usize = 3;
/// With more traces than this, each gets a brief summary.
pub(super) const MAX_DETAILED_TRACES: usize = 16;

/// A directory stands for the recordings, bundles and legacy files in it. Only if it has none does
/// it stand for other tools' files, which would otherwise count a job twice.
pub fn traces(paths: &[PathBuf]) -> Result<Vec<Trace>> {
    let mut found = Vec::new();
    for path in paths {
        let before = found.len();
        if path == Path::new(STANDARD_INPUT) || !path.is_dir() {
            found.extend(Trace::open(path)?);
            continue;
        }
        find_own(path, 0, &mut found)?;
        if found.len() == before {
            find_others(path, 0, &mut found);
        }
        ensure!(
            found.len() > before,
            "{} holds no recording or bundle. Give a file made by memprof, gpumemprof, PyTorch or nvidia-smi",
            path.display()
        );
    }
    Ok(found)
}

/// Where each trace starts on the time axis of the plots, which the times that the user gives are on.
pub(super) fn offsets(traces: &[Trace]) -> Vec<Nanos> {
    analysis::offsets(&Vec::from_iter(traces.iter().map(|it| it.beginning().0)))
}

/// The traces as they stood just after `time`, without those that begin later.
pub fn until(traces: Vec<Trace>, time: Nanos) -> Result<Vec<Trace>> {
    let (starts, first_events): (Vec<_>, Vec<_>) = traces.iter().map(Trace::beginning).unzip();
    let mut first = Nanos::MAX;
    let cut = |((offset, first_event), trace): ((Nanos, Nanos), Trace)| {
        let begins = offset.saturating_add(first_event);
        first = first.min(begins);
        (begins <= time).then(|| trace.until(time - offset))
    };
    let times = analysis::offsets(&starts).into_iter().zip(first_events);
    let traces: Vec<_> = times.zip(traces).filter_map(cut).collect();
    ensure!(
        !traces.is_empty(),
        "the recording is part of a longer trace, and begins at {} s. Give --at a later time",
        seconds(first)
    );
    Ok(traces)
}

/// Whether standard input is a pipe or a file, and so may stand for a missing argument.
pub fn has_piped_input() -> bool {
    super::os::has_piped_input()
}

fn visible_entries(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let visible = entries.filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<_> = visible.map(|it| it.path()).collect();
    paths.sort();
    paths
}

fn open_or_skip(path: &Path) -> Vec<Trace> {
    Trace::open(path)
        .inspect_err(|error| log::warn!("skipping a file: {error:#}"))
        .unwrap_or_default()
}

fn may_be_legacy(path: &Path) -> bool {
    import::may_hold_samples(path) && import::is_legacy(path)
}

fn find_own(directory: &Path, depth: usize, found: &mut Vec<Trace>) -> Result<()> {
    let (entries, before) = (visible_entries(directory), found.len());
    found.extend(
        entries.iter().filter(|it| recording::may_be_recording(it)).map(|it| Trace::recording(it)),
    );
    match import::main_file(directory) {
        Some(file) if found.len() == before => {
            return Trace::open(&file).map(|it| found.extend(it));
        }
        Some(_) => {}
        None => found
            .extend(entries.iter().filter(|it| may_be_legacy(it)).flat_map(|it| open_or_skip(it))),
    }
    let mut directories = entries.iter().filter(|it| it.is_dir() && depth < MAX_DIRECTORY_DEPTH);
    directories.try_for_each(|it| find_own(it, depth + 1, found))
}

fn find_others(directory: &Path, depth: usize, found: &mut Vec<Trace>) {
    for entry in visible_entries(directory) {
        if entry.is_dir() && depth < MAX_DIRECTORY_DEPTH {
            find_others(&entry, depth + 1, found);
        } else if import::may_be_importable(&entry) && !may_be_legacy(&entry) {
            found.extend(open_or_skip(&entry));
        }
    }
}

pub(super) fn files_bar(traces: &[Trace]) -> indicatif::ProgressBar {
    progress_bar(Some(traces.len() as u64).filter(|&count| count > 10), "files")
}

/// Builds one ledger at a time, and tells `take` whether to keep only a brief summary of it.
fn each_ledger(
    traces: &[Trace],
    mut take: impl FnMut(&Trace, &Ledger, bool) -> Result<()>,
) -> Result<()> {
    let bar = files_bar(traces);
    let is_brief = traces.len() > MAX_DETAILED_TRACES;
    for trace in bar.wrap_iter(traces.iter()) {
        take(trace, &trace.ledger()?, is_brief)?;
    }
    bar.finish_and_clear();
    Ok(())
}

pub fn summary(paths: &[PathBuf], detail: Detail) -> Result<Report> {
    report(&traces(paths)?, detail, false)
}

/// With `optimizes`, the report has scores and recommendations.
pub fn report(traces: &[Trace], detail: Detail, optimizes: bool) -> Result<Report> {
    let mut summary = Report::default();
    each_ledger(traces, |trace, ledger, is_brief| {
        summary.add(Some(&trace.path), ledger, Detail { is_brief, ..detail });
        let recommends = optimizes && summary.recordings.len() <= MAX_DETAILED_TRACES;
        summary.replay(ledger, &|sink| trace.play(sink), recommends)
    })?;
    summary.finish();
    if optimizes {
        summary.optimize();
    }
    Ok(summary)
}

/// Adds the replays of a recording that was just written. Without them the report still stands.
pub fn replay_into(report: &mut Report, path: &Path, ledger: &Ledger, recommends: bool) {
    let trace = Trace::recording(path);
    if let Err(error) = report.replay(ledger, &|sink| trace.play(sink), recommends) {
        log::warn!("the report has no replay: {error:#}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::output;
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
