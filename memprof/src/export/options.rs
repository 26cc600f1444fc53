//! What to export, and how. The doc comments of the enums' variants are `--help` text.

use std::time::Duration;

use clap::ValueEnum;

use crate::model::ProcessId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// One table: memory samples over time, or totals by function or site (see --table)
    Csv,
    /// The samples, functions and sites tables in one JSON document
    Json,
    /// One row per event, for DuckDB, pandas or Spark
    Parquet,
    /// A trace of memory counters and ranges, for ui.perfetto.dev
    Perfetto,
    /// A heap profile of bytes by call stack, for pprof
    Pprof,
    /// PyTorch's memory snapshot pickle, for pytorch.org/memory_viz
    TorchSnapshot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Table {
    /// Allocated, reserved and used memory over time, per process and device
    Samples,
    /// Memory and time per function and named range
    Functions,
    /// Memory per allocating source line
    Sites,
}

pub struct Options {
    pub table: Table,
    /// The time between samples. `None` is the format's default.
    pub interval: Option<Duration>,
    /// The only process to export. `None` is all of them.
    pub pid: Option<u32>,
}

impl Options {
    pub(super) fn includes(&self, process: ProcessId) -> bool {
        self.pid.is_none_or(|pid| pid == process.pid())
    }
}
