//! `memprof run`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::Args;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::book::{Book, WatchOptions};
use super::budget::BudgetOptions;
use super::options::{ProbeOptions, RecordingOptions};
use super::output;
use super::session::{Plan, Referee, Session};
use super::signals::Received;
use crate::capture::{GatedCommand, Target};
use crate::host::SudoUser;
use crate::model::Level;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    probes: ProbeOptions,
    #[command(flatten)]
    recording: RecordingOptions,
    /// Do not pause the command while probes go on. Use it with a debugger; first allocations may be missed
    #[arg(long)]
    no_hold: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    watch: WatchOptions,
    #[command(flatten)]
    budget: BudgetOptions,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    output::check_recording(&arguments.recording)?;
    let user = SudoUser::current();
    if let Some(user) = &user {
        log::warn!(
            "the command runs as {}, but sudo has dropped variables such as PATH, VIRTUAL_ENV and CUDA_VISIBLE_DEVICES. \
             To keep them, use `memprof run --sudo` in place of `sudo memprof run`",
            user.name
        );
    }
    let (program, rest) = arguments.command.split_first().context("no command")?;
    // SAFETY: no thread has been started yet.
    let mut command = unsafe { GatedCommand::fork(program, rest, user.as_ref()) }?;

    let words: Vec<String> =
        arguments.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let target = Target::Command { process: command.id, hold: !arguments.no_hold };
    let Arguments { probes, recording, watch, budget, .. } = &arguments;
    let (commands, interval) = (vec![words.clone()], recording.interval);
    let mut session = Session::attach(Plan {
        target,
        commands,
        default_level: Level::Tensor,
        probes,
        watch,
        interval,
    })?;
    session.record_to(output::create_recording(recording, &subject(&words))?)?;
    session.shows_status = !recording.quiet;
    if let Err(error) = command.open() {
        session.discard();
        let (fix, code) = match error.kind() {
            ErrorKind::NotFound if words[0].contains(' ') => {
                ("Give the command without quotes around it", 127)
            }
            ErrorKind::NotFound => ("Check its name and PATH", 127),
            _ => ("Check that it is a program that you may execute", 126),
        };
        log::error!("cannot run {}: {error}. {fix}", words[0]);
        return Ok(ExitCode::from(code));
    }

    let mut job = Job { pid: command.pid(), code: None };
    let recorded = session.follow(&mut job, None).and_then(|ended| {
        let verdict = budget.judge(&ended.summary(recording.quiet)?);
        ended.finish().and(verdict)
    });
    if let Err(error) = &recorded {
        log::error!("{error:#}");
    }
    // Whatever went wrong here, the command runs to its end.
    Ok(match job.code.or_else(|| job.wait(0)) {
        Some(0) => recorded.unwrap_or(ExitCode::FAILURE),
        Some(code @ 1..) => ExitCode::from(code),
        None => ExitCode::FAILURE,
    })
}

/// The script if there is one, else the program.
fn subject(command: &[String]) -> String {
    let word = command.iter().find(|word| word.ends_with(".py")).unwrap_or(&command[0]);
    let name = Path::new(word).file_name().unwrap_or_default().to_string_lossy();
    name.trim_end_matches(".py").to_owned()
}

struct Job {
    pid: Pid,
    code: Option<u8>,
}

impl Job {
    /// Its exit code as a shell gives it, once it has one. nix cannot decode real-time signals.
    fn wait(&self, flags: i32) -> Option<u8> {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        let has_ended = unsafe { libc::waitpid(self.pid.as_raw(), &raw mut status, flags) } > 0;
        has_ended.then(|| if libc::WIFEXITED(status) { libc::WEXITSTATUS(status) } else { 128 + libc::WTERMSIG(status) } as u8)
    }
}

impl Referee for Job {
    fn is_over_after_signal(&mut self, received: &Received) -> bool {
        // The command has had a terminal's signals already, except a hang-up meant for the session's leader.
        let is_for_us_alone = received
            .sender
            .map_or(received.signal == Signal::SIGHUP, |sender| sender as i32 != self.pid.as_raw());
        if is_for_us_alone && !matches!(received.signal, Signal::SIGCHLD | Signal::SIGTSTP) {
            let _ = signal::kill(self.pid, received.signal);
        }
        self.code = self.wait(libc::WNOHANG);
        self.code.is_some()
    }

    fn is_over(&mut self, _: &mut Book) -> bool {
        false
    }
}
