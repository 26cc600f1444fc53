//! Reads traces for their plots, and writes those to files.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use clap::ValueEnum as _;

use super::input::{self, MAX_DETAILED_TRACES, Trace};
use super::output;
use crate::analysis::whatif::Play;
use crate::analysis::{Plots, Stretch};
use crate::export::Sink;
use crate::view::plot::{self, Format, Kind, Style};

/// The data for a plot of `kind`, of the whole run or of a `stretch` of it.
pub fn read(traces: &[Trace], kind: Kind, stretch: Option<Stretch>) -> Result<Plots> {
    let mut plots = Plots::default();
    let offsets = if stretch.is_some() { input::offsets(traces) } else { vec![0; traces.len()] };
    let plays: Vec<_> = traces.iter().map(|trace| |sink: &mut Sink| trace.play(sink)).collect();
    let (bar, is_brief) = (input::files_bar(traces), traces.len() > MAX_DETAILED_TRACES);
    for ((trace, play), offset) in bar.wrap_iter(traces.iter().zip(&plays).zip(offsets)) {
        let own = stretch.as_ref().map(|it| match it.end().checked_sub(offset) {
            Some(end) => it.start().saturating_sub(offset)..=end,
            // The trace starts after the stretch, so this one is empty.
            None => Stretch::new(1, 0),
        });
        plots.add((&trace.path, play), own, is_brief, kind == Kind::Dashboard)?;
    }
    bar.finish_and_clear();
    ensure!(
        stretch.is_none() || !plots.tracks.is_empty(),
        "no process ran between --from and --to. They are seconds since the recording's start, as on \
         the time axis of `memprof plot` without them"
    );
    plots.finish();
    plots.details.stretch = stretch;
    if matches!(kind, Kind::Dashboard | Kind::Timeline) {
        plots.collect(&Vec::from_iter(plays.iter().map(|it| it as &Play)))?;
    }
    Ok(plots)
}

/// The data for the dashboard of `traces`, which are what `files` stand for.
pub fn read_dashboard(traces: &[Trace], files: &[PathBuf]) -> Result<Plots> {
    let mut plots = read(traces, Kind::Dashboard, None)?;
    plots.details.files = files.into();
    Ok(plots)
}

pub fn format_of(path: &Path) -> Result<Format> {
    let format =
        path.extension().and_then(|extension| Format::from_str(extension.to_str()?, true).ok());
    format.with_context(|| {
        format!(
            "cannot tell the plot format of {}. End its name in .html, .png or .svg",
            path.display()
        )
    })
}

pub fn write(data: &Plots, kind: Kind, style: &Style, path: &Path) -> Result<()> {
    output::write_file(
        path,
        plot::render_with(data, &data.details, kind, format_of(path)?, style)?,
    )?;
    log::info!("Wrote {}", path.display());
    Ok(())
}

/// Writes every kind of plot that `data` has the figures for.
pub fn write_all(data: &Plots, directory: &Path) -> Result<()> {
    output::create_directory(directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    let plots = [
        (Kind::Dashboard, "dashboard.html"),
        (Kind::Timeline, "memory_timeline.png"),
        (Kind::Comparison, "function_comparison.png"),
        (Kind::Heatmap, "memory_heatmap.png"),
    ];
    let count = if plot::functions(data).is_empty() { 2 } else { plots.len() };
    plots[..count]
        .iter()
        .try_for_each(|&(kind, name)| write(data, kind, &Style::default(), &directory.join(name)))
}

/// Draws the main timelines of two runs over each other.
pub fn write_overlay(before: &[Trace], after: &[Trace], path: &Path) -> Result<()> {
    let mut both = Plots::default();
    for (name, traces) in [("before", before), ("after", after)] {
        both.add_main_track(read(traces, Kind::Timeline, None)?, |recording| {
            format!("{name}: {}", traces[recording].path.file_name().unwrap_or_default().display())
        });
    }
    write(&both, Kind::Timeline, &Style { overlay: true, ..Style::default() }, path)
}
