//! A job's credentials, and the ways in which memprof takes them on.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd as _, BorrowedFd};
use std::os::unix::fs::MetadataExt as _;

use nix::unistd::{self, Gid, Uid};
use procfs::process::Status;
use rustix::thread::{CapabilitySet, CapabilitySets, LinkNameSpaceType};
use serde::{Deserialize, Serialize};

/// The ids by which a job's file accesses are checked, in memprof's user namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct JobIds {
    user: u32,
    group: u32,
    groups: Vec<u32>,
    /// The inode of the job's user namespace, if that is not memprof's.
    namespace: Option<u64>,
}

pub struct JobUser {
    pub ids: JobIds,
    namespace: Option<File>,
}

impl JobUser {
    pub fn new(ids: JobIds, namespace: Option<File>) -> Self {
        Self { ids, namespace }
    }

    pub(super) fn of(pid: u32, status: &Status) -> Self {
        let foreign_namespace = || {
            let file = File::open(format!("/proc/{pid}/ns/user")).ok()?;
            let inode = file.metadata().ok()?.ino();
            (inode != fs::metadata("/proc/self/ns/user").ok()?.ino()).then_some((file, inode))
        };
        let (file, namespace) = foreign_namespace().unzip();
        let groups = status.groups.iter().map(|&group| group as _).collect();
        Self::new(JobIds { user: status.fuid, group: status.fgid, groups, namespace }, file)
    }

    /// The job's user namespace, if that is not memprof's.
    pub fn namespace(&self) -> Option<BorrowedFd<'_>> {
        self.namespace.as_ref().map(File::as_fd)
    }

    /// Takes the ids on this thread alone, where libc's wrappers would change every thread's. Only
    /// the effective ids change, so the user gains no right to signal memprof.
    pub(super) fn assume_on_thread(&self) -> bool {
        /// `setresuid(2)` leaves an id of -1 as it is.
        const UNCHANGED: u32 = u32::MAX;
        let JobIds { user, group, groups, .. } = &self.ids;
        if !may_switch_user() {
            return unistd::geteuid().as_raw() == *user;
        }
        // SAFETY: the one pointer is to as many groups as are given.
        unsafe {
            libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) == 0
                && libc::syscall(libc::SYS_setresgid, UNCHANGED, *group, UNCHANGED) == 0
                && libc::syscall(libc::SYS_setresuid, UNCHANGED, *user, UNCHANGED) == 0
        }
    }

    /// Runs `read` with this thread's file system ids set to the job's. The kernel sends a FUSE
    /// server no request from an id that the server's user namespace lacks (`fuse_get_req`).
    pub(super) fn with_file_ids<T>(&self, read: impl FnOnce() -> T) -> T {
        struct Restore(Uid, Gid);
        impl Drop for Restore {
            fn drop(&mut self) {
                unistd::setfsuid(self.0);
                unistd::setfsgid(self.1);
            }
        }
        let group = unistd::setfsgid(self.ids.group.into());
        let _restore = Restore(unistd::setfsuid(self.ids.user.into()), group);
        read()
    }

    /// Makes this process, which must have one thread, the job's user in the job's user namespace,
    /// for good and with no capability. The user can then signal it, but not trace it.
    pub fn assume_for_good(&self) -> io::Result<()> {
        let (user, group) = (Uid::from_raw(self.ids.user), Gid::from_raw(self.ids.group));
        if may_switch_user() {
            // Only a namespace's owner can enter it without a capability, and a job may be another user.
            let capabilities = rustix::thread::capabilities(None)?;
            rustix::thread::set_keep_capabilities(true)?;
            unistd::setgroups(&Vec::from_iter(self.ids.groups.iter().map(|&it| it.into())))?;
            unistd::setresgid(group, group, group)?;
            unistd::setresuid(user, user, user)?;
            rustix::thread::set_capabilities(None, capabilities)?;
        } else if unistd::geteuid() != user {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        nix::sys::prctl::set_dumpable(false)?;
        if let Some(namespace) = self.namespace() {
            rustix::thread::move_into_link_name_space(namespace, Some(LinkNameSpaceType::User))?;
        }
        drop_capabilities()?;
        Ok(nix::sys::prctl::set_dumpable(false)?)
    }
}

/// In a container, root may lack these capabilities, and then reads only for its own jobs.
pub fn may_switch_user() -> bool {
    unistd::geteuid().is_root() && has_capabilities(CapabilitySet::SETUID | CapabilitySet::SETGID)
}

pub(super) fn has_capabilities(wanted: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|it| it.effective.contains(wanted))
}

pub fn drop_capabilities() -> io::Result<()> {
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, sets)?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}
