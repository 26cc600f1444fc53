//! `memprof compare`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::options::{BudgetOptions, ReportOptions, parse};
use crate::analysis::{self, Budget, Detail, Increase};
use crate::files::{input, plots};
use crate::view;

#[derive(Args)]
#[command(mut_arg("output", |it| it.help("Write the report to this file instead of standard output. An .html, .png or .svg file gets the plot instead")))]
pub struct Arguments {
    /// The baseline recording
    before: PathBuf,
    /// The recording to compare with the baseline. --max-peak and --fail-on judge only this one
    after: PathBuf,
    #[command(flatten)]
    result: ReportOptions,
    /// Also plot both timelines in one chart, to an .html, .png or .svg file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    budget: BudgetOptions,
    /// Exit with 2 if peak memory rose by more than this, such as 5% or 200MiB
    #[arg(long, value_name = "AMOUNT", value_parser = parse::increase)]
    max_increase: Option<Increase>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let open = |path| input::traces(std::slice::from_ref(path));
    let traces = [open(&arguments.before)?, open(&arguments.after)?];
    let read = |traces| input::report(traces, Detail::default(), false);
    let (before, after) = (read(&traces[0])?, read(&traces[1])?);
    let comparison = analysis::compare(&before, &after)?;
    let overlay = |path| plots::write_overlay(&traces[0], &traces[1], path);
    match (arguments.result.plot_path(), &arguments.plot) {
        (Some(path), _) => overlay(path)?,
        (None, path) => {
            arguments.result.write(&comparison, view::comparison(&comparison))?;
            path.as_deref().map(overlay).transpose()?;
        }
    }

    let budget = Budget { max_increase: arguments.max_increase, ..arguments.budget.budget() };
    arguments.budget.exit_code(&after, budget.breaches_of_comparison(&before, &after, &comparison))
}
