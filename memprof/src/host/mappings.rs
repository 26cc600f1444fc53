//! The files that a process has mapped, wherever they are and whether or not they still have a name.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt as _, OpenOptionsExt as _};

use procfs::FromRead as _;
use procfs::process::{MMPermissions, MMapPath, MemoryMaps};

use super::job_files::{JobFiles, reopen_regular};
use super::process;

const MAX_MAPS_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug)]
pub struct Mapping {
    pub pid: u32,
    /// The path as the process sees it.
    pub path: String,
    pub inode: u64,
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub is_code: bool,
}

fn read_maps(pid: u32) -> Vec<u8> {
    process::read(pid, "maps", MAX_MAPS_BYTES).unwrap_or_default()
}

/// The file mappings whose path is `wanted`, in order of address.
pub fn mappings(pid: u32, wanted: impl Fn(&str) -> bool) -> Vec<Mapping> {
    parse_mappings(pid, &read_maps(pid), wanted)
}

fn parse_mappings(pid: u32, maps: &[u8], wanted: impl Fn(&str) -> bool) -> Vec<Mapping> {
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
    String::from_utf8_lossy(maps).lines().filter_map(parse).collect()
}

/// The memory that `malloc` may use, with the main heap last.
pub fn heaps(pid: u32) -> Vec<Range<u64>> {
    parse_heaps(&read_maps(pid))
}

fn parse_heaps(maps: &[u8]) -> Vec<Range<u64>> {
    let parse = |line: &str| {
        // Address range, permissions, offset, device, inode and name, as in `proc(5)`.
        let mut fields = line.split_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        match (fields.next()?, fields.nth(3).unwrap_or_default()) {
            ("rw-p", "[heap]") => Some((true, range)),
            ("rw-p", name) if name.is_empty() || name.starts_with("[anon") => Some((false, range)),
            _ => None,
        }
    };
    let mut heaps: Vec<_> = String::from_utf8_lossy(maps).lines().filter_map(parse).collect();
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

    /// Opens the mapped file through `map_files`. Its path is used only if the mapping has changed,
    /// as while a library loads, or if the process has exited, or without root.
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

#[cfg(test)]
mod tests {
    use super::*;

    const MAPS: &[u8] = b"\
1000-2000 r--p 00000000 08:01 11         /usr/bin/python3
2000-4000 r-xp 00001000 08:01 11         /usr/bin/python3
5000-6000 rw-p 00000000 00:00 0          [heap]
7000-8000 rw-p 00000000 00:00 0\x20
8000-9000 ---p 00000000 00:00 0\x20
9000-a000 rw-p 00000000 00:00 0          [anon:mimalloc]
a000-b000 rw-s 00000000 00:01 7          /SYSV0 (deleted)
c000-d000 r-xp 00003000 08:01 12         /opt/my env/lib\xff.so (deleted)
d000-e000 rw-p 00004000 08:01 13         /opt/libdata.so
f000-f800 rw-p 00000000 00:00 0          [stack]
";

    #[test]
    fn mappings_are_the_wanted_files_even_if_deleted_or_oddly_named() {
        let found = parse_mappings(1, MAPS, |path| !path.contains("data"));
        let found = found.iter().map(|it| (&*it.path, it.inode, it.start..it.end, it.is_code));
        let expected = [
            ("/usr/bin/python3", 11, 0x1000..0x2000, false),
            ("/usr/bin/python3", 11, 0x2000..0x4000, true),
            ("/opt/my env/lib\u{fffd}.so", 12, 0xc000..0xd000, true),
        ];
        assert_eq!(Vec::from_iter(found), expected);
    }

    #[test]
    fn a_files_first_mapping_gives_its_load_address() {
        let mut found = parse_mappings(1, MAPS, |path| !path.contains("data"));
        keep_first_of_each_file(&mut found);
        assert_eq!(Vec::from_iter(found.iter().map(Mapping::load_address)), [0x1000, 0x9000]);
    }

    #[test]
    fn heaps_are_the_writable_anonymous_ranges_with_the_main_heap_last() {
        assert_eq!(parse_heaps(MAPS), [0x7000..0x8000, 0x9000..0xa000, 0x5000..0x6000]);
    }
}
