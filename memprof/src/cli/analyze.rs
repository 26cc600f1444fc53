//! `memprof analyze`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;

use super::options::{BudgetOptions, Format, ReportOptions, TextOptions, ThresholdOptions, parse};
use crate::analysis::{Detail, seconds};
use crate::files::input::{self, Trace};
use crate::files::{output, plots};
use crate::model::Nanos;
use crate::view;

#[derive(Args)]
#[command(mut_arg("threshold", |it| it.hide(true)))]
pub struct Arguments {
    /// Recordings, bundles or directories; PyTorch's snapshots, profiler traces or logs with an OOM; nvidia-smi's logs; or gpumemprof's files. - is standard input
    #[arg(required = !input::has_piped_input(), default_value = input::has_piped_input().then_some("-"), value_name = "FILE")]
    #[arg(hide_default_value = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    result: ReportOptions,
    #[command(flatten)]
    text: TextOptions,
    /// Report as things stood just after this many seconds from the start of the (earliest) recording
    #[arg(long, value_name = "SECONDS", value_parser = parse::moment, allow_negative_numbers = true)]
    at: Option<Nanos>,
    /// Add efficiency scores, and recommendations with the savings that a replay shows
    #[arg(long)]
    optimize: bool,
    /// End the report with a verdict on memory leaks
    #[arg(long)]
    detect_leaks: bool,
    /// Also write the full report, with scores and recommendations, to this file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Also write the dashboard and every plot to --plot-dir
    #[arg(long)]
    visualization: bool,
    /// Directory for the files of --visualization
    #[arg(long, value_name = "DIR", default_value = "plots")]
    plot_dir: PathBuf,
    /// List the segments and blocks of each memory pool (JSON only)
    #[arg(long)]
    blocks: bool,
    /// List the largest tensors, each with its name, dtype, shape and site
    #[arg(long)]
    tensors: bool,
    /// Include each device's timeline with this many points, or 200 if none is given (JSON only)
    #[arg(long, value_name = "POINTS", num_args = 0..=1, require_equals = true, default_missing_value = "200")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1000))]
    timeline: Option<u16>,
    #[command(flatten)]
    thresholds: ThresholdOptions,
    #[command(flatten)]
    budget: BudgetOptions,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let is_json = arguments.result.format() == Format::Json;
    ensure!(
        is_json || !arguments.blocks && arguments.timeline.is_none(),
        "--blocks and --timeline need --format json"
    );
    ensure!(
        arguments.thresholds.threshold.is_none(),
        "--threshold raises alerts in a live trace. For a recording, use --max-peak"
    );
    let detail = Detail {
        blocks: arguments.blocks,
        timeline_points: arguments
            .timeline
            .map(usize::from)
            .or((!is_json).then_some(view::TIMELINE_COLUMNS)),
        thresholds: arguments.thresholds.if_given()?,
        is_brief: false,
    };
    let optimizes = arguments.optimize || arguments.report.is_some();
    let mut traces = input::traces(&arguments.files)?;
    if let Some(time) = arguments.at {
        traces = input::until(traces, time)?;
    }
    let mut summary = input::report(&traces, detail, optimizes)?;
    summary.at_seconds = arguments.at.map(seconds);
    if let Some(at) = summary.at_seconds.take_if(|_| !traces.iter().any(Trace::was_cut)) {
        log::warn!("nothing was recorded after {at} s, so this is the report of the whole run");
    }
    summary.lists_tensors = arguments.tensors;
    let verdict = format!("\n{}\n", view::leak_verdict(&summary));
    if let Some(path) = &arguments.report {
        let text = Format::of(path)
            .render(&summary, format_args!("{}{verdict}", view::full_report(&summary)))?;
        output::write_file(path, text)?;
    }
    summary.optimization.take_if(|_| !arguments.optimize);
    let verdict = if arguments.detect_leaks { &*verdict } else { "" };
    arguments
        .result
        .write(&summary, format_args!("{}{verdict}", arguments.text.render(&summary)))?;
    if arguments.visualization {
        plots::write_all(&plots::read_dashboard(&traces, &arguments.files)?, &arguments.plot_dir)?;
    }
    arguments.budget.check(&summary)
}
