//! `memprof analyze`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::options::Format;
use super::output;
use crate::analysis::{Detail, Summary};
use crate::ledger::Ledger;
use crate::{recording, view};

#[derive(Args)]
pub struct Arguments {
    /// Recordings made by run, track or monitor
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// [default: json if the output ends in .json, else txt]
    #[arg(long)]
    format: Option<Format>,
    /// Write to this file, not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// In JSON, list the blocks that are live at the end
    #[arg(long)]
    blocks: bool,
    /// In JSON, give each device's timeline in this many points
    #[arg(long, value_name = "POINTS", num_args = 0..=1, require_equals = true, default_missing_value = "200")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1000))]
    timeline: Option<u16>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let extension = arguments.output.as_ref().and_then(|path| path.extension());
    let implies_json = extension.is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let format = arguments.format.unwrap_or(if implies_json { Format::Json } else { Format::Txt });
    let detail = match format {
        Format::Json => Detail {
            blocks: arguments.blocks,
            timeline_points: arguments.timeline.map(usize::from),
        },
        Format::Txt if arguments.blocks || arguments.timeline.is_some() => {
            anyhow::bail!("--blocks and --timeline need --format json")
        }
        Format::Txt => Detail { blocks: false, timeline_points: Some(view::TIMELINE_COLUMNS) },
    };

    let mut summary = Summary::default();
    for path in &arguments.files {
        let mut ledger = Ledger::default();
        recording::read(path, |event| ledger.apply(event))?;
        summary.add(path, &ledger, detail);
    }
    let text = match format {
        Format::Json => output::json(&summary)?,
        Format::Txt => view::report(&summary).to_string(),
    };
    match &arguments.output {
        Some(path) => output::write_report(path, &text),
        None => output::print(text),
    }
}
