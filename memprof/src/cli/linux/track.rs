//! `memprof track` and `memprof monitor`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::options::{PipelineOptions, RecordingOptions, TargetOptions, TextOptions, parse};
use crate::files::output;
use crate::session::{ProbeConfig, Session, SessionConfig, UntilExit};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    target: TargetOptions,
    /// Stop after this time, in seconds or with a unit [default: at Ctrl-C, or when the processes exit]
    #[arg(short, long, value_name = "TIME", value_parser = parse::duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    recording: RecordingOptions,
    #[command(flatten)]
    text: TextOptions,
    #[command(flatten)]
    pipeline: PipelineOptions,
}

pub fn run(arguments: Arguments, probes: ProbeConfig) -> Result<()> {
    let Arguments { target, duration, recording, text, pipeline } = arguments;
    let selection = target.query().resolve()?;
    recording.destination().check()?;
    let config =
        SessionConfig::attach_to(&selection, probes, pipeline.config()?, recording.interval)?;
    let mut session = Session::attach(config)?;
    session.record_to(recording.destination().create(&selection.label)?)?;
    session.shows_status = !recording.quiet;
    let start_message = format!(
        "Tracking {} at level {}{}. Ctrl-C stops.",
        selection.description,
        session.level(),
        session
            .recording_path()
            .map(|path| format!(", into {}", path.display()))
            .unwrap_or_default()
    );
    let stopped =
        session.run(&mut UntilExit::new(&selection.target, Some(start_message)), duration)?;
    if !recording.quiet {
        output::print(format_args!("\n{}", text.render(&stopped.report())))?;
    }
    stopped.finish()
}
