//! Starts the collector, as this user or through sudo, and talks to it.

use std::hash::{BuildHasher as _, RandomState};
use std::io::{self, BufReader, Write as _};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt as _;
use std::process::{Child, Command, Stdio};
use std::thread;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use tokio::sync::mpsc;

use super::protocol::{self, CollectorCommand, CollectorMessage, Request};
use super::sampler::Sampler;
use crate::model::{Event, EventKind, Fact, Nanos};

/// The queue is short, so that a stalled reader soon shows as a counted loss in the ring buffer.
const MAX_QUEUED_BATCHES: usize = 8;

/// A collector process that has attached its probes.
pub struct Collector {
    socket: UnixStream,
    child: Option<Child>,
}

pub(super) struct CollectorConnection {
    /// Closes when the collector exits.
    pub batches: mpsc::Receiver<Batch>,
    pub is_active: bool,
    socket: UnixStream,
}

pub(super) enum Batch {
    /// Events, and the time up to which no more will come.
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
        let reply = send(&socket, &CollectorCommand::Start(request))
            .and_then(|()| protocol::receive(&mut socket));
        let error = match reply {
            Ok(CollectorMessage::Ready) => return Ok(Self { socket, child }),
            Ok(CollectorMessage::Failed(reason)) => anyhow!(reason),
            _ => anyhow!("the collector died as it started; -v shows more"),
        };
        drop(socket);
        reap(child);
        Err(error)
    }

    pub(super) fn connect(self, sampler: Sampler) -> Result<CollectorConnection> {
        let (sender, batches) = mpsc::channel(MAX_QUEUED_BATCHES);
        let socket = self.socket.try_clone()?;
        thread::Builder::new().name("listener".into()).spawn(move || {
            let mut messages = BufReader::new(&self.socket);
            while let Ok(message) = protocol::receive(&mut messages) {
                if let Some(batch) = self.handle(message, &sampler)
                    && sender.blocking_send(batch).is_err()
                {
                    return;
                }
            }
            reap(self.child);
        })?;
        Ok(CollectorConnection { batches, is_active: true, socket })
    }

    fn handle(&self, message: CollectorMessage, sampler: &Sampler) -> Option<Batch> {
        match message {
            CollectorMessage::Events { events, complete_until } => {
                for event in &events {
                    if let Some(Fact::Process { command, .. }) = event.as_fact() {
                        sampler.add_process(event.process, command.clone());
                    }
                }
                if events.iter().any(|event| matches!(event.kind, EventKind::Driver(_))) {
                    sampler.sample_soon();
                }
                Some(Batch::Events(events, complete_until))
            }
            CollectorMessage::SampleNow { process, is_exiting } => {
                sampler.sample_now(process, is_exiting);
                let _ = send(&self.socket, &CollectorCommand::Sampled);
                None
            }
            CollectorMessage::Stopped => Some(Batch::Stopped),
            CollectorMessage::Ready | CollectorMessage::Failed(_) => None,
        }
    }
}

impl CollectorConnection {
    pub fn flush(&self) {
        let _ = send(&self.socket, &CollectorCommand::Flush);
    }

    pub fn stop(&self) {
        // If it has died, `batches` closes instead.
        let _ = send(&self.socket, &CollectorCommand::Stop);
    }
}

fn send(mut socket: &UnixStream, command: &CollectorCommand) -> io::Result<()> {
    socket.write_all(&protocol::encode(command)?)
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

/// sudo passes on no descriptor and keeps the terminal while it runs. So the collector connects
/// back to memprof, and then forks so that sudo exits.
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
