//! Launches a command, and traces it from its first instruction to its exit.

use std::ffi::OsString;
use std::io;
use std::ops::ControlFlow;

use anyhow::{Context as _, Result};
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::handler::{SessionHandler, stop_if};
use super::pipeline::EventPipeline;
use super::signals::ReceivedSignal;
use crate::capture::{GatedCommand, Target};
use crate::host::{SudoUser, exit_status};
use crate::model::{Event, ExitStatus, Extension};

/// A child process for a command. As a handler, it forwards signals and stops at the exit.
pub struct Job {
    command: GatedCommand,
    status: Option<ExitStatus>,
}

impl Job {
    /// Forks a child that runs `command` at [`Self::start`]. Under sudo, it runs as the real user.
    ///
    /// # Safety
    ///
    /// The process must have one thread.
    pub unsafe fn fork(command: &[OsString]) -> Result<Self> {
        let user = SudoUser::current();
        if let Some(user) = &user {
            log::warn!(
                "the command runs as {}, but sudo has dropped variables such as PATH, VIRTUAL_ENV and CUDA_VISIBLE_DEVICES. \
                 To keep them, use `memprof run --sudo` in place of `sudo memprof run`",
                user.name
            );
        }
        let (program, arguments) = command.split_first().context("no command")?;
        // SAFETY: the caller guarantees a single thread.
        let command = unsafe { GatedCommand::fork(program, arguments, user.as_ref()) }?;
        Ok(Self { command, status: None })
    }

    /// With `hold`, the collector pauses the job while it attaches probes.
    pub fn target(&self, hold: bool) -> Target {
        Target::Command { process: self.command.id, hold }
    }

    /// An error is that of `exec`.
    pub fn start(&mut self) -> io::Result<()> {
        self.command.open()
    }

    /// Waits for the job, and returns its exit code as a shell gives it.
    pub fn wait(self) -> Option<u8> {
        self.status.or_else(|| waitpid(self.command.pid(), 0)).map(|status| match status {
            ExitStatus::Code(code) => code,
            ExitStatus::Signal(signal) => 128 + signal,
        })
    }
}

impl SessionHandler for Job {
    fn on_tick(&mut self, _: &mut EventPipeline) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    fn on_signal(&mut self, received: &ReceivedSignal) -> ControlFlow<()> {
        let pid = self.command.pid();
        if should_forward(received, pid) {
            let _ = signal::kill(pid, received.signal);
        }
        self.status = waitpid(pid, libc::WNOHANG);
        stop_if(self.status.is_some())
    }

    fn on_end(&mut self, pipeline: &mut EventPipeline) {
        let (time, process) = (pipeline.ledger.duration, self.command.id);
        let exit = self.status.map(|it| Event::fact(time, process, Extension::Exit(it).into()));
        pipeline.push(Vec::from_iter(exit));
    }
}

/// A terminal's signals reach the job by themselves, except a hang-up for the session leader.
fn should_forward(received: &ReceivedSignal, job: Pid) -> bool {
    let job_missed_it = received
        .sender
        .map_or(received.signal == Signal::SIGHUP, |sender| sender as i32 != job.as_raw());
    job_missed_it && !matches!(received.signal, Signal::SIGCHLD | Signal::SIGTSTP)
}

/// This calls libc, as nix cannot decode a death by a real-time signal.
fn waitpid(pid: Pid, flags: i32) -> Option<ExitStatus> {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    let has_ended = unsafe { libc::waitpid(pid.as_raw(), &raw mut status, flags) } > 0;
    has_ended.then(|| exit_status(status))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_gets_each_signal_once() {
        let forwards =
            |signal, sender| should_forward(&ReceivedSignal { signal, sender }, Pid::from_raw(7));
        assert!(forwards(Signal::SIGTERM, Some(1)), "a scheduler signals only memprof");
        assert!(forwards(Signal::SIGHUP, None), "only the session leader gets a hang-up");
        assert!(!forwards(Signal::SIGINT, None), "Ctrl-C goes to the whole group");
        assert!(!forwards(Signal::SIGTERM, Some(7)), "the job signalled its own group");
        assert!(!forwards(Signal::SIGCHLD, Some(8)));
    }
}
