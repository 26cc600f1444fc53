//! Starts the collector, as this user or through sudo, and talks to it.

use std::hash::{BuildHasher as _, RandomState};
use std::io::{self, BufReader, Write as _};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::{CommandExt as _, ExitStatusExt as _};
use std::process::{Child, Command, Stdio};
use std::thread;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;
use tokio::sync::mpsc;

use super::heap::{WalkRequest, WalkScope};
use super::protocol::{self, CollectorCommand, CollectorMessage, PreloadRequest, Request};
use super::provisional::IdResolver;
use super::sampler::Sampler;
use super::target::Target;
use crate::host::exit_status;
use crate::model::{Event, EventKind, ExitStatus, Fact, Library, Nanos};

/// The queue is short, so that a stalled reader soon shows as a counted loss in the ring buffer.
const MAX_QUEUED_BATCHES: usize = 8;

/// A collector process that has attached its probes.
pub struct Collector {
    socket: UnixStream,
    child: Option<Child>,
    pub(super) settings: CollectorSettings,
    pub(crate) has_ebpf: bool,
    /// Why it has no eBPF, if that was tried.
    pub(crate) ebpf_error: Option<String>,
}

/// What it takes to start the same collector again.
#[derive(Clone)]
pub(super) struct CollectorSettings {
    request: Request,
    preload: Option<PreloadRequest>,
    through_sudo: bool,
    /// The highest id of a frame, a stack or a range so far.
    pub last_id: u32,
}

pub(super) struct CollectorConnection {
    /// Closes when the collector exits.
    pub batches: mpsc::Receiver<Batch>,
    socket: UnixStream,
    /// The collector's PID, if it is memprof's child and a command waits for it.
    holder: Option<Pid>,
}

pub(super) enum Batch {
    /// Events, and the time up to which no more will come.
    Events(Vec<Event>, Nanos),
    Stopped,
    /// The last batch. `status` is unknown under sudo.
    Exited {
        status: Option<ExitStatus>,
        last_id: u32,
    },
}

impl Collector {
    pub fn start(request: Request, through_sudo: bool) -> Result<Self> {
        Self::start_with(request, None, through_sudo)
    }

    pub(crate) fn start_with(
        request: Request,
        preload: Option<PreloadRequest>,
        through_sudo: bool,
    ) -> Result<Self> {
        Self::launch(CollectorSettings { request, preload, through_sudo, last_id: 0 }, &[])
    }

    /// No one is there to give sudo a password now.
    pub(super) fn restart(settings: CollectorSettings) -> Result<Self> {
        Self::launch(settings, &["--non-interactive"])
    }

    fn launch(settings: CollectorSettings, sudo_flags: &[&str]) -> Result<Self> {
        let CollectorSettings { request, preload, through_sudo, last_id } = settings.clone();
        let (mut socket, child) = if through_sudo {
            (spawn_through_sudo(sudo_flags)?, None)
        } else {
            spawn().context("cannot start the collector")?
        };
        let reply = send(&socket, &CollectorCommand::Start { request, preload, last_id })
            .and_then(|()| protocol::receive(&mut socket));
        let reason = match reply {
            Ok(CollectorMessage::Ready { has_ebpf, ebpf_error }) => {
                return Ok(Self { socket, child, settings, has_ebpf, ebpf_error });
            }
            Ok(CollectorMessage::Failed(reason)) => Some(reason),
            _ => None,
        };
        drop(socket);
        let ending = reap(child).map_or("died".into(), |status| status.to_string());
        bail!(
            reason
                .unwrap_or_else(|| format!("the collector {ending} as it started; -v shows more"))
        )
    }

    pub(super) fn connect(self, sampler: Sampler) -> Result<CollectorConnection> {
        let (sender, batches) = mpsc::channel(MAX_QUEUED_BATCHES);
        let socket = self.socket.try_clone()?;
        let holds = matches!(self.settings.request.target, Target::Command { hold: true, .. });
        let holder = self.child.as_ref().filter(|_| holds).map(|it| Pid::from_raw(it.id() as i32));
        thread::Builder::new().name("listener".into()).spawn(move || {
            let (mut messages, mut last_id) = (BufReader::new(&self.socket), self.settings.last_id);
            let mut ids = IdResolver::default();
            while let Ok(message) = protocol::receive(&mut messages).inspect_err(log_unless_closed)
            {
                if let Some(batch) = self.handle(message, &sampler, &mut ids, &mut last_id)
                    && sender.blocking_send(batch).is_err()
                {
                    break;
                }
            }
            let _ = self.socket.shutdown(Shutdown::Both);
            let _ = sender.blocking_send(Batch::Exited { status: reap(self.child), last_id });
        })?;
        Ok(CollectorConnection { batches, socket, holder })
    }

    fn handle(
        &self,
        message: CollectorMessage,
        sampler: &Sampler,
        ids: &mut IdResolver,
        last_id: &mut u32,
    ) -> Option<Batch> {
        match message {
            CollectorMessage::Events { mut events, complete_until } => {
                ids.resolve(&mut events, &sampler.unclaimed);
                for event in &events {
                    match event.as_fact() {
                        Some(Fact::Process { parent, command }) => {
                            sampler.add_process(event.process, *parent, command.clone())
                        }
                        Some(
                            Fact::Frame { id, .. }
                            | Fact::Stack { id, .. }
                            | Fact::Range { id, .. },
                        ) => *last_id = *id.max(last_id),
                        Some(Fact::Library { library: Library::Torch, .. }) if !self.has_ebpf => {
                            sampler.set_hooked(event.process, true)
                        }
                        Some(Fact::Exec) if !self.has_ebpf => {
                            sampler.set_hooked(event.process, false)
                        }
                        _ => {}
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
            CollectorMessage::Ready { .. } | CollectorMessage::Failed(_) => None,
        }
    }
}

impl CollectorConnection {
    /// A collector that has been stopped would let the command go on without its probes.
    pub fn continue_if_holding(&self) {
        self.holder.inspect(|&pid| _ = kill(pid, Signal::SIGCONT));
    }

    pub fn flush(&self) {
        let _ = send(&self.socket, &CollectorCommand::Flush);
    }

    pub fn enable_walks(&self, scope: WalkScope) {
        let _ = send(&self.socket, &CollectorCommand::EnableWalks(scope));
    }

    pub fn walk_heap(&self, request: WalkRequest) {
        let _ = send(&self.socket, &CollectorCommand::WalkHeap(request));
    }

    pub fn stop(&self) {
        // If it has died, `batches` closes instead.
        let _ = send(&self.socket, &CollectorCommand::Stop);
    }
}

fn send(mut socket: &UnixStream, command: &CollectorCommand) -> io::Result<()> {
    socket.write_all(&protocol::encode(command)?)
}

fn log_unless_closed(error: &io::Error) {
    if !protocol::is_closed(error) {
        log::error!("cannot read the collector's message: {error}");
    }
}

fn reap(child: Option<Child>) -> Option<ExitStatus> {
    child?.wait().ok().map(|status| exit_status(status.into_raw()))
}

fn collector_arguments() -> impl Iterator<Item = &'static str> {
    ["collect"].into_iter().chain(log::log_enabled!(log::Level::Debug).then_some("--verbose"))
}

fn spawn() -> io::Result<(UnixStream, Option<Child>)> {
    let (ours, theirs) = UnixStream::pair()?;
    // This path still works after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("memprof")
        .args(collector_arguments())
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null());
    Ok((ours, Some(command.spawn()?)))
}

/// sudo passes on no descriptor and keeps the terminal while it runs. So the collector connects
/// back to memprof, and then forks so that sudo exits.
fn spawn_through_sudo(flags: &[&str]) -> Result<UnixStream> {
    let name = format!("memprof-{:016x}", RandomState::new().hash_one(std::process::id()));
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    let mut sudo = Command::new("sudo");
    sudo.args(flags)
        .arg("--")
        .arg(std::env::current_exe()?)
        .args(collector_arguments())
        .args(["--connect", &name]);
    // Ctrl-C must end its prompt, though memprof may have blocked that signal.
    // SAFETY: the closure makes one system call.
    unsafe { sudo.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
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
