//! A process that stands beside the command of `memprof run`, and reports each signal that it gets.
//!
//! A signal does not say who else it was sent to. Whatever signals a process group, a cgroup or a
//! tree of processes reaches the witness as it does the command, and what signals memprof alone
//! reaches neither. For `pkill`, the witness has the command's words, and not memprof's name.

use std::io::{self, Write as _};
use std::os::fd::AsFd as _;
use std::os::unix::process::CommandExt as _;
use std::process::{ChildStdout, Command, Stdio};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{self, Pid};

/// The name that the program is started under.
pub const NAME: &str = "signal-witness";
const JOB_VARIABLE: &str = "JOB_PID";
/// How often the witness checks that the command is still in its process group.
const GROUP_CHECK_MILLIS: u8 = 100;

/// Returns the pipe that has a byte for each signal. The witness exits when that is closed. It
/// inherits the caller's mask, so a signal that comes while it starts is kept.
pub(super) fn spawn(job: Pid, command: &[String]) -> io::Result<ChildStdout> {
    let mut witness = Command::new("/proc/self/exe");
    witness.arg0(NAME).args(command).env_clear().env(JOB_VARIABLE, job.to_string());
    witness.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    witness.spawn()?.stdout.take().ok_or(io::ErrorKind::BrokenPipe.into())
}

pub fn serve() -> Result<()> {
    let job = Pid::from_raw(std::env::var(JOB_VARIABLE)?.parse()?);
    nix::sys::prctl::set_name(c"signal-witness")?;
    SigSet::all().thread_block()?;
    let (signals, mut pipe) =
        (SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK)?, io::stdout());
    loop {
        // A signal to memprof's group no longer reaches a command that has left it.
        if unistd::getpgid(Some(job)).is_ok_and(|group| group != unistd::getpgrp()) {
            let _ = unistd::setpgid(Pid::this(), Pid::this());
        }
        let mut ready = [
            PollFd::new(signals.as_fd(), PollFlags::POLLIN),
            PollFd::new(pipe.as_fd(), PollFlags::empty()),
        ];
        let _ = poll(&mut ready, GROUP_CHECK_MILLIS);
        if ready[1].any() == Some(true) {
            return Ok(());
        }
        while let Some(info) = signals.read_signal()? {
            pipe.write_all(&[info.ssi_signo as u8]).and_then(|()| pipe.flush())?;
        }
    }
}
