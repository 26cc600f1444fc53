//! Launches a command, and traces it from its first instruction to its exit.

use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::ControlFlow;

use anyhow::{Context as _, Result};
use memprof_common::preload::CONFIG_VARIABLE;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::handler::{SessionHandler, stop_if};
use super::pipeline::EventPipeline;
use super::tracers::PreloadedLibrary;
use crate::capture::{GatedCommand, Target};
use crate::host::{SudoUser, exit_status};
use crate::model::{Event, ExitStatus, Extension};

/// A child process for a command. As a handler, it stops at the exit.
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

    /// With `hold`, the job waits for the collector where that has something to attach or to read.
    pub fn target(&self, hold: bool) -> Target {
        Target::Command { process: self.command.id, hold }
    }

    /// An error is that of `exec`.
    pub fn start(&mut self, library: Option<&PreloadedLibrary>) -> io::Result<()> {
        let Some(PreloadedLibrary { path, config }) = library else { return self.command.open() };
        // The job's own libraries keep their places.
        let earlier = std::env::var_os("LD_PRELOAD").filter(|it| !it.is_empty());
        let libraries =
            Vec::from_iter(earlier.into_iter().chain([path.into()])).join(OsStr::new(":"));
        self.command.open_with(&[
            ("LD_PRELOAD".into(), libraries),
            (CONFIG_VARIABLE.into(), config.to_string().into()),
        ])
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

    fn on_signal(&mut self, _: Signal) -> ControlFlow<()> {
        self.status = waitpid(self.command.pid(), libc::WNOHANG);
        stop_if(self.status.is_some())
    }

    fn on_end(&mut self, pipeline: &mut EventPipeline) {
        let (time, process) = (pipeline.ledger.duration, self.command.id);
        let exit = self.status.map(|it| Event::fact(time, process, Extension::Exit(it).into()));
        pipeline.push(Vec::from_iter(exit));
    }
}

/// This calls libc, as nix cannot decode a death by a real-time signal.
fn waitpid(pid: Pid, flags: i32) -> Option<ExitStatus> {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    let has_ended = unsafe { libc::waitpid(pid.as_raw(), &raw mut status, flags) } > 0;
    has_ended.then(|| exit_status(status))
}
