//! The flags that make a command exit with 2.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::parse;
use crate::analysis::{Budget, Summary, Trigger};

const OVER_BUDGET: u8 = 2;

#[derive(Args)]
#[command(next_help_heading = "Budget")]
pub struct BudgetOptions {
    /// Exit with 2 if any process's peak memory exceeds this size, such as 10GiB
    #[arg(long, value_name = "SIZE", value_parser = parse::size)]
    max_peak: Option<u64>,
    /// Exit with 2 on a warning of this kind (such as out_of_memory), or on any finding of this severity or worse (info, warning or critical); may be repeated
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = parse::trigger)]
    fail_on: Vec<Trigger>,
}

impl BudgetOptions {
    pub fn budget(&self) -> Budget {
        Budget { max_peak: self.max_peak, fail_on: self.fail_on.clone(), max_increase: None }
    }

    pub fn check(&self, summary: &Summary) -> Result<ExitCode> {
        Ok(exit_code(self.budget().breaches(summary)?))
    }
}

pub fn exit_code(breaches: Vec<String>) -> ExitCode {
    breaches.iter().for_each(|breach| log::info!("Over budget: {breach}."));
    if breaches.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(OVER_BUDGET) }
}
