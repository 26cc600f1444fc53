//! Starts the command of `memprof run`, in two steps: its PID exists before its program does.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read as _, Write as _};
use std::os::unix::fs::MetadataExt as _;
use std::os::unix::process::CommandExt as _;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context as _, Result};
use nix::sys::signal::{self, SigHandler, Signal};
use nix::sys::wait::waitpid;
use nix::unistd::{self, ForkResult, Pid};

use super::protocol;
use crate::binary::Elf;
use crate::host::{SudoUser, process};
use crate::model::ProcessId;

static WAS_SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores `SIGPIPE` before `main`, so only a constructor sees what was inherited.
#[used]
#[unsafe(link_section = ".init_array")]
static SAVE_SIGPIPE: extern "C" fn() = {
    extern "C" fn save() {
        WAS_SIGPIPE_IGNORED.store(process::ignores_signal(libc::SIGPIPE), Ordering::Relaxed);
    }
    save
};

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
                let variables: Vec<(OsString, OsString)> =
                    protocol::receive(&mut wait).unwrap_or_default();
                let error = exec(Command::new(program).args(arguments).envs(variables), user);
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
        self.open_with(&[])
    }

    /// Like [`Self::open`], and adds to the command's environment.
    pub(crate) fn open_with(&mut self, variables: &[(OsString, OsString)]) -> io::Result<()> {
        if let Some(mut gate) = self.gate.take() {
            // If the child has been killed, its status says so.
            let _ = gate.write_all(&protocol::encode(&variables)?);
        }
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
    if WAS_SIGPIPE_IGNORED.load(Ordering::Relaxed) {
        // SAFETY: ignoring a signal installs no handler. This runs after `Command` has reset it.
        unsafe {
            command.pre_exec(|| Ok(signal::signal(Signal::SIGPIPE, SigHandler::SigIgn).map(drop)?))
        };
    }
    command.exec()
}

/// Why the dynamic linker will not preload a library into `program`, if it will not.
pub fn why_not_preloadable(program: &OsStr) -> Option<&'static str> {
    let path = which::which(program).ok()?;
    let (status, file) = (path.metadata().ok()?, File::open(&path));
    let changes_user =
        status.mode() & libc::S_ISUID != 0 && status.uid() != unistd::getuid().as_raw();
    let changes_group =
        status.mode() & libc::S_ISGID != 0 && status.gid() != unistd::getgid().as_raw();
    if changes_user || changes_group {
        return Some("it is a setuid or setgid program");
    }
    Elf::read(&file.ok()?).ok()?.is_static().then_some("it is statically linked")
}
