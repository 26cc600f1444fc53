//! Signals as a stream.

use anyhow::{Context as _, Result};
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::signal_relay;
use crate::host::process;
use crate::model::ProcessId;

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

/// Where a session's signals come from. It needs no runtime yet.
pub enum SignalSource {
    Direct(SignalFd),
    /// Only `SIGCHLD` and `SIGTSTP`: the rest are the command's.
    Relayed(UnboundedReceiver<Signal>),
}

pub enum Signals {
    Direct(AsyncFd<SignalFd>),
    Relayed(UnboundedReceiver<Signal>),
}

/// Call this before any thread starts, since each inherits the mask.
pub fn block() -> Result<SignalFd> {
    let mut signals = SigSet::from_iter(HANDLED);
    if process::ignores_signal(libc::SIGHUP) {
        // nohup ignores SIGHUP, but a blocked signal is queued even if it is ignored.
        signals.remove(Signal::SIGHUP);
    }
    take_over(&signals)
}

/// Like [`block`], and passes the signals on to the command `job` for as long as memprof runs.
pub fn relay_to(job: ProcessId, command: &[String]) -> Result<SignalSource> {
    let (sender, receiver) = mpsc::unbounded_channel();
    signal_relay::start(take_over(&signal_relay::relayed())?, job, command, sender)?;
    Ok(SignalSource::Relayed(receiver))
}

fn take_over(signals: &SigSet) -> Result<SignalFd> {
    signals.thread_block()?;
    // SAFETY: neither disposition is a handler.
    unsafe {
        // Otherwise a file-size limit kills memprof, and an ignored SIGCHLD hides the command's status.
        signal::signal(Signal::SIGXFSZ, signal::SigHandler::SigIgn)?;
        signal::signal(Signal::SIGCHLD, signal::SigHandler::SigDfl)?;
    }
    Ok(SignalFd::with_flags(signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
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
    pub fn new(source: SignalSource) -> Result<Self> {
        Ok(match source {
            SignalSource::Direct(it) => {
                // SAFETY: a `SignalFd` owns its descriptor, and never changes it.
                Self::Direct(unsafe { AsyncFd::register(it) }.map_err(std::io::Error::from)?)
            }
            SignalSource::Relayed(receiver) => Self::Relayed(receiver),
        })
    }

    pub async fn next(&mut self) -> Result<Signal> {
        let descriptor = match self {
            Self::Direct(descriptor) => descriptor,
            Self::Relayed(receiver) => return receiver.recv().await.context("cannot read signals"),
        };
        loop {
            let mut ready = descriptor.readable().await?;
            match descriptor.get_ref().read_signal()? {
                Some(info) => return Ok(Signal::try_from(info.ssi_signo as i32)?),
                None => ready.clear_ready(),
            }
        }
    }
}
