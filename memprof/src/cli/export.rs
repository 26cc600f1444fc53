//! `memprof export`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::options::parse;
use crate::export::{self, Format, Options, Source, Table};
use crate::files::{exports, input, output};

#[derive(Args)]
pub struct Arguments {
    /// Recordings, or any other files that `memprof analyze` takes. More than one needs --format parquet and a directory as --output
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Output format [default: from the extension of --output]
    #[arg(long)]
    format: Option<Format>,
    /// Output file, or - for standard output. Parquet may go to a directory, where it is partitioned by host and date
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// The table to write with --format csv
    #[arg(long, default_value = "samples")]
    table: Table,
    /// Time between samples, in seconds or with a unit [default: 0.1, or 1ms for perfetto]
    #[arg(short, long, value_name = "TIME", value_parser = parse::duration)]
    interval: Option<Duration>,
    /// Export only this process [default: all, or for torch-snapshot the largest]
    #[arg(short, long)]
    pid: Option<u32>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { files, output, table, interval, pid, .. } = arguments;
    let format = arguments.format.map_or_else(|| exports::format_of(output), Ok)?;
    let traces = input::traces(files)?;
    let is_directory = output::names_directory(output) || traces.len() > 1;
    ensure!(
        format == Format::Parquet
            || traces.len() == 1
            || traces.iter().any(|it| it.path != traces[0].path),
        "{} has {} traces, one for each rank, host or tool. Export them with --format parquet to a directory",
        traces[0].path.display(),
        traces.len()
    );
    ensure!(
        !is_directory || format == Format::Parquet,
        "only --format parquet can export to a directory, or several recordings at once. Give one FILE, and a file as --output"
    );
    let options = Options { table: *table, interval: *interval, pid: *pid };
    for trace in traces {
        let ledger = trace.ledger()?;
        ensure!(
            !ledger.processes().is_empty() || is_directory,
            "{} holds no process, so there is nothing to export",
            trace.path.display()
        );
        ensure!(
            is_directory || pid.is_none_or(|pid| ledger.process_with_pid(pid).is_some()),
            "{} has no such process. `memprof analyze` lists them",
            trace.path.display()
        );
        let source = Source { ledger: &ledger, play: &|sink| trace.play(sink) };
        if output == Path::new("-") {
            return export::write(&source, format, &options, std::io::stdout());
        }
        let path = if is_directory { exports::partition(output, &ledger)? } else { output.clone() };
        output::write_with(&path, |file| export::write(&source, format, &options, file))?;
    }
    Ok(())
}
