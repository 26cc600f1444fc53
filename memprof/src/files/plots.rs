//! Writes plots to files.

use std::path::Path;

use anyhow::{Context as _, Result};
use clap::ValueEnum as _;

use super::input::{self, Trace};
use super::output;
use crate::analysis::Plots;
use crate::view::plot::{self, Format, Kind, Style};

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
    output::write_file(path, plot::render_with(data, &data.heaps, kind, format_of(path)?, style)?)?;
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
        let mut data = input::plots(traces)?;
        let Some(mut track) = data.main_track().map(|index| data.tracks.swap_remove(index)) else {
            continue;
        };
        let file = &traces[track.recording].path;
        both.summary.recordings.push(data.summary.recordings.swap_remove(track.recording));
        track.recording = both.tracks.len();
        track.label = format!("{name}: {}", file.file_name().unwrap_or_default().display());
        both.tracks.push(track);
    }
    write(&both, Kind::Timeline, &Style { overlay: true, ..Style::default() }, path)
}
