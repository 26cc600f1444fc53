//! The files that a process has mapped, wherever they are and whether or not they still have a name.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd as _;
use std::os::unix::fs::{MetadataExt as _, OpenOptionsExt as _};

use procfs::FromRead as _;
use procfs::process::{MMapPath, MemoryMaps};

use super::process;

const LONGEST_MAPS: u64 = 64 << 20;

#[derive(Clone, Debug)]
pub struct MappedFile {
    pid: u32,
    /// As the process sees it.
    pub path: String,
    inode: u64,
    /// Its first mapping.
    start: u64,
    end: u64,
    offset: u64,
}

/// In order of address, those for whose path `wanted` holds.
pub fn mapped_files(pid: u32, wanted: impl Fn(&str) -> bool) -> Vec<MappedFile> {
    let maps = process::read(pid, "maps", LONGEST_MAPS).unwrap_or_default();
    let mut files: Vec<MappedFile> = Vec::new();
    for line in String::from_utf8_lossy(&maps).lines() {
        let line = line.trim_end_matches(" (deleted)");
        // procfs panics on a file whose name starts like System V shared memory's.
        if !line
            .find('/')
            .is_some_and(|start| wanted(&line[start..]) && !line[start..].starts_with("/SYSV"))
        {
            continue;
        }
        for mapping in MemoryMaps::from_read(line.as_bytes()).into_iter().flatten() {
            let MMapPath::Path(path) = &mapping.pathname else { continue };
            let (path, inode) = (path.to_string_lossy().into_owned(), mapping.inode);
            if !files.iter().any(|known| known.inode == inode && known.path == path) {
                let (start, end) = mapping.address;
                files.push(MappedFile { pid, path, inode, start, end, offset: mapping.offset });
            }
        }
    }
    files
}

impl MappedFile {
    /// Where the file's first byte lies in the process.
    pub fn load_address(&self) -> u64 {
        self.start.wrapping_sub(self.offset)
    }

    /// Opens the very file that is mapped. Its path serves only if the mapping has just changed,
    /// as while a library loads.
    pub fn open(&self) -> io::Result<File> {
        let Self { pid, path, start, end, .. } = self;
        open_regular(&format!("/proc/{pid}/map_files/{start:x}-{end:x}")).or_else(|error| {
            let by_path = open_regular(&format!("/proc/{pid}/root{path}")).ok();
            by_path
                .filter(|file| file.metadata().is_ok_and(|found| found.ino() == self.inode))
                .ok_or(error)
        })
    }
}

/// Looks before it opens, since opening a device or a pipe has effects.
fn open_regular(path: &str) -> io::Result<File> {
    let handle = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)?;
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}
