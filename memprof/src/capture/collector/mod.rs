//! The collector: the one process that needs root. It probes, decodes and sends events over a
//! socket, and touches none of the user's files. It ends when that socket closes.

mod attachments;
mod herald;
mod holder;
mod inbox;
mod traced;
mod tracer;

use std::io::Write as _;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::inbox::{Inbox, Message};
use self::tracer::Tracer;
use super::protocol::{self, Order, Report};

/// The probes do not wake the collector, so the ring must hold this long's events, and more.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// For an agent's slow samples, while nothing is heard. Waking is most of what it costs.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How often to say that nothing happened, which lets the samples of that time be recorded.
const HEARTBEAT_NANOS: u64 = 100_000_000;

pub fn serve(mut socket: UnixStream) -> Result<()> {
    // Ctrl-C and Ctrl-Z are for the job and for memprof, which then tells us what to do.
    let _ = nix::unistd::setsid();
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
    let Order::Start(request) = protocol::receive(&mut socket)? else {
        bail!("expected a request")
    };
    let inbox = Inbox::new(socket.try_clone()?)?;
    let tracer = match Tracer::start(request, &inbox) {
        Ok(tracer) => tracer,
        Err(error) => return send(&socket, &Report::Failed(format!("{error:#}"))),
    };
    let mut session =
        Session { socket, tracer, held: Vec::new(), samples_asked: 0, last_report: None };
    if let Err(error) = session.run(&inbox) {
        log::debug!("memprof has gone: {error:#}");
    }

    // Detaching can outlast memprof. Nobody may wait for it: not the job, nor a reader of our output.
    let Session { tracer, held, socket, .. } = session;
    drop((inbox, held));
    if let Ok(null) = std::fs::File::options().write(true).open("/dev/null") {
        let _ = nix::unistd::dup2_stderr(null);
    }
    tracer.detach();
    drop(socket);
    Ok(())
}

struct Session {
    socket: UnixStream,
    tracer: Tracer,
    /// Dropping one of these lets a held thread go on.
    held: Vec<Sender<()>>,
    samples_asked: usize,
    last_report: Option<u64>,
}

impl Session {
    fn run(&mut self, inbox: &Inbox) -> Result<()> {
        send(&self.socket, &Report::Ready)?;
        loop {
            let (mut exiting, mut is_last) = (Vec::new(), false);
            for message in inbox.wait(if self.tracer.may_doze() {
                IDLE_POLL_INTERVAL
            } else {
                POLL_INTERVAL
            })? {
                match message {
                    Message::Order(Order::Sampled) => {
                        self.samples_asked = self.samples_asked.saturating_sub(1)
                    }
                    Message::Order(Order::Flush) => {
                        self.tracer.poll_pools_soon();
                        self.last_report = None;
                    }
                    Message::Order(_) => is_last = true,
                    Message::Held { exiting: pid, release } => {
                        exiting.extend(pid);
                        self.held.push(release);
                    }
                    Message::HoldTimedOut => self.tracer.note_missed_hold(),
                }
            }
            self.tracer.look_at_pools(|pid| is_last || exiting.contains(&pid));
            // All that a held thread did is in the rings by now.
            self.catch_up()?;
            for (process, is_exiting) in self.tracer.take_endings(&exiting) {
                self.samples_asked += 1;
                send(&self.socket, &Report::SampleNow { process, is_exiting })?;
            }
            if self.samples_asked == 0 {
                self.held.clear();
            }
            if is_last {
                return send(&self.socket, &Report::Stopped);
            }
        }
    }

    fn catch_up(&mut self) -> Result<()> {
        let Self { socket, tracer, last_report, .. } = self;
        tracer.catch_up(&mut |events, complete_until| {
            if events.is_empty()
                && last_report
                    .is_some_and(|last| complete_until.saturating_sub(last) < HEARTBEAT_NANOS)
            {
                return Ok(());
            }
            *last_report = Some(complete_until);
            send(socket, &Report::Events { events, complete_until })
        })
    }
}

fn send(mut socket: &UnixStream, report: &Report) -> Result<()> {
    Ok(socket.write_all(&protocol::encode(report)?)?)
}
