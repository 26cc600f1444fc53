//! The collector: the one process that may need root. It attaches probes, decodes their records and
//! those of the preloaded library, and sends events to memprof over a socket. It exits when that
//! socket closes.
//!
//! All code that loads eBPF is in this directory. The collector also calls the
//! readers that it shares with the unprivileged side: `capture::{heap, pools, stacks, visibility}`
//! and the modules below `capture`.
//!
//! Every read of a job has a timeout, and the ring buffer is drained while one waits.
//!
//! It creates no file. Besides `/proc` and `/sys`, it reads these of a traced process:
//! - as root, the executable and the libraries that it has mapped, for the offsets of probes. It
//!   never maps them, and leaves their DWARF to `capture::symbolizer`;
//! - as root, the names in its `/dev` or `/dev/dri`, to see which GPUs it was given;
//! - as the process's own user, whichever of those a FUSE mount refuses to root;
//! - as the process's own user and inside its root, the source files that its stacks name, for
//!   the text of a line, and PyTorch's `version.py`.

mod attachments;
mod connect;
mod decode;
mod heap_triggers;
mod input;
mod kernel;
mod preload;
mod probes;
mod process_event;
mod process_info;
mod record;
mod stacks;
mod torch_settings;
mod traced_process;
mod tracer;

use std::io::Write as _;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;

pub use self::connect::connect_to_memprof;
use self::input::InputQueue;
pub use self::kernel::{check_probes, return_probes_are_safe};
use self::tracer::Tracer;
use super::protocol::{self, CollectorCommand, CollectorMessage};
use super::target::Target;

/// Most probes do not wake the collector, so the ring buffer must hold well over this much time.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The preloaded library wakes the collector if it must. Each round disturbs a job that has no core
/// to spare.
const HOOKED_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The interval of an agent while no probe fires. Wakeups are most of its overhead.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How often an empty batch is sent, which lets memprof record the samples up to that time.
const HEARTBEAT_NANOS: u64 = 100_000_000;

pub fn serve(mut socket: UnixStream) -> Result<()> {
    // Ctrl-C and Ctrl-Z are for the job and for memprof, which then sends us a command.
    let _ = nix::unistd::setsid();
    if let Ok((_, hard_limit)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit);
    }
    let CollectorCommand::Start { request, preload, last_id } = protocol::receive(&mut socket)?
    else {
        bail!("expected a request")
    };
    // A scheduler signals every process of a job, and the trace must outlast the command. Any other
    // collector may have inherited the signals that memprof has blocked.
    let is_command = matches!(request.target, Target::Command { .. });
    let _ = if is_command { SigSet::all() } else { SigSet::empty() }.thread_set_mask();
    let inputs = InputQueue::new(socket.try_clone()?)?;
    let tracer = match Tracer::start(request, preload, last_id, &inputs) {
        Ok(tracer) => tracer,
        Err(error) => return send(&socket, &CollectorMessage::Failed(format!("{error:#}"))),
    };
    let mut event_loop = EventLoop { socket, tracer, pending_samples: 0, last_sent: None };
    if let Err(error) = event_loop.run(&inputs) {
        let has_memprof_gone = error.downcast_ref().is_some_and(protocol::is_closed);
        let level = if has_memprof_gone { log::Level::Debug } else { log::Level::Error };
        log::log!(level, "the collector cannot go on: {error:#}");
    }

    // Detaching can outlast memprof, so first release the job and any reader of our stderr.
    let EventLoop { mut tracer, socket, .. } = event_loop;
    drop((inputs, std::mem::take(&mut tracer.rings)));
    if let Ok(null) = std::fs::File::options().write(true).open("/dev/null") {
        let _ = nix::unistd::dup2_stderr(null);
    }
    tracer.detach();
    drop(socket);
    Ok(())
}

struct EventLoop {
    socket: UnixStream,
    tracer: Tracer,
    pending_samples: usize,
    last_sent: Option<u64>,
}

impl EventLoop {
    fn run(&mut self, inputs: &InputQueue) -> Result<()> {
        let (has_ebpf, ebpf_error) = (self.tracer.has_ebpf(), self.tracer.ebpf_error.take());
        send(&self.socket, &CollectorMessage::Ready { has_ebpf, ebpf_error })?;
        loop {
            let mut is_last = false;
            for command in inputs.wait(self.poll_interval())? {
                match command {
                    CollectorCommand::Sampled => {
                        self.pending_samples = self.pending_samples.saturating_sub(1)
                    }
                    CollectorCommand::Flush => {
                        self.tracer.poll_pools_soon();
                        self.last_sent = None;
                    }
                    CollectorCommand::EnableWalks(scope) => self.tracer.heaps.scope = Some(scope),
                    CollectorCommand::WalkHeap(request) => {
                        self.tracer.heaps.walker.request(request, false)
                    }
                    _ => is_last = true,
                }
            }
            let exiting = self.tracer.rings.take_holds();
            self.tracer.request_block_tables(|pid| is_last || exiting.contains(&pid));
            // All that a held thread did is in the ring buffers by now.
            self.catch_up()?;
            for (process, is_exiting) in self.tracer.take_sample_requests(&exiting) {
                self.pending_samples += 1;
                send(&self.socket, &CollectorMessage::SampleNow { process, is_exiting })?;
            }
            if !self.tracer.heaps.is_awaited() && self.pending_samples == 0 {
                self.tracer.rings.release();
            }
            if is_last {
                return send(&self.socket, &CollectorMessage::Stopped);
            }
        }
    }

    fn poll_interval(&self) -> Duration {
        match &self.tracer {
            tracer if tracer.rings.is_awaited() => Duration::ZERO,
            tracer if tracer.is_idle() => IDLE_POLL_INTERVAL,
            tracer if tracer.is_only_hooked() => HOOKED_POLL_INTERVAL,
            _ => POLL_INTERVAL,
        }
    }

    fn catch_up(&mut self) -> Result<()> {
        let Self { socket, tracer, last_sent, .. } = self;
        tracer.catch_up(&mut |events, complete_until| {
            if events.is_empty()
                && last_sent
                    .is_some_and(|last| complete_until.saturating_sub(last) < HEARTBEAT_NANOS)
            {
                return Ok(());
            }
            *last_sent = Some(complete_until);
            send(socket, &CollectorMessage::Events { events, complete_until })
        })
    }
}

fn send(mut socket: &UnixStream, message: &CollectorMessage) -> Result<()> {
    Ok(socket.write_all(&protocol::encode(message)?)?)
}
