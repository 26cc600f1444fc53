//! `memprof top`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::options::{TargetOptions, parse};
use crate::session::top::{self, TopConfig};

/// Show GPUs and processes in an interactive terminal UI, live or from a recording
#[derive(Args)]
pub struct Arguments {
    /// A recording to browse [default: this node, live]
    file: Option<PathBuf>,
    #[command(flatten)]
    target: TargetOptions,
    /// Time between samples of the memory counters, in seconds or with a unit
    #[arg(short, long, value_name = "TIME", default_value = "0.5", value_parser = parse::interval)]
    interval: Duration,
}

pub fn run(Arguments { file, target, interval }: Arguments) -> Result<()> {
    top::run(&TopConfig { file, target: target.query(), interval })
}
