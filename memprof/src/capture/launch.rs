//! Starts the command of `memprof run`, in two steps: its PID exists before its program does.

use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter, Read as _, Write as _};
use std::os::unix::process::CommandExt as _;
use std::process::Command;

use anyhow::{Context as _, Result};
use nix::sys::signal::{self, Signal};
use nix::sys::wait::waitpid;
use nix::unistd::{self, ForkResult, Pid};

use crate::host::{SudoUser, process};
use crate::model::ProcessId;

/// A child that waits to exec. Dropping it before [`Self::open`] kills the child. If memprof
/// dies, the child runs its command.
pub struct GatedCommand {
    pub id: ProcessId,
    gate: Option<PipeWriter>,
    /// This pipe closes at the exec, or carries its errno.
    exec_error: PipeReader,
}

impl GatedCommand {
    /// # Safety
    ///
    /// The process must have one thread. The child also inherits the signal mask and open files
    /// as they are now, so this comes first.
    pub unsafe fn fork(
        program: &OsString,
        arguments: &[OsString],
        user: Option<&SudoUser>,
    ) -> Result<Self> {
        let (mut wait, gate) = io::pipe()?;
        let (exec_error, mut report) = io::pipe()?;
        // SAFETY: the caller guarantees that there is one thread.
        match unsafe { unistd::fork() }.context("cannot start the command")? {
            ForkResult::Parent { child } => {
                let id =
                    process::stat(child.as_raw() as u32).context("cannot read /proc; mount it")?.id;
                Ok(Self { id, gate: Some(gate), exec_error })
            }
            ForkResult::Child => {
                drop(gate);
                let _ = wait.read_to_end(&mut Vec::new());
                let error = exec(Command::new(program).args(arguments), user);
                let _ =
                    report.write_all(&error.raw_os_error().unwrap_or(libc::EINVAL).to_ne_bytes());
                // SAFETY: it only ends the process, without running the parent's clean-up.
                unsafe { libc::_exit(127) }
            }
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.id.pid() as i32)
    }

    /// Returns once the program has replaced the child, or could not.
    pub fn open(&mut self) -> io::Result<()> {
        self.gate = None;
        let mut errno = [0; 4];
        match self.exec_error.read_exact(&mut errno) {
            Ok(()) => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
            Err(_) => Ok(()),
        }
    }
}

impl Drop for GatedCommand {
    fn drop(&mut self) {
        if self.gate.is_some() {
            let _ = signal::kill(self.pid(), Signal::SIGKILL);
            let _ = waitpid(self.pid(), None);
        }
    }
}

fn exec(command: &mut Command, user: Option<&SudoUser>) -> io::Error {
    if let Some(user) = user {
        if let Err(error) = user.drop_privileges() {
            return error.into();
        }
        command
            .env("USER", &user.name)
            .env("LOGNAME", &user.name)
            .envs(user.home.iter().map(|home| ("HOME", home)));
    }
    command.exec()
}
