//! `memprof analyze`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::options::{Format, Report};
use crate::analysis::{Detail, Summary};
use crate::ledger::Ledger;
use crate::{recording, view};

#[derive(Args)]
pub struct Arguments {
    /// Recordings made by run, track or monitor
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    report: Report,
    /// In JSON, list the blocks that are live at the end
    #[arg(long)]
    blocks: bool,
    /// In JSON, give each device's timeline in this many points
    #[arg(long, value_name = "POINTS", num_args = 0..=1, require_equals = true, default_missing_value = "200")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1000))]
    timeline: Option<u16>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let detail = match arguments.report.format() {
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
        summary.add(Some(path), &ledger, detail);
    }
    arguments.report.write(&summary, view::report(&summary))
}
