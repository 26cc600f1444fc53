//! The collector: the one process that needs root. It probes, decodes and sends events over a
//! socket, and touches none of the user's files. It ends when that socket closes.

mod attachments;
mod connect;
mod decode;
mod input;
mod kernel;
mod probes;
mod process_info;
mod ptrace_hold;
mod stacks;
mod traced_process;
mod tracer;

use std::io::Write as _;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub use self::connect::connect_to_memprof;
use self::input::{Input, InputQueue};
pub use self::kernel::{check_probes, return_probes_are_safe};
use self::tracer::Tracer;
use super::protocol::{self, CollectorCommand, CollectorMessage};

/// The probes do not wake the collector, so the ring must hold this long's events, and more.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// For an agent's slow samples, while nothing is heard. Waking is most of what it costs.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How often to say that nothing happened, which lets the samples of that time be recorded.
const HEARTBEAT_NANOS: u64 = 100_000_000;

pub fn serve(mut socket: UnixStream) -> Result<()> {
    // Ctrl-C and Ctrl-Z are for the job and for memprof, which then tells us what to do.
    let _ = nix::unistd::setsid();
    if let Ok((_, hard_limit)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit);
    }
    let CollectorCommand::Start(request) = protocol::receive(&mut socket)? else {
        bail!("expected a request")
    };
    let inputs = InputQueue::new(socket.try_clone()?)?;
    let tracer = match Tracer::start(request, &inputs) {
        Ok(tracer) => tracer,
        Err(error) => return send(&socket, &CollectorMessage::Failed(format!("{error:#}"))),
    };
    let mut event_loop =
        EventLoop { socket, tracer, held: Vec::new(), pending_samples: 0, last_sent: None };
    if let Err(error) = event_loop.run(&inputs) {
        log::debug!("memprof has gone: {error:#}");
    }

    // Detaching can outlast memprof. Nobody may wait for it: not the job, nor a reader of our output.
    let EventLoop { tracer, held, socket, .. } = event_loop;
    drop((inputs, held));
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
    /// Dropping one of these lets a held thread go on.
    held: Vec<Sender<()>>,
    pending_samples: usize,
    last_sent: Option<u64>,
}

impl EventLoop {
    fn run(&mut self, inputs: &InputQueue) -> Result<()> {
        send(&self.socket, &CollectorMessage::Ready)?;
        loop {
            let (mut exiting, mut is_last) = (Vec::new(), false);
            for input in inputs.wait(if self.tracer.is_idle() {
                IDLE_POLL_INTERVAL
            } else {
                POLL_INTERVAL
            })? {
                match input {
                    Input::Command(CollectorCommand::Sampled) => {
                        self.pending_samples = self.pending_samples.saturating_sub(1)
                    }
                    Input::Command(CollectorCommand::Flush) => {
                        self.tracer.poll_pools_soon();
                        self.last_sent = None;
                    }
                    Input::Command(_) => is_last = true,
                    Input::Held { exiting: pid, release } => {
                        exiting.extend(pid);
                        self.held.push(release);
                    }
                    Input::HoldTimedOut => self.tracer.on_hold_timeout(),
                }
            }
            self.tracer.request_block_tables(|pid| is_last || exiting.contains(&pid));
            // All that a held thread did is in the rings by now.
            self.catch_up()?;
            for (process, is_exiting) in self.tracer.take_endings(&exiting) {
                self.pending_samples += 1;
                send(&self.socket, &CollectorMessage::SampleNow { process, is_exiting })?;
            }
            if self.pending_samples == 0 {
                self.held.clear();
            }
            if is_last {
                return send(&self.socket, &CollectorMessage::Stopped);
            }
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
