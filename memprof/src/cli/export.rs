//! `memprof export`.

use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context as _, Result, ensure};
use clap::{Args, ValueEnum as _};

use super::{input, options, output};
use crate::export::{self, Format, Options, Source, Table};
use crate::ledger::Ledger;

#[derive(Args)]
pub struct Arguments {
    /// Several need --format parquet and a folder as the output
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// [default: by the output's extension]
    #[arg(long)]
    format: Option<Format>,
    /// A file, or - for standard output. Parquet in a folder is partitioned by host and date
    #[arg(short, long, value_name = "X")]
    output: PathBuf,
    /// What a CSV file holds
    #[arg(long, default_value = "samples")]
    table: Table,
    /// Between samples [default: 0.1, or 1ms for perfetto]
    #[arg(short, long, value_name = "S", value_parser = options::duration)]
    interval: Option<Duration>,
    /// Only this process [default: all, or for torch-snapshot the largest]
    #[arg(short, long)]
    pid: Option<u32>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { files, output, table, interval, pid, .. } = arguments;
    let format = arguments.format.map_or_else(|| format_of(output), Ok)?;
    let traces = input::traces(files)?;
    let is_folder = output.is_dir()
        || output.as_os_str().as_encoded_bytes().ends_with(b"/")
        || traces.len() > 1;
    ensure!(
        !is_folder || format == Format::Parquet,
        "only --format parquet can export to a folder, or several recordings at once. Give one FILE, and a file as --output"
    );
    let options = Options { table: *table, interval: *interval, pid: *pid };
    for trace in traces {
        let ledger = trace.ledger()?;
        ensure!(
            !ledger.processes().is_empty() || is_folder,
            "{} holds no process, so there is nothing to export",
            trace.path.display()
        );
        ensure!(
            is_folder || pid.is_none_or(|pid| ledger.process_with_pid(pid).is_some()),
            "{} has no such process. `memprof analyze` lists them",
            trace.path.display()
        );
        let source = Source { ledger: &ledger, play: &|sink| trace.play(sink) };
        if output == Path::new("-") {
            return export::write(&source, format, &options, std::io::stdout());
        }
        let path = if is_folder { partition(output, &ledger)? } else { output.clone() };
        output::write_with(&path, |file| export::write(&source, format, &options, file))?;
    }
    Ok(())
}

fn format_of(path: &Path) -> Result<Format> {
    let name = path.to_string_lossy().to_lowercase();
    let others = [
        (".pftrace", Format::Perfetto),
        (".perfetto-trace", Format::Perfetto),
        (".pb.gz", Format::Pprof),
        (".pickle", Format::TorchSnapshot),
        (".pkl", Format::TorchSnapshot),
    ];
    let by_name = || Format::from_str(name.rsplit_once('.')?.1, true).ok();
    let found = others.into_iter().find(|it| name.ends_with(it.0)).map(|it| it.1).or_else(by_name);
    found.with_context(|| format!("the name {} tells no format. Give --format csv, json, parquet, perfetto, pprof or torch-snapshot", path.display()))
}

/// Named by the trace's start, so that exporting it again replaces it.
fn partition(folder: &Path, ledger: &Ledger) -> Result<PathBuf> {
    let session = ledger.session.as_ref().context("the recording does not say when it began")?;
    let host: String = session
        .hostname
        .as_deref()
        .unwrap_or("unknown")
        .chars()
        .map(|c| if c.is_alphanumeric() || "-.".contains(c) { c } else { '_' })
        .collect();
    let started = session.started.saturating_add(ledger.resumed.unwrap_or(0));
    let date = &humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(started))
        .to_string()[..10];
    let folder = folder.join(format!("host={host}/date={date}"));
    output::create_folder(&folder)
        .with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder.join(format!("{started}.parquet")))
}
