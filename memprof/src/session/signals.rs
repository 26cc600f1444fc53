//! Signals as a stream, each with its sender.

use anyhow::Result;
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::io::unix::AsyncFd;

const HANDLED: [Signal; 8] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGTSTP,
    Signal::SIGCHLD,
];

/// The signals that ask memprof to stop.
pub const TERMINATING: [Signal; 4] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

pub struct Signals(AsyncFd<SignalFd>);

pub struct ReceivedSignal {
    pub signal: Signal,
    /// `None` for the kernel, which sends a terminal's signals to the whole foreground group.
    pub sender: Option<u32>,
}

/// Call this before any thread starts, since each inherits the mask.
pub fn block() -> Result<SignalFd> {
    let mut signals = SigSet::from_iter(HANDLED);
    if is_ignored(Signal::SIGHUP) {
        // nohup ignores SIGHUP, but a blocked signal is queued even if it is ignored.
        signals.remove(Signal::SIGHUP);
    }
    signals.thread_block()?;
    // SAFETY: neither disposition is a handler.
    unsafe {
        // Otherwise a file-size limit kills memprof, and an ignored SIGCHLD hides the command's status.
        signal::signal(Signal::SIGXFSZ, signal::SigHandler::SigIgn)?;
        signal::signal(Signal::SIGCHLD, signal::SigHandler::SigDfl)?;
    }
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

fn is_ignored(signal: Signal) -> bool {
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    status.is_ok_and(|status| status.sigign >> (signal as u32 - 1) & 1 == 1)
}

/// Stops this process as Ctrl-Z would have, and returns when it is continued.
pub fn suspend() {
    let stop = SigSet::from(Signal::SIGTSTP);
    let _ = stop
        .thread_unblock()
        .and_then(|()| signal::raise(Signal::SIGTSTP))
        .and_then(|()| stop.thread_block());
}

impl Signals {
    pub fn new(descriptor: SignalFd) -> Result<Self> {
        // SAFETY: a `SignalFd` owns its descriptor, and never changes it.
        Ok(Self(unsafe { AsyncFd::register(descriptor) }.map_err(std::io::Error::from)?))
    }

    pub async fn next(&self) -> Result<ReceivedSignal> {
        loop {
            let mut ready = self.0.readable().await?;
            let Some(info) = self.0.get_ref().read_signal()? else {
                ready.clear_ready();
                continue;
            };
            let sender = (info.ssi_code != libc::SI_KERNEL).then_some(info.ssi_pid);
            return Ok(ReceivedSignal { signal: Signal::try_from(info.ssi_signo as i32)?, sender });
        }
    }
}
