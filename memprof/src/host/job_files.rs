//! Opens files by the names that a job knows them by: inside its root, and as its user.

use std::fs::{self, File};
use std::io::{self, Read as _};
use std::os::fd::{AsRawFd as _, OwnedFd};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use procfs::Current as _;
use rustix::thread::CapabilitySet;

use super::process;
use crate::model::ProcessId;

const MAX_SOURCE_BYTES: u64 = 8 << 20;
/// Start times are coarse, and file servers have clocks of their own.
const CLOCK_SLACK: Duration = Duration::from_secs(1);

/// A job's view of the file system, which stays usable after the job has exited.
pub struct JobFiles {
    root: OwnedFd,
    working_dir: PathBuf,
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
        let (working_dir, status) =
            (fs::read_link(format!("/proc/{pid}/cwd")).ok()?, process::status(pid)?);
        let since_boot =
            Duration::from_millis(id.start().saturating_mul(1000) / procfs::ticks_per_second());
        // gVisor gives no start time.
        let uptime = if id.start() == 0 {
            Duration::ZERO
        } else {
            procfs::Uptime::current().ok()?.uptime_duration()
        };
        let started = SystemTime::now() - uptime + since_boot;
        let groups = status.groups.iter().map(|&group| group as _).collect();
        // The PID may have been reused while these were read.
        process::is_running(id).then_some(Self {
            root,
            working_dir,
            user: status.fuid,
            group: status.fgid,
            groups,
            started,
        })
    }

    /// Opens a file with memprof's own privileges. Symlinks cannot lead out of the job's root.
    pub fn open(&self, path: &str) -> io::Result<File> {
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
        let path = self.working_dir.join(path);
        reopen_regular(&match openat2(&self.root, &path, how) {
            // gVisor and Linux before 5.6 lack the call, which a job like memprof itself does not need.
            Err(Errno::ENOSYS | Errno::EPERM) if self.is_like_ours() => {
                File::options().read(true).custom_flags(libc::O_PATH).open(path)?
            }
            opened => opened?.into(),
        })
    }

    /// Whether the job has memprof's own user and root directory.
    fn is_like_ours(&self) -> bool {
        let identify = |status: rustix::fs::Stat| (status.st_dev, status.st_ino);
        let root = rustix::fs::fstat(&self.root).map(identify);
        nix::unistd::geteuid().as_raw() == self.user
            && root.is_ok()
            && root == rustix::fs::stat("/").map(identify)
    }

    /// Reads a source file with only the job's privileges, because a job can give its code any file
    /// name, `/etc/shadow` included. A file that has changed since the job started
    /// may not be what it runs.
    pub fn source(&self, path: &str) -> Option<String> {
        let read = || {
            self.use_job_credentials().then_some(())?;
            let file = self.open(path).ok()?;
            let metadata =
                file.metadata().ok().filter(|metadata| metadata.len() <= MAX_SOURCE_BYTES)?;
            metadata.modified().ok().filter(|&modified| modified <= self.started + CLOCK_SLACK)?;
            let mut bytes = Vec::new();
            file.take(metadata.len()).read_to_end(&mut bytes).ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, read).ok()?.join().ok()?
        })
    }

    /// Takes the job's credentials on this thread alone, where libc's wrappers would change every
    /// thread's. Only the effective ids change, so the user gains no right to signal memprof.
    fn use_job_credentials(&self) -> bool {
        /// `setresuid(2)` leaves an id of -1 as it is.
        const UNCHANGED: u32 = u32::MAX;
        // In a container, root may lack the capability, and then reads only for its own jobs.
        let may_switch = rustix::thread::capabilities(None)
            .is_ok_and(|it| it.effective.contains(CapabilitySet::SETGID));
        if !may_switch || !nix::unistd::geteuid().is_root() {
            return nix::unistd::geteuid().as_raw() == self.user;
        }
        // SAFETY: the one pointer is to as many groups as are given.
        unsafe {
            libc::syscall(libc::SYS_setgroups, self.groups.len(), self.groups.as_ptr()) == 0
                && libc::syscall(libc::SYS_setresgid, UNCHANGED, self.group, UNCHANGED) == 0
                && libc::syscall(libc::SYS_setresuid, UNCHANGED, self.user, UNCHANGED) == 0
        }
    }
}

/// Checks an `O_PATH` handle before it opens the file: opening a device or a pipe has side effects.
pub(super) fn reopen_regular(handle: &File) -> io::Result<File> {
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}
