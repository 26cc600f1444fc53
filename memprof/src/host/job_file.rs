//! An open file of a job, on a file system that may hang or admit only the job.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd as _, AsRawFd as _};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use nix::sys::statvfs::{FsFlags, fstatvfs};

use super::file_version::{FileStatus, FileVersion};
use super::job_child;
use super::job_timeout::{self, JobResource};
use super::job_user::JobUser;

/// Each check of a private file takes a process.
const PRIVATE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct JobFile {
    /// A close can wait for the file's server, so it gets a thread of its own.
    file: ManuallyDrop<File>,
    /// As it was when the file was opened.
    pub status: FileStatus,
    access: Access,
}

enum Access {
    Direct,
    /// An overlay in the job's user namespace admits memprof, but may lie on FUSE.
    Overlay(Arc<JobUser>),
    /// Only the job's user can open the file, or ask for its status.
    Private {
        user: Arc<JobUser>,
        checked: Mutex<Instant>,
    },
}

impl JobFile {
    /// Runs `open`, which uses no descriptor but `start`. If memprof is refused, `user` tries.
    pub(super) fn open(
        user: Option<&Arc<JobUser>>,
        start: &File,
        open: impl Fn() -> io::Result<File>,
    ) -> io::Result<Self> {
        match (with_status(&open), user) {
            (Err(error), Some(user)) if error.kind() == ErrorKind::PermissionDenied => {
                Self::open_as(user, start, open)
            }
            (opened, _) => {
                let (file, status) = opened?;
                let is_overlay =
                    || fstatfs(&file).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
                let user = user.filter(|user| user.namespace().is_some() && is_overlay());
                let access = user.cloned().map_or(Access::Direct, Access::Overlay);
                Ok(Self { file: ManuallyDrop::new(file), status, access })
            }
        }
    }

    /// Runs `open`, which uses no descriptor but `start`, with only the privileges of `user`.
    pub(super) fn open_as(
        user: &Arc<JobUser>,
        start: &File,
        open: impl Fn() -> io::Result<File>,
    ) -> io::Result<Self> {
        let (file, status) = job_child::open_as(user, start.as_fd(), || with_status(open))?;
        let checked = Mutex::new(Instant::now());
        let access = Access::Private { user: Arc::clone(user), checked };
        Ok(Self { file: ManuallyDrop::new(file), status, access })
    }

    pub fn version(&self) -> FileVersion {
        self.status.version()
    }

    /// The user as whom the file must be read, if memprof's own will not do.
    pub fn reader(&self) -> Option<&Arc<JobUser>> {
        match &self.access {
            Access::Direct => None,
            Access::Overlay(user) | Access::Private { user, .. } => Some(user),
        }
    }

    /// Lends the file for reading or probing. It may refuse `stat`, for which there is `status`.
    pub fn read<T>(&self, read: impl FnOnce(&File) -> T) -> T {
        match self.reader() {
            Some(user) => user.with_file_ids(|| read(&self.file)),
            None => read(&self.file),
        }
    }

    /// Whether no later job will use the file. A job's own mounts end with it.
    pub fn is_disposable(&self) -> bool {
        self.reader().is_some()
            || FileStatus::cached(&self.file).is_ok_and(|status| status.is_deleted)
    }

    /// Whether the file has not been rewritten. A file server is not asked. `pid` has used the file.
    pub fn is_current(self: &Arc<Self>, pid: u32) -> bool {
        let Access::Private { user, checked } = &self.access else {
            return FileStatus::cached(&self.file).is_ok_and(|it| it.version() == self.version());
        };
        let mut checked = checked.lock().unwrap_or_else(PoisonError::into_inner);
        if checked.elapsed() < PRIVATE_CHECK_INTERVAL {
            return true;
        }
        *checked = Instant::now();
        let (this, user) = (Arc::clone(self), Arc::clone(user));
        let is_rewritten = move || {
            let file = &*this.file;
            let status = || Ok((file.try_clone()?, FileStatus::cached(file)?));
            !fstatvfs(file).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_RDONLY))
                && job_child::open_as(&user, file.as_fd(), status)
                    .is_ok_and(|(_, now)| now.version() != this.version())
        };
        job_timeout::call(pid, JobResource::Process, is_rewritten) != Ok(true)
    }

    pub(super) fn try_clone_file(&self) -> io::Result<File> {
        self.file.try_clone()
    }
}

impl Drop for JobFile {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let file = unsafe { ManuallyDrop::take(&mut self.file) };
        let _ = thread::Builder::new().name("job-closer".into()).spawn(move || drop(file));
    }
}

fn with_status(open: impl Fn() -> io::Result<File>) -> io::Result<(File, FileStatus)> {
    let file = open()?;
    FileStatus::of(&file).map(|status| (file, status))
}

/// Checks an `O_PATH` handle before it opens the file: opening a device or a pipe has side effects.
pub(super) fn reopen_regular(handle: &File) -> io::Result<File> {
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    reopen(handle)
}

pub(super) fn reopen_directory(handle: &File) -> io::Result<File> {
    if !handle.metadata()?.is_dir() {
        return Err(ErrorKind::NotADirectory.into());
    }
    reopen(handle)
}

fn reopen(handle: &File) -> io::Result<File> {
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}
