//! `memprof dump`.

use anyhow::Result;
use clap::Args;

use super::options::Report;
use crate::analysis::{Detail, Summary};
use crate::host::process;
use crate::ledger::Ledger;
use crate::{capture, view};

#[derive(Args)]
pub struct Arguments {
    /// A process to read; may be repeated [default: every process on a GPU]
    #[arg(short, long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// List every segment and block
    #[arg(long)]
    blocks: bool,
    #[command(flatten)]
    report: Report,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let ledger = Ledger::from_iter(&capture::snapshot(&process::find_all(&arguments.pid)?).0);
    let summary =
        Summary::of(None, &ledger, Detail { blocks: arguments.blocks, ..Detail::default() });
    arguments.report.write(&summary, view::dump(&summary))
}
