//! Tells whether a file is still the one that was read.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt as _;

/// A file's identity is its device and inode. The size and mtime show when it was rewritten in
/// place, after which the old offsets would put breakpoints inside instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileVersion {
    device: u64,
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl FileVersion {
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Ok(Self { device: metadata.dev(), inode: metadata.ino(), size: metadata.size(), modified })
    }
}
