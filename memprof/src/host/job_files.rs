//! Opens files by the names that a job knows them by: inside its root, and as its user.

use std::fs::{self, File};
use std::io::{self, Read as _};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use procfs::Current as _;

use super::mappings::reopen_regular;
use super::process;
use crate::model::ProcessId;

const LARGEST_SOURCE: u64 = 8 << 20;
/// Start times are coarse, and file servers have clocks of their own.
const CLOCK_SLACK: Duration = Duration::from_secs(1);

/// It goes on working after the job has exited.
pub struct JobFiles {
    root: OwnedFd,
    working_folder: PathBuf,
    user: u32,
    group: u32,
    groups: Vec<u32>,
    started: SystemTime,
}

impl JobFiles {
    pub fn of(id: ProcessId) -> Option<Self> {
        let pid = id.pid();
        let root = File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(format!("/proc/{pid}/root"))
            .ok()?
            .into();
        let (working_folder, status) =
            (fs::read_link(format!("/proc/{pid}/cwd")).ok()?, process::status(pid)?);
        let since_boot =
            Duration::from_millis(id.start().saturating_mul(1000) / procfs::ticks_per_second());
        let started =
            SystemTime::now() - procfs::Uptime::current().ok()?.uptime_duration() + since_boot;
        let groups = status.groups.iter().map(|&group| group as _).collect();
        // Otherwise all this could be of whoever has the PID now.
        process::is_running(id).then_some(Self {
            root,
            working_folder,
            user: status.fuid,
            group: status.fgid,
            groups,
            started,
        })
    }

    /// With memprof's own rights; links cannot lead out of the job's root.
    pub fn open(&self, path: &str) -> io::Result<File> {
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
        reopen_regular(&File::from(openat2(&self.root, &self.working_folder.join(path), how)?))
    }

    /// A job can call its code by any name, `/etc/shadow` included, so this has only the job's
    /// rights. A file that has changed since the job started may not be what it runs.
    pub fn source(&self, path: &str) -> Option<String> {
        let read = || {
            self.become_user().then_some(())?;
            let file = self.open(path).ok()?;
            let metadata =
                file.metadata().ok().filter(|metadata| metadata.len() <= LARGEST_SOURCE)?;
            metadata.modified().ok().filter(|&modified| modified <= self.started + CLOCK_SLACK)?;
            let mut bytes = Vec::new();
            file.take(metadata.len()).read_to_end(&mut bytes).ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, read).ok()?.join().ok()?
        })
    }

    /// For this thread alone, which the C library's functions of these names would not be. Only
    /// the effective ids change, so the user gains no right to signal us.
    fn become_user(&self) -> bool {
        const KEEP: u32 = u32::MAX;
        if !nix::unistd::geteuid().is_root() {
            return nix::unistd::geteuid().as_raw() == self.user;
        }
        // SAFETY: the one pointer is to as many groups as are given.
        unsafe {
            libc::syscall(libc::SYS_setgroups, self.groups.len(), self.groups.as_ptr()) == 0
                && libc::syscall(libc::SYS_setresgid, KEEP, self.group, KEEP) == 0
                && libc::syscall(libc::SYS_setresuid, KEEP, self.user, KEEP) == 0
        }
    }
}
