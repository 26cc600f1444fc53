//! Passes the signals that memprof gets on to its command, unless that has got them too.

use std::io::Read as _;
use std::os::fd::AsFd as _;
use std::process::ChildStdout;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SignalFd, siginfo};
use nix::unistd::Pid;
use tokio::sync::mpsc::UnboundedSender;

use super::signal_witness;
use crate::host::process;
use crate::model::ProcessId;

/// A scheduler that signals a job's processes one by one gets to them all within this time.
const WINDOW: Duration = Duration::from_millis(200);

/// All that can be caught, but for those that stop memprof itself when it uses the terminal.
pub fn relayed() -> SigSet {
    let mut signals = SigSet::all();
    [Signal::SIGTTIN, Signal::SIGTTOU].into_iter().for_each(|signal| signals.remove(signal));
    signals
}

/// Starts a thread, which sends `SIGCHLD` and `SIGTSTP` to `session` too.
pub fn start(
    signals: SignalFd,
    job: ProcessId,
    command: &[String],
    session: UnboundedSender<Signal>,
) -> Result<()> {
    let witness = signal_witness::spawn(Pid::from_raw(job.pid() as i32), command);
    let witness =
        witness.inspect_err(|error| log::debug!("cannot start the signal witness: {error}")).ok();
    let relay = move || run(&signals, witness, job, &session);
    std::thread::Builder::new().name("signal-relay".into()).spawn(relay)?;
    Ok(())
}

fn run(
    signals: &SignalFd,
    mut witness: Option<ChildStdout>,
    job: ProcessId,
    session: &UnboundedSender<Signal>,
) {
    let mut matcher = Matcher::default();
    loop {
        let descriptors = [Some(signals.as_fd()), witness.as_ref().map(|it| it.as_fd())];
        let mut ready: Vec<_> = descriptors
            .into_iter()
            .flatten()
            .map(|it| PollFd::new(it, PollFlags::POLLIN))
            .collect();
        let _ = poll(&mut ready, if matcher.is_idle() { PollTimeout::NONE } else { 10_u8.into() });
        let (has_news, now) =
            (ready.get(1).is_some_and(|it| it.any() == Some(true)), Instant::now());

        let mut numbers = [0; 256];
        match witness.as_mut().filter(|_| has_news).map(|it| it.read(&mut numbers)) {
            Some(Ok(count @ 1..)) => {
                numbers[..count].iter().for_each(|&it| matcher.on_witnessed(it.into(), now))
            }
            Some(_) => witness = None,
            None => {}
        }
        while let Ok(Some(info)) = signals.read_signal() {
            match Received::of(&info, job.pid(), witness.is_some()) {
                Some(received) => matcher.on_received(received, now),
                None => notify(session, info.ssi_signo as i32),
            }
        }
        for (received, was_missed) in matcher.take_decided(now) {
            if was_missed && process::is_running(job) {
                received.send_to(job.pid());
            }
            notify(session, received.number);
        }
    }
}

fn notify(session: &UnboundedSender<Signal>, number: i32) {
    if let Ok(signal @ (Signal::SIGCHLD | Signal::SIGTSTP)) = Signal::try_from(number) {
        let _ = session.send(signal);
    }
}

/// A signal that is meant for the command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Received {
    number: i32,
    /// What `sigqueue` sent with it.
    value: Option<u64>,
}

impl Received {
    fn of(info: &siginfo, job: u32, has_witness: bool) -> Option<Self> {
        let number = info.ssi_signo as i32;
        let is_for_job = match info.ssi_code {
            _ if number == libc::SIGCHLD => false,
            // memprof's own limit, or a terminal's signal to the whole group.
            libc::SI_KERNEL => number != libc::SIGXCPU && (has_witness || number == libc::SIGHUP),
            _ => ![job, std::process::id()].contains(&info.ssi_pid),
        };
        is_for_job.then_some(Self {
            number,
            value: (info.ssi_code == libc::SI_QUEUE).then_some(info.ssi_ptr),
        })
    }

    /// This calls libc, as nix has no real-time signals.
    fn send_to(self, pid: u32) {
        // SAFETY: the calls take only numbers.
        unsafe {
            match self.value {
                Some(value) => libc::sigqueue(
                    pid as i32,
                    self.number,
                    libc::sigval { sival_ptr: value as *mut _ },
                ),
                None => libc::kill(pid as i32, self.number),
            }
        };
    }
}

/// Pairs the signals that memprof got with those that the witness got.
#[derive(Default)]
struct Matcher {
    received: Vec<(Received, Instant)>,
    witnessed: Vec<(i32, Instant)>,
}

impl Matcher {
    fn is_idle(&self) -> bool {
        self.received.is_empty() && self.witnessed.is_empty()
    }

    fn on_received(&mut self, received: Received, now: Instant) {
        // As in the kernel, each of these two cancels the other.
        let pair = [libc::SIGTSTP, libc::SIGCONT];
        if pair.contains(&received.number) {
            self.received.retain(|(earlier, _)| !pair.contains(&earlier.number));
        }
        self.received.push((received, now));
    }

    fn on_witnessed(&mut self, number: i32, now: Instant) {
        self.witnessed.push((number, now));
    }

    /// Each signal whose fate is known by now, with whether the command has missed it.
    fn take_decided(&mut self, now: Instant) -> Vec<(Received, bool)> {
        self.witnessed.retain(|&(_, time)| now < time + WINDOW);
        let mut decided = Vec::new();
        self.received.retain(|&(received, time)| {
            let seen = self.witnessed.iter().position(|&(number, _)| number == received.number);
            // Real-time signals are counted. Others merge, as when `timeout` signals its child and its group.
            if let Some(index) = seen.filter(|_| received.number >= libc::SIGRTMIN()) {
                self.witnessed.remove(index);
            }
            let is_decided = seen.is_some() || now >= time + WINDOW;
            decided.extend(is_decided.then_some((received, seen.is_none())));
            !is_decided
        });
        decided
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many signals are forwarded, of those that memprof and the witness get at these milliseconds.
    fn forwarded(number: i32, to_memprof: &[u64], to_witness: &[u64]) -> usize {
        let (mut matcher, start, mut count) = (Matcher::default(), Instant::now(), 0);
        for millis in 0..2000 {
            let now = start + Duration::from_millis(millis);
            for _ in to_memprof.iter().filter(|&&it| it == millis) {
                matcher.on_received(Received { number, value: None }, now);
            }
            to_witness
                .iter()
                .filter(|&&it| it == millis)
                .for_each(|_| matcher.on_witnessed(number, now));
            count += matcher.take_decided(now).iter().filter(|(_, was_missed)| *was_missed).count();
        }
        assert!(matcher.is_idle());
        count
    }

    #[test]
    fn a_signal_is_forwarded_only_if_the_witness_got_none_near_it() {
        let term = |to_memprof, to_witness| forwarded(libc::SIGTERM, to_memprof, to_witness);
        assert_eq!(term(&[0], &[]), 1);
        assert_eq!([term(&[0], &[150]), term(&[150], &[0])], [0, 0]);
        assert_eq!(term(&[0, 1000], &[0]), 1);
        assert_eq!(term(&[0, 1], &[1]), 0, "`timeout` signals its child, and then its group");
    }

    #[test]
    fn a_continue_cancels_a_stop_that_has_yet_to_be_forwarded() {
        let (mut matcher, now) = (Matcher::default(), Instant::now());
        let [stop, resume] =
            [libc::SIGTSTP, libc::SIGCONT].map(|number| Received { number, value: None });
        [stop, resume].into_iter().for_each(|it| matcher.on_received(it, now));
        assert_eq!(matcher.take_decided(now + WINDOW), [(resume, true)]);
    }

    #[test]
    fn real_time_signals_are_counted() {
        assert_eq!(forwarded(libc::SIGRTMIN() + 2, &[0, 0, 1], &[0]), 2);
    }

    #[test]
    fn memprofs_own_signals_and_the_jobs_are_not_forwarded() {
        let is_for_job = |number: i32, code, pid, has_witness| {
            // SAFETY: the struct has only integers.
            let mut info: siginfo = unsafe { std::mem::zeroed() };
            (info.ssi_signo, info.ssi_code, info.ssi_pid) = (number as u32, code, pid);
            Received::of(&info, 7, has_witness).is_some()
        };
        assert!(is_for_job(libc::SIGXCPU, libc::SI_USER, 1, true));
        assert!(!is_for_job(libc::SIGXCPU, libc::SI_KERNEL, 0, true));
        assert!(!is_for_job(libc::SIGUSR1, libc::SI_USER, 7, true));
        assert!(!is_for_job(libc::SIGCHLD, libc::CLD_EXITED, 8, true));
        assert!(is_for_job(libc::SIGALRM, libc::SI_KERNEL, 0, true));
        assert!(
            !is_for_job(libc::SIGINT, libc::SI_KERNEL, 0, false),
            "Ctrl-C goes to the whole group"
        );
    }
}
