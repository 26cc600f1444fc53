//! Exporters to other tools' formats. Each reads the trace once to build its ledger, then streams it.

pub mod legacy;
pub mod metrics;
mod parquet;
mod perfetto;
mod pprof;
mod tables;
mod torch_snapshot;

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use rustc_hash::FxHashMap;

pub use self::tables::Table;
use crate::analysis::{DeviceName, device_names};
use crate::ledger::Ledger;
use crate::model::{Device, Event, ProcessId};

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

pub type Sink<'a> = dyn FnMut(&Event) + 'a;

pub struct Source<'a> {
    /// The ledger of the whole trace.
    pub ledger: &'a Ledger,
    /// Replays the trace into a sink.
    pub play: &'a dyn Fn(&mut Sink) -> Result<()>,
}

pub struct Options {
    pub table: Table,
    /// The time between samples. `None` is the format's default.
    pub interval: Option<Duration>,
    /// The only process to export. `None` is all of them.
    pub pid: Option<u32>,
}

pub fn write(
    source: &Source,
    format: Format,
    options: &Options,
    out: impl Write + Send,
) -> Result<()> {
    let mut out = std::io::BufWriter::new(out);
    match format {
        Format::Csv => tables::csv(source, options, &mut out),
        Format::Json => tables::json(source, options, &mut out),
        Format::Parquet => parquet::write(source, options, &mut out),
        Format::Perfetto => perfetto::write(source, options, &mut out),
        Format::Pprof => pprof::write(source.ledger, options, &mut out),
        Format::TorchSnapshot => torch_snapshot::write(source, options, &mut out),
    }?;
    Ok(out.flush()?)
}

impl Options {
    fn includes(&self, process: ProcessId) -> bool {
        self.pid.is_none_or(|pid| pid == process.pid())
    }
}

impl Source<'_> {
    /// Replays the trace, and skips the remaining events after `sink` fails.
    fn try_play(&self, mut sink: impl FnMut(&Event) -> Result<()>) -> Result<()> {
        let mut result = Ok(());
        (self.play)(&mut |event| {
            if result.is_ok() {
                result = sink(event);
            }
        })?;
        result
    }

    fn device_names(&self) -> FxHashMap<(ProcessId, Device), DeviceName> {
        let all = self
            .ledger
            .processes()
            .iter()
            .map(|process| (process.id, device_names(self.ledger, process)));
        all.flat_map(|(id, names)| {
            names.into_iter().map(move |(device, name)| ((id, device), name))
        })
        .collect()
    }

    /// Whether `event` belongs to an interpreter's teardown, which no total counts.
    fn is_after_end(&self, event: &Event) -> bool {
        self.ledger.process(event.process).is_some_and(|process| {
            process.end().is_some_and(|end| event.time >= end && process.has_torn_down())
        })
    }
}
