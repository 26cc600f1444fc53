//! The files that a process has mapped, wherever they are and whether or not they still have a name.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd as _;
use std::os::unix::fs::{MetadataExt as _, OpenOptionsExt as _};

use procfs::FromRead as _;
use procfs::process::{MMPermissions, MMapPath, MemoryMaps};

use super::{JobFiles, process};

const LONGEST_MAPS: u64 = 64 << 20;

#[derive(Clone, Debug)]
pub struct Mapping {
    pub pid: u32,
    /// As the process sees it.
    pub path: String,
    pub inode: u64,
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub is_code: bool,
}

/// In order of address, those for whose path `wanted` holds.
pub fn mappings(pid: u32, wanted: impl Fn(&str) -> bool) -> Vec<Mapping> {
    let maps = process::read(pid, "maps", LONGEST_MAPS).unwrap_or_default();
    let parse = |line: &str| {
        let line = line.trim_end_matches(" (deleted)");
        // procfs panics on a file whose name starts like System V shared memory's.
        Some(&line[line.find('/')?..]).filter(|path| wanted(path) && !path.starts_with("/SYSV"))?;
        let mapping = MemoryMaps::from_read(line.as_bytes()).ok()?.into_iter().next()?;
        let MMapPath::Path(path) = &mapping.pathname else { return None };
        let ((start, end), is_code) =
            (mapping.address, mapping.perms.contains(MMPermissions::EXECUTE));
        Some(Mapping {
            pid,
            path: path.to_string_lossy().into_owned(),
            inode: mapping.inode,
            start,
            end,
            offset: mapping.offset,
            is_code,
        })
    };
    String::from_utf8_lossy(&maps).lines().filter_map(parse).collect()
}

/// The memory that `malloc` may use, with the main heap last.
pub fn heaps(pid: u32) -> Vec<Range<u64>> {
    let maps = process::read(pid, "maps", LONGEST_MAPS).unwrap_or_default();
    let parse = |line: &str| {
        let mut fields = line.split_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        match (fields.next()?, fields.nth(3).unwrap_or_default()) {
            ("rw-p", "[heap]") => Some((true, range)),
            ("rw-p", name) if name.is_empty() || name.starts_with("[anon") => Some((false, range)),
            _ => None,
        }
    };
    let mut heaps: Vec<_> = String::from_utf8_lossy(&maps).lines().filter_map(parse).collect();
    heaps.sort_by_key(|&(is_main, _)| is_main);
    heaps.into_iter().map(|(_, range)| range).collect()
}

pub fn keep_first_of_each_file(mappings: &mut Vec<Mapping>) {
    let mut seen = std::collections::HashSet::new();
    mappings.retain(|mapping| seen.insert((mapping.inode, mapping.path.clone())));
}

impl Mapping {
    /// For a file's first mapping, where its first byte lies in the process.
    pub fn load_address(&self) -> u64 {
        self.start.wrapping_sub(self.offset)
    }

    /// Opens the very file that is mapped. Its path serves only if the mapping has changed, as
    /// while a library loads, or if the process has gone, or without root.
    pub fn open(&self, files: Option<&JobFiles>) -> io::Result<File> {
        let Self { pid, start, end, .. } = self;
        let handle = OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(format!("/proc/{pid}/map_files/{start:x}-{end:x}"));
        handle.and_then(|handle| reopen_regular(&handle)).or_else(|error| {
            let by_path = files.and_then(|files| files.open(&self.path).ok());
            by_path
                .filter(|file| file.metadata().is_ok_and(|found| found.ino() == self.inode))
                .ok_or(error)
        })
    }
}

/// Looks at an `O_PATH` handle before it opens, since opening a device or a pipe has effects.
pub(super) fn reopen_regular(handle: &File) -> io::Result<File> {
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}
