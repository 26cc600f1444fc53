//! Starts the collector, as this user or through sudo, and talks to it.

use std::hash::{BuildHasher as _, RandomState};
use std::io::{self, BufReader, Write as _};
use std::os::fd::{AsFd as _, OwnedFd};
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt as _;
use std::process::{Child, Command, Stdio};
use std::thread;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{self, ForkResult};
use tokio::sync::mpsc;

use super::counters::Sampler;
use super::protocol::{self, Order, Report, Request};
use crate::model::{Event, EventKind, Fact, Nanos};

/// With a few batches in flight, a stalled reader soon shows as a counted loss in the ring.
const BATCHES_IN_FLIGHT: usize = 8;

/// A collector whose probes are on.
pub struct Collector {
    socket: UnixStream,
    child: Option<Child>,
}

pub(super) struct Listening {
    /// Closes when the collector exits.
    pub batches: mpsc::Receiver<Batch>,
    pub is_active: bool,
    socket: UnixStream,
}

pub(super) enum Batch {
    /// With the time up to which no more will come.
    Events(Vec<Event>, Nanos),
    Stopped,
}

impl Collector {
    pub fn start(request: Request, through_sudo: bool) -> Result<Self> {
        let (mut socket, child) = if through_sudo {
            (spawn_through_sudo()?, None)
        } else {
            spawn().context("cannot start the collector")?
        };
        let answer =
            send(&socket, &Order::Start(request)).and_then(|()| protocol::receive(&mut socket));
        let failure = match answer {
            Ok(Report::Ready) => return Ok(Self { socket, child }),
            Ok(Report::Failed(reason)) => anyhow!(reason),
            _ => anyhow!("the collector died as it started; -v shows more"),
        };
        drop(socket);
        reap(child);
        Err(failure)
    }

    pub(super) fn listen(self, sampler: Sampler) -> Result<Listening> {
        let (sender, batches) = mpsc::channel(BATCHES_IN_FLIGHT);
        let socket = self.socket.try_clone()?;
        thread::Builder::new().name("listener".into()).spawn(move || {
            let mut reports = BufReader::new(&self.socket);
            while let Ok(report) = protocol::receive(&mut reports) {
                if let Some(batch) = self.handle(report, &sampler)
                    && sender.blocking_send(batch).is_err()
                {
                    return;
                }
            }
            reap(self.child);
        })?;
        Ok(Listening { batches, is_active: true, socket })
    }

    fn handle(&self, report: Report, sampler: &Sampler) -> Option<Batch> {
        match report {
            Report::Events { events, complete_until } => {
                for event in &events {
                    if let Some(Fact::Process { command, .. }) = event.as_fact() {
                        sampler.adopt(event.process, command.clone());
                    }
                }
                if events.iter().any(|event| matches!(event.kind, EventKind::Driver(_))) {
                    sampler.hurry();
                }
                Some(Batch::Events(events, complete_until))
            }
            Report::SampleNow { process, is_exiting } => {
                sampler.sample_now(process, is_exiting);
                let _ = send(&self.socket, &Order::Sampled);
                None
            }
            Report::Stopped => Some(Batch::Stopped),
            Report::Ready | Report::Failed(_) => None,
        }
    }
}

impl Listening {
    pub fn flush(&self) {
        let _ = send(&self.socket, &Order::Flush);
    }

    pub fn stop(&self) {
        // If it has died, `batches` closes instead.
        let _ = send(&self.socket, &Order::Stop);
    }
}

fn send(mut socket: &UnixStream, order: &Order) -> io::Result<()> {
    socket.write_all(&protocol::encode(order)?)
}

fn reap(child: Option<Child>) {
    if let Some(mut child) = child {
        let _ = child.wait();
    }
}

fn collector_arguments() -> impl Iterator<Item = &'static str> {
    ["collect"].into_iter().chain(log::log_enabled!(log::Level::Debug).then_some("--verbose"))
}

fn spawn() -> io::Result<(UnixStream, Option<Child>)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg0("memprof")
        .args(collector_arguments())
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null());
    Ok((ours, Some(command.spawn()?)))
}

/// sudo passes on no descriptor and keeps the terminal while it runs. So the collector calls
/// back, and then leaves sudo behind.
fn spawn_through_sudo() -> Result<UnixStream> {
    let name = format!("memprof-{:016x}", RandomState::new().hash_one(std::process::id()));
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    let mut sudo = Command::new("sudo");
    sudo.arg("--")
        .arg(std::env::current_exe()?)
        .args(collector_arguments())
        .args(["--connect", &name]);
    let status = sudo.stdin(Stdio::null()).stdout(Stdio::null()).status();
    let status = status
        .map_err(|error| anyhow!("cannot run sudo: {error}. Install it, or run memprof as root"))?;
    ensure!(
        status.success(),
        "sudo did not start the collector ({status}). Check that `sudo -v` works for you"
    );

    listener.set_nonblocking(true)?;
    while let Ok((socket, _)) = listener.accept() {
        // Any local user can reach an abstract socket.
        if getsockopt(&socket, sockopt::PeerCredentials)?.uid() == 0 {
            return Ok(socket);
        }
    }
    bail!("the collector that sudo started did not connect as root. Run memprof itself under sudo")
}

/// The collector's end: standard input, or the socket of this name, after which it detaches.
pub fn connect_to_memprof(name: Option<&str>) -> Result<UnixStream> {
    let Some(name) = name else {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket
            .local_addr()
            .map_err(|_| anyhow!("`collect` is for memprof's own use; try `memprof track`"))?;
        return Ok(socket);
    };
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    // The end of sudo's terminal must not end us.
    // SAFETY: ignoring a signal installs no handler.
    unsafe {
        nix::sys::signal::signal(nix::sys::signal::SIGHUP, nix::sys::signal::SigHandler::SigIgn)
    }?;
    // SAFETY: there is one thread so far.
    if let ForkResult::Parent { .. } = unsafe { unistd::fork() }? {
        std::process::exit(0);
    }
    Ok(socket)
}
