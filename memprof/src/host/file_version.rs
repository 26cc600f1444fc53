//! Tells whether a file is still the one that was read.

use std::fs::File;
use std::io;

use rustix::fs::{AtFlags, Statx, StatxFlags};

/// A file's identity is its device and inode. The size and mtime show when it was rewritten in
/// place, after which the old offsets would put breakpoints inside instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileVersion {
    device: (u32, u32),
    inode: u64,
    size: u64,
    modified: (i64, u32),
}

impl FileVersion {
    pub fn of(file: &File) -> io::Result<Self> {
        statx(file, AtFlags::STATX_SYNC_AS_STAT).map(Self::from_statx)
    }

    pub(crate) fn inode(self) -> u64 {
        self.inode
    }

    /// Whether `file` still has this version. A file server is not asked, so this never waits.
    pub(crate) fn is_current(self, file: &File) -> bool {
        statx(file, AtFlags::STATX_DONT_SYNC).is_ok_and(|now| Self::from_statx(now) == self)
    }

    fn from_statx(status: Statx) -> Self {
        Self {
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            size: status.stx_size,
            modified: (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec),
        }
    }
}

/// Whether `file` has lost its last name. A file server is not asked, so this never waits.
pub(crate) fn is_deleted(file: &File) -> bool {
    statx(file, AtFlags::STATX_DONT_SYNC).is_ok_and(|status| status.stx_nlink == 0)
}

fn statx(file: &File, sync: AtFlags) -> io::Result<Statx> {
    Ok(rustix::fs::statx(file, "", AtFlags::EMPTY_PATH | sync, StatxFlags::BASIC_STATS)?)
}
