//! `memprof whatif`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;

use super::options::{ReportOptions, parse};
use crate::analysis::whatif::{self, Run, Scenario};
use crate::export::Sink;
use crate::files::input;
use crate::view;

#[derive(Args)]
pub struct Arguments {
    /// A recording at level tensor, or PyTorch's snapshot or profiler trace. For the largest batch, give two with different batch sizes
    #[arg(required = true, value_name = "FILE", num_args = 1..=2)]
    files: Vec<PathBuf>,
    /// Find the largest batch that fits. Give each recording's batch size or sequence length, such as 4,7
    #[arg(long, value_name = "N[,M]", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    batch: Vec<u32>,
    /// Size of the whole GPU as nvidia-smi shows it, such as 24GiB or 81559MiB [default: the recorded GPU]
    #[arg(long, value_name = "SIZE", value_parser = parse::capacity)]
    capacity: Option<u64>,
    /// Allocator settings in place of the recorded PYTORCH_ALLOC_CONF, such as expandable_segments:True
    #[arg(long, value_name = "CONF", value_parser = parse::alloc_conf)]
    alloc_conf: Option<String>,
    #[command(flatten)]
    result: ReportOptions,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { files, batch, capacity, alloc_conf, result } = arguments;
    ensure!(
        batch.len() == files.len() || batch.is_empty() && files.len() == 1,
        "give --batch one size for each recording, as in `memprof whatif a.memprof b.memprof --batch 4,7`"
    );
    let traces = input::traces(files)?;
    ensure!(
        traces.len() == files.len(),
        "{} recordings were found there. Name the one file to replay",
        traces.len()
    );
    let plays: Vec<_> = traces.iter().map(|trace| |sink: &mut Sink| trace.play(sink)).collect();
    let ledgers = plays.iter().map(|play| whatif::outline(play));
    let ledgers = ledgers.collect::<Result<Vec<_>>>()?;
    let run = |index: usize| Run {
        path: &traces[index].path,
        ledger: &ledgers[index],
        play: &plays[index],
        batch: batch.get(index).map(|&it| it.into()),
    };
    let runs: Vec<_> = (0..traces.len()).map(run).collect();
    let scenario = Scenario { capacity: *capacity, alloc_conf: alloc_conf.clone() };
    let bar = input::progress_bar((!batch.is_empty()).then_some(1), "replays");
    let answer = whatif::what_if(&runs, &scenario, &|done, all| {
        bar.set_length(all);
        bar.set_position(done);
    });
    bar.finish_and_clear();
    let answer = answer?;
    result.write(&answer, view::what_if(&answer))
}
