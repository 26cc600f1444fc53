//! `memprof dump`.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::{Args, ValueEnum};

use super::options::{self, ReportOptions};
use crate::analysis::{Detail, Report};
use crate::export::{self, Source, Table};
use crate::files::output;
use crate::host::process;
use crate::ledger::Ledger;
use crate::{capture, view};

#[derive(Args)]
pub struct Arguments {
    /// Show this process, and its descendants that use a GPU; may be repeated [default: every process on a GPU]
    #[arg(short, long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// List every segment and block of each memory pool
    #[arg(long)]
    blocks: bool,
    /// List the largest tensors, each with its name, dtype and shape
    #[arg(long, conflicts_with = "no_heap")]
    tensors: bool,
    /// Do not read the Python heap, which names the variables that hold the tensors
    #[arg(long)]
    no_heap: bool,
    /// Output format [default: from the extension of --output, else txt]
    #[arg(long)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// A report for people
    #[value(alias = "text")]
    Txt,
    /// The same report as JSON
    Json,
    /// PyTorch's memory snapshot pickle, for pytorch.org/memory_viz
    TorchSnapshot,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (mut events, _) = capture::snapshot(&process::find_all(&arguments.pid)?, true);
    let extension = arguments.output.as_ref().and_then(|path| path.extension()?.to_str());
    let format = match arguments
        .format
        .or(matches!(extension, Some("pickle" | "pkl")).then_some(Format::TorchSnapshot))
    {
        Some(Format::TorchSnapshot) => {
            let ledger = Ledger::from_iter(&events);
            let path = arguments
                .output
                .as_ref()
                .context("a pickle is not text. Give --output a file for it")?;
            let source = Source { ledger: &ledger, play: &|_| Ok(()) };
            let options = export::Options { table: Table::Samples, interval: None, pid: None };
            return output::write_with(path, |file| {
                export::write(&source, export::Format::TorchSnapshot, &options, file)
            });
        }
        Some(Format::Txt) => Some(options::Format::Txt),
        Some(Format::Json) => Some(options::Format::Json),
        None => None,
    };
    if !arguments.no_heap {
        capture::read_heaps(&mut events);
    }
    let detail = Detail { blocks: arguments.blocks, ..Detail::default() };
    let mut summary = Report::of(None, &Ledger::from_iter(&events), detail);
    summary.lists_tensors = arguments.tensors;
    ReportOptions { format, output: arguments.output.clone() }
        .write(&summary, view::full_dump(&summary))
}
