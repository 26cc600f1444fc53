//! `memprof serve`, which the Python package starts.

use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::options::{PipelineOptions, parse};
use crate::model::Level;
use crate::session::python_server::{self, ServerConfig};

#[derive(Args)]
pub struct Arguments {
    /// The process to trace
    #[arg(long)]
    pid: u32,
    /// How much to trace. Where that cannot be had, only counters are read
    #[arg(long, value_parser = parse::level())]
    level: Level,
    /// Time between samples of the memory counters
    #[arg(long, value_parser = parse::interval)]
    interval: Duration,
    #[command(flatten)]
    pipeline: PipelineOptions,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    // Standard error is the job's.
    log::set_max_level(log::LevelFilter::Error);
    let &Arguments { pid, level, interval, ref pipeline } = arguments;
    python_server::run(ServerConfig { pid, level, interval, pipeline: pipeline.config()? })
}
