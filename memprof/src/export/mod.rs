//! Other tools' formats. Each export reads the trace once for its ledger, and then streams it.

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
    /// Samples, or with --table the results by function or site
    Csv,
    /// All three of those tables
    Json,
    /// Every event, for DuckDB, pandas or Spark
    Parquet,
    /// Counters and ranges, for ui.perfetto.dev
    Perfetto,
    /// Bytes by stack, for pprof
    Pprof,
    /// PyTorch's pickle, for its memory viewer
    TorchSnapshot,
}

pub type Sink<'a> = dyn FnMut(&Event) + 'a;

pub struct Source<'a> {
    /// Of the whole trace.
    pub ledger: &'a Ledger,
    /// Plays the trace again.
    pub play: &'a dyn Fn(&mut Sink) -> Result<()>,
}

pub struct Options {
    pub table: Table,
    /// Between samples.
    pub interval: Option<Duration>,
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
    fn admits(&self, process: ProcessId) -> bool {
        self.pid.is_none_or(|pid| pid == process.pid())
    }
}

impl Source<'_> {
    /// After an error from `sink`, the rest is skipped.
    fn try_play(&self, mut sink: impl FnMut(&Event) -> Result<()>) -> Result<()> {
        let mut outcome = Ok(());
        (self.play)(&mut |event| {
            if outcome.is_ok() {
                outcome = sink(event);
            }
        })?;
        outcome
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

    /// Whether it is part of an interpreter's teardown, which no total counts.
    fn is_after_end(&self, event: &Event) -> bool {
        self.ledger.process(event.process).is_some_and(|process| {
            process.end().is_some_and(|end| event.time >= end && process.has_torn_down())
        })
    }
}
