//! `memprof compare`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::budget::{self, BudgetOptions};
use super::input;
use super::options::Report;
use crate::analysis::{self, Budget, Detail, Increase};
use crate::view;

#[derive(Args)]
pub struct Arguments {
    before: PathBuf,
    after: PathBuf,
    #[command(flatten)]
    result: Report,
    #[command(flatten)]
    budget: BudgetOptions,
    /// Exit with 2 if the peak rose by more than this, such as 5% or 200MiB
    #[arg(long, value_name = "AMOUNT", value_parser = budget::increase)]
    max_increase: Option<Increase>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let read = |path| input::summary(std::slice::from_ref(path), Detail::default());
    let (before, after) = (read(&arguments.before)?, read(&arguments.after)?);
    let comparison = analysis::compare(&before, &after);
    arguments.result.write(&comparison, view::comparison(&comparison))?;

    let budget = Budget { max_increase: arguments.max_increase, ..arguments.budget.budget() };
    let mut breaches = budget.breaches(&after)?;
    breaches.extend(budget.increase_breach(&comparison)?);
    Ok(budget::verdict(breaches))
}
