//! Opens files by the names that a job knows them by: inside its root, and as its user.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read as _};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use procfs::Current as _;

use super::file_version::FileStatus;
use super::job_file::{JobFile, reopen_directory, reopen_regular};
use super::job_user::JobUser;
use super::{in_root, process};
use crate::model::ProcessId;

const MAX_SOURCE_BYTES: u64 = 8 << 20;
const MAX_ENTRIES: usize = 1 << 16;
/// Start times are coarse, and file servers have clocks of their own.
const CLOCK_SLACK: Duration = Duration::from_secs(1);

/// A job's view of the file system, which stays usable after the job has exited.
pub struct JobFiles {
    root: File,
    working_dir: PathBuf,
    pub(super) user: Arc<JobUser>,
    started: SystemTime,
}

impl JobFiles {
    pub fn of(id: ProcessId) -> Option<Self> {
        let pid = id.pid();
        let root = File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(format!("/proc/{pid}/root"))
            .ok()?;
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
        let user = Arc::new(JobUser::of(pid, &status));
        // The PID may have been reused while these were read.
        process::is_running(id).then_some(Self { root, working_dir, user, started })
    }

    /// Opens a file with memprof's own privileges. Symlinks cannot lead out of the job's root.
    pub fn open(&self, path: &str) -> io::Result<File> {
        reopen_regular(&self.resolve(path)?)
    }

    /// Like [`Self::open`], but as the job's user where only that one is admitted.
    pub(super) fn open_file(&self, path: &str) -> io::Result<JobFile> {
        JobFile::open(Some(&self.user), &self.root, || self.open(path))
    }

    /// The names in a directory.
    pub(crate) fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let open = || reopen_directory(&self.resolve(path)?);
        JobFile::open(Some(&self.user), &self.root, open)?.read(|directory| {
            let entries = rustix::fs::Dir::new(directory.try_clone()?)?.map_while(Result::ok);
            Ok(entries
                .take(MAX_ENTRIES)
                .map(|it| it.file_name().to_string_lossy().into())
                .collect())
        })
    }

    fn resolve(&self, path: &str) -> io::Result<File> {
        in_root::resolve(&self.root, &self.working_dir.join(path))
    }

    /// Reads a source file with only the job's privileges, because a job can give its code any file
    /// name, `/etc/shadow` included. A file that has changed since the job started
    /// may not be what it runs.
    pub fn source(&self, path: &str) -> Option<String> {
        let read = || {
            self.user.assume_on_thread().then_some(())?;
            Some(self.open(path).and_then(|file| Ok(self.text(&file, FileStatus::of(&file)?))))
        };
        let text = std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, read).ok()?.join().ok()?
        });
        match text? {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let opened = JobFile::open_as(&self.user, &self.root, || self.open(path)).ok()?;
                opened.read(|file| self.text(file, opened.status))
            }
            text => text.ok()?,
        }
    }

    fn text(&self, file: &File, status: FileStatus) -> Option<String> {
        if status.size > MAX_SOURCE_BYTES || status.was_modified_after(self.started + CLOCK_SLACK) {
            return None;
        }
        let mut bytes = Vec::new();
        file.take(status.size).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}
