//! Holds the command of `memprof run` for the moment that it takes to probe a new process or
//! library, so that not even a first allocation is missed.
//!
//! The hold is a ptrace stop, because that is the one kind that the kernel itself ends when the
//! tracer dies. Nothing is ever written to the job. A probe in the loader turns `dlopen` into
//! such a stop, with a signal that the job would ignore.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use memprof_common::HOLD_SIGNAL;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use super::input::{Input, InputSender};
use super::kernel::AttachActivity;
use crate::host::exit_status;

/// If memprof is stopped or stuck, the job waits this long, once.
const HOLD_TIMEOUT: Duration = Duration::from_secs(5);
/// The limit while probes are still being attached. Without `uprobe_multi`, each one waits for the
/// links that other programs are closing.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);

/// Follows `pid` and all its descendants until they or the collector exit.
pub fn start(pid: u32, sender: InputSender, attaching: AttachActivity) -> Result<()> {
    let (seized, outcome) = mpsc::channel();
    // A tracee belongs to the thread that seized it.
    thread::Builder::new().name("ptrace-hold".into()).spawn(move || {
        let options = Options::PTRACE_O_TRACEFORK
            | Options::PTRACE_O_TRACEVFORK
            | Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACEEXEC
            | Options::PTRACE_O_TRACEEXIT;
        let _ = seized.send(ptrace::seize(Pid::from_raw(pid as i32), options));
        PtraceHold { sender, attaching, overdue: None }.run();
    })?;
    Ok(outcome.recv()??)
}

struct PtraceHold {
    sender: InputSender,
    attaching: AttachActivity,
    /// A hold that timed out. No other is tried until the collector has handled it.
    overdue: Option<Receiver<()>>,
}

impl PtraceHold {
    /// Uses libc directly: nix cannot forward a real-time signal.
    fn run(&mut self) {
        loop {
            let mut status = 0;
            // SAFETY: `status` outlives the call.
            match Errno::result(unsafe {
                libc::waitpid(-1, &raw mut status, libc::__WALL | libc::__WNOTHREAD)
            }) {
                Ok(thread) if libc::WIFSTOPPED(status) => {
                    let (request, signal) =
                        self.on_stop(thread, libc::WSTOPSIG(status), status >> 16);
                    // SAFETY: these requests take no pointer. They fail only if the thread was
                    // killed.
                    unsafe { libc::ptrace(request, thread, 0_usize, signal as usize) };
                }
                Ok(thread) => self
                    .sender
                    .send(Input::Exited { thread: thread as u32, status: exit_status(status) }),
                Err(Errno::EINTR) => {}
                Err(_) => return,
            }
        }
    }

    /// The ptrace request that resumes a stopped thread, and the signal to deliver.
    fn on_stop(&mut self, thread: i32, signal: i32, event: i32) -> (libc::c_uint, i32) {
        match event {
            0 if is_hold_signal(thread, signal) => self.hold(None),
            0 => return (libc::PTRACE_CONT, signal),
            // Job control: it stays stopped until SIGCONT, as it would without us.
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => return (libc::PTRACE_LISTEN, 0),
            libc::PTRACE_EVENT_STOP | libc::PTRACE_EVENT_EXEC if is_main_thread(thread) => {
                self.hold(None)
            }
            libc::PTRACE_EVENT_EXIT if is_main_thread(thread) => self.hold(Some(thread as u32)),
            _ => {}
        }
        (libc::PTRACE_CONT, 0)
    }

    fn hold(&mut self, exiting: Option<u32>) {
        if self
            .overdue
            .as_ref()
            .is_some_and(|released| released.try_recv() == Err(TryRecvError::Empty))
        {
            return;
        }
        let (release, released) = mpsc::channel();
        self.sender.send(Input::Held { exiting, release });
        self.overdue = None;
        self.attaching.set_overdue(false);
        let deadline = Instant::now() + ATTACH_TIMEOUT;
        while released.recv_timeout(HOLD_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            if !self.attaching.is_within(HOLD_TIMEOUT) || Instant::now() >= deadline {
                self.overdue = Some(released);
                self.attaching.set_overdue(true);
                return self.sender.send(Input::HoldTimedOut);
            }
        }
    }
}

fn is_hold_signal(thread: i32, signal: i32) -> bool {
    signal == HOLD_SIGNAL
        && ptrace::getsiginfo(Pid::from_raw(thread))
            .is_ok_and(|info| info.si_code == libc::SI_KERNEL)
}

fn is_main_thread(thread: i32) -> bool {
    // SAFETY: signal 0 only checks that the process of this number has a thread of this number.
    unsafe { libc::syscall(libc::SYS_tgkill, thread, thread, 0) == 0 }
}
