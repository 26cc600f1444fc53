//! Exporters to other tools' formats. Each reads the trace once to build its ledger, then streams it.

mod cell;
pub mod legacy;
pub mod metrics;
mod options;
mod parquet;
mod perfetto;
mod pickle;
mod pprof;
mod source;
mod tables;
mod torch_snapshot;

use std::io::Write;

use anyhow::Result;

pub use self::options::{Format, Options, Table};
pub use self::source::{Sink, Source};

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

#[cfg(test)]
mod tests;
