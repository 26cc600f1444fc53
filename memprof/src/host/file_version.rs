//! Tells whether a file is still the one that was read.

use std::fs::File;
use std::io;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, StatxFlags};
use serde::{Deserialize, Serialize};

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
        FileStatus::of(file).map(FileStatus::version)
    }

    pub(crate) fn inode(self) -> u64 {
        self.inode
    }
}

/// The fields of `statx` that memprof uses.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FileStatus {
    device: (u32, u32),
    inode: u64,
    pub size: u64,
    modified: (i64, u32),
    pub owner: u32,
    pub is_world_readable: bool,
    /// The file has lost its last name.
    pub is_deleted: bool,
}

impl FileStatus {
    pub fn of(file: &File) -> io::Result<Self> {
        Self::read(file, AtFlags::STATX_SYNC_AS_STAT)
    }

    /// A file server is not asked, so this never waits.
    pub fn cached(file: &File) -> io::Result<Self> {
        Self::read(file, AtFlags::STATX_DONT_SYNC)
    }

    fn read(file: &File, sync: AtFlags) -> io::Result<Self> {
        let flags = AtFlags::EMPTY_PATH | sync;
        let status = rustix::fs::statx(file, "", flags, StatxFlags::BASIC_STATS)?;
        Ok(Self {
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            size: status.stx_size,
            modified: (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec),
            owner: status.stx_uid,
            is_world_readable: u32::from(status.stx_mode) & libc::S_IROTH != 0,
            is_deleted: status.stx_nlink == 0,
        })
    }

    pub fn version(self) -> FileVersion {
        let Self { device, inode, size, modified, .. } = self;
        FileVersion { device, inode, size, modified }
    }

    pub fn was_modified_after(self, time: SystemTime) -> bool {
        let limit = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or(Duration::ZERO);
        self.modified > (limit.as_secs() as i64, limit.subsec_nanos())
    }
}
