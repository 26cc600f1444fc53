//! Learns how a process ended, without being its parent.

use std::os::fd::{AsRawFd as _, OwnedFd};

use procfs::process::Stat;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::process;
use crate::model::{ExitStatus, ProcessId};

pub struct ExitWatch {
    id: ProcessId,
    pidfd: Option<OwnedFd>,
}

impl ExitWatch {
    pub fn new(id: ProcessId) -> Self {
        let open = |pid| pidfd_open(pid, PidfdFlags::empty()).ok();
        let pidfd = Pid::from_raw(id.pid() as i32).and_then(open);
        // The PID may have been reused before it was opened.
        let is_same = |_: &OwnedFd| process::stat(id.pid()).is_some_and(|stat| stat.id == id);
        Self { id, pidfd: pidfd.filter(is_same) }
    }

    /// The status of the process, which has ended. Before Linux 6.15 it is gone once it is reaped.
    pub fn status(&self) -> Option<ExitStatus> {
        self.of_zombie().or_else(|| self.of_reaped()).map(exit_status)
    }

    fn of_zombie(&self) -> Option<i32> {
        let stat: Stat = process::parse(self.id.pid(), "stat")?;
        // Without the permission to ptrace it, both fields read as 0.
        let is_shown = stat.state == 'Z' && stat.wchan != 0;
        stat.exit_code.filter(|_| is_shown && stat.starttime == self.id.start())
    }

    fn of_reaped(&self) -> Option<i32> {
        // SAFETY: the struct has only integers.
        let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
        info.mask = libc::PIDFD_INFO_EXIT.into();
        let pidfd = self.pidfd.as_ref()?.as_raw_fd();
        // SAFETY: the request's number holds the size of `info`, which outlives the call.
        let is_read = unsafe { libc::ioctl(pidfd, libc::PIDFD_GET_INFO, &raw mut info) } == 0;
        (is_read && info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0).then_some(info.exit_code)
    }
}

/// Decodes the status that `waitpid` gives for a process that has ended.
pub fn exit_status(wait_status: i32) -> ExitStatus {
    if libc::WIFEXITED(wait_status) {
        ExitStatus::Code(libc::WEXITSTATUS(wait_status) as u8)
    } else {
        ExitStatus::Signal(libc::WTERMSIG(wait_status) as u8)
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_zombies_code_or_signal_is_read() {
        for (ending, expected) in [
            ("exit 0", ExitStatus::Code(0)),
            ("exit 3", ExitStatus::Code(3)),
            ("kill -KILL $$", ExitStatus::Signal(9)),
        ] {
            let mut command = Command::new("sh");
            command.args(["-c", &format!("read line; {ending}")]).stdin(Stdio::piped());
            let mut child = command.spawn().unwrap();
            let id = process::stat(child.id()).unwrap().id;
            let watch = ExitWatch::new(id);
            assert_eq!(watch.status(), None);
            drop(child.stdin.take());
            while process::is_running(id) {
                std::thread::yield_now();
            }
            assert_eq!(watch.status(), Some(expected));
            child.wait().unwrap();
        }
    }
}
