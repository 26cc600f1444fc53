//! The flags that make a command exit with 2.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use strum::VariantArray as _;

use super::options;
use crate::analysis::{Budget, Increase, Kind, Severity, Summary, Trigger};

pub const RISK: u8 = 2;

#[derive(Args)]
#[command(next_help_heading = "Budget")]
pub struct BudgetOptions {
    /// Exit with 2 if a process's peak is above this, such as 10GiB
    #[arg(long, value_name = "SIZE", value_parser = options::size)]
    max_peak: Option<u64>,
    /// Exit with 2 at a warning of this kind, or at any finding of this severity; may be repeated
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = trigger)]
    fail_on: Vec<Trigger>,
}

impl BudgetOptions {
    pub fn budget(&self) -> Budget {
        Budget { max_peak: self.max_peak, fail_on: self.fail_on.clone(), max_increase: None }
    }

    pub fn judge(&self, summary: &Summary) -> Result<ExitCode> {
        Ok(verdict(self.budget().breaches(summary)?))
    }
}

pub fn verdict(breaches: Vec<String>) -> ExitCode {
    breaches.iter().for_each(|breach| log::info!("Over budget: {breach}."));
    if breaches.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(RISK) }
}

fn trigger(text: &str) -> Result<Trigger, String> {
    let kinds = Kind::VARIANTS.iter().map(|&kind| (kind.name(), Trigger::Kind(kind)));
    let all = kinds.chain(Severity::VARIANTS.iter().map(|&it| (it.name(), Trigger::Severity(it))));
    let found = all.clone().find(|(name, _)| *name == text.replace('-', "_").to_lowercase());
    found
        .map(|it| it.1)
        .ok_or_else(|| format!("give one of {}", all.map(|it| it.0).collect::<Vec<_>>().join(", ")))
}

pub fn increase(text: &str) -> Result<Increase, &'static str> {
    let share =
        |number: &str| number.trim().parse::<f64>().ok().filter(|it| it.is_finite() && *it >= 0.0);
    let parsed = match text.strip_suffix('%') {
        Some(number) => share(number).map(|percent| Increase::Share(percent / 100.0)),
        // A bare number could be either.
        None => options::size(text)
            .ok()
            .filter(|_| share(text).is_none_or(|it| it == 0.0))
            .map(Increase::Bytes),
    };
    parsed.ok_or("give a percentage or a size, such as 5% or 200MiB")
}
