//! `memprof compare`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::budget::{self, BudgetOptions};
use super::options::Report;
use super::{input, plot};
use crate::analysis::{self, Budget, Detail, Increase, PlotData};
use crate::view;
use crate::view::plot::{Kind, Style};

#[derive(Args)]
pub struct Arguments {
    before: PathBuf,
    after: PathBuf,
    #[command(flatten)]
    result: Report,
    /// Also draw the two timelines over each other, into an .html, .png or .svg file
    #[arg(long, value_name = "X")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    budget: BudgetOptions,
    /// Exit with 2 if the peak rose by more than this, such as 5% or 200MiB
    #[arg(long, value_name = "AMOUNT", value_parser = budget::increase)]
    max_increase: Option<Increase>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let read = |path| input::summary(std::slice::from_ref(path), Detail::default());
    let (before, after) = (read(&arguments.before)?, read(&arguments.after)?);
    let comparison = analysis::compare(&before, &after)?;
    match (arguments.result.picture(), &arguments.plot) {
        (Some(path), _) => overlay(arguments, path)?,
        (None, path) => {
            arguments.result.write(&comparison, view::comparison(&comparison))?;
            path.iter().try_for_each(|path| overlay(arguments, path))?;
        }
    }

    let budget = Budget { max_increase: arguments.max_increase, ..arguments.budget.budget() };
    let mut breaches = budget.breaches(&after)?;
    breaches.extend(budget.increase_breach(&comparison)?);
    Ok(budget::verdict(breaches))
}

/// Of each run's main track.
fn overlay(arguments: &Arguments, path: &Path) -> Result<()> {
    let mut both = PlotData::default();
    for (name, file) in [("before", &arguments.before), ("after", &arguments.after)] {
        let mut story = input::story(std::slice::from_ref(file))?;
        let Some(mut track) = story.main_track().map(|index| story.tracks.swap_remove(index))
        else {
            continue;
        };
        both.summary.recordings.push(story.summary.recordings.swap_remove(track.recording));
        track.recording = both.tracks.len();
        track.label = format!("{name}: {}", file.file_name().unwrap_or_default().display());
        both.tracks.push(track);
    }
    plot::write(&both, Kind::Timeline, &Style { overlay: true, ..Style::default() }, path)
}
