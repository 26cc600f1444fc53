//! `memprof run`.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::options::{BudgetOptions, PipelineOptions, ProbeOptions, RecordingOptions, TextOptions};
use crate::capture::why_not_preloadable;
use crate::files::output;
use crate::model::Level;
use crate::session::launch::Job;
use crate::session::{CaptureMethod, Session, SessionConfig};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    probes: ProbeOptions,
    #[command(flatten)]
    recording: RecordingOptions,
    #[command(flatten)]
    text: TextOptions,
    /// How to capture allocations
    #[arg(long, value_name = "METHOD", default_value = "auto")]
    capture: Capture,
    /// Never pause the command. eBPF may then miss its first allocations, and holders may be missing at an OOM or the exit
    #[arg(long)]
    no_hold: bool,
    /// The command to run, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    pipeline: PipelineOptions,
    #[command(flatten)]
    budget: BudgetOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum Capture {
    /// A preloaded library for PyTorch, and eBPF for all else where there is the privilege
    Auto,
    /// Only eBPF probes, which need root
    Ebpf,
    /// Only the preloaded library, which needs no privilege and traces only PyTorch
    Preload,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { probes, recording, text, capture, no_hold, command, pipeline, budget } =
        arguments;
    recording.destination().check()?;
    // SAFETY: no thread has been started yet.
    let mut job = unsafe { Job::fork(&command) }?;

    let not_preloadable = why_not_preloadable(&command[0]);
    let command: Vec<String> = command.iter().map(|it| it.to_string_lossy().into_owned()).collect();
    let mut session = Session::attach(SessionConfig {
        target: job.target(!no_hold),
        commands: vec![command.clone()],
        default_level: Level::Tensor,
        probes: probes.config(),
        capture: Some(match capture {
            Capture::Auto => CaptureMethod::Auto,
            Capture::Ebpf => CaptureMethod::Ebpf,
            Capture::Preload => CaptureMethod::Preload,
        }),
        pipeline: pipeline.config()?,
        interval: recording.interval,
    })?;
    if let Some(cause) = not_preloadable.filter(|_| session.library.is_some()) {
        session.add_note(format!(
            "memprof's library cannot load in {}, since {cause}. Only eBPF probes, where there is the privilege, and counters trace it.",
            command[0]
        ));
    }
    session.record_to(recording.destination().create(&label(&command))?)?;
    session.shows_status = !recording.quiet;
    if let Err(error) = job.start(session.library.as_ref()) {
        session.discard();
        return Ok(report_exec_error(&command[0], &error));
    }

    let recorded = session.run(&mut job, None).and_then(|stopped| {
        let summary = stopped.report();
        if !recording.quiet {
            output::print(format_args!("\n{}", text.render(&summary)))?;
        }
        let exit_code = budget.check(&summary);
        stopped.finish().and(exit_code)
    });
    if let Err(error) = &recorded {
        log::error!("{error:#}");
    }
    // Whatever went wrong here, the command runs to its end.
    Ok(match job.wait() {
        Some(0) => recorded.unwrap_or(ExitCode::FAILURE),
        Some(code @ 1..) => ExitCode::from(code),
        None => ExitCode::FAILURE,
    })
}

/// Returns the exit code that a shell would give.
fn report_exec_error(program: &str, error: &io::Error) -> ExitCode {
    let (fix, code) = match error.kind() {
        ErrorKind::NotFound if program.contains(' ') => {
            ("Give the command without quotes around it", 127)
        }
        ErrorKind::NotFound => ("Check its name and PATH", 127),
        _ => ("Check that it is a program that you may execute", 126),
    };
    log::error!("cannot run {program}: {error}. {fix}");
    ExitCode::from(code)
}

/// The name of the script if there is one, else of the program.
fn label(command: &[String]) -> String {
    let word = command.iter().find(|word| word.ends_with(".py")).unwrap_or(&command[0]);
    let name = Path::new(word).file_name().unwrap_or_default().to_string_lossy();
    name.trim_end_matches(".py").to_owned()
}
