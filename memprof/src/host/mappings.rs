//! The files that a process has mapped, wherever they are and whether or not they still have a name.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt as _;
use std::{error, fmt};

use procfs::FromRead as _;
use procfs::process::{MMPermissions, MMapPath, MemoryMaps};

use super::confinement::is_in_gvisor;
use super::job_file::{JobFile, reopen_regular};
use super::job_files::JobFiles;
use super::process;
use crate::model::ReadFailure;

const MAX_MAPS_BYTES: u64 = 64 << 20;
/// gVisor commits memory in chunks of this size, and so leaves about as much of a heap uncommitted.
const GVISOR_CHUNK_BYTES: u64 = 2 << 20;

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
    if !is_in_gvisor() {
        return parse_heaps(&read_maps(pid));
    }
    parse_resident_heaps(&process::read(pid, "smaps", MAX_MAPS_BYTES).unwrap_or_default())
}

/// gVisor does not say which pages are in RAM, and reading one that is not would commit it. So only
/// the heaps count of which nearly all is.
fn parse_resident_heaps(smaps: &[u8]) -> Vec<Range<u64>> {
    let smaps = String::from_utf8_lossy(smaps);
    let (mut heading, mut resident) = ("", String::new());
    for line in smaps.lines() {
        let mut words = line.split_whitespace();
        match (words.next().unwrap_or_default(), words.next().and_then(|it| it.parse::<u64>().ok()))
        {
            ("Rss:", Some(kibibytes)) => {
                let is_resident = |heap: &Range<u64>| {
                    let size = heap.end - heap.start;
                    kibibytes > 0
                        && size.saturating_sub(kibibytes << 10) <= GVISOR_CHUNK_BYTES.max(size / 8)
                };
                if parse_heaps(heading.as_bytes()).first().is_some_and(is_resident) {
                    resident.extend([heading, "\n"]);
                }
            }
            (name, _) if !name.ends_with(':') => heading = line,
            _ => {}
        }
    }
    parse_heaps(resident.as_bytes())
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
        self.open_file(files)?.try_clone_file()
    }

    /// Like [`Self::open`]. Where the cause of an error is known, [`open_failure`] gives it.
    pub(crate) fn open_file(&self, files: Option<&JobFiles>) -> io::Result<JobFile> {
        let Self { pid, start, end, .. } = self;
        let handle = OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(format!("/proc/{pid}/map_files/{start:x}-{end:x}"));
        let opened = match (handle, files) {
            (Ok(handle), _) => {
                JobFile::open(files.map(|it| &it.user), &handle, || reopen_regular(&handle))
            }
            (Err(error), None) => return Err(error),
            (Err(error), Some(files)) => match self.open_by_path(files) {
                Err(_) if error.kind() == ErrorKind::PermissionDenied && self.is_deleted() => {
                    return Err(io::Error::other(KnownFailure(ReadFailure::LibraryReplaced)));
                }
                opened => opened,
            },
        };
        opened.map_err(|error| match error.kind() {
            kind @ ErrorKind::PermissionDenied if self.is_on_fuse() => {
                io::Error::new(kind, KnownFailure(ReadFailure::LibraryRefused))
            }
            _ => error,
        })
    }

    fn open_by_path(&self, files: &JobFiles) -> io::Result<JobFile> {
        let file = files.open_file(&self.path)?;
        if file.version().inode() != self.inode {
            return Err(io::Error::other("its path now leads to another file"));
        }
        Ok(file)
    }

    /// The mapping's line in `/proc/PID/maps`, as it is now.
    fn line(&self) -> Option<String> {
        let (maps, start) = (read_maps(self.pid), format!("{:08x}-", self.start));
        String::from_utf8_lossy(&maps).lines().find(|it| it.starts_with(&start)).map(String::from)
    }

    fn is_deleted(&self) -> bool {
        self.line().is_some_and(|line| line.ends_with(" (deleted)"))
    }

    fn is_on_fuse(&self) -> bool {
        let find = || {
            let line = self.line()?;
            let (major, minor) = line.split_whitespace().nth(3)?.split_once(':')?;
            let [major, minor] = [major, minor].map(|it| u32::from_str_radix(it, 16).ok());
            let device = format!("{}:{}", major?, minor?);
            let mounts = process::read(self.pid, "mountinfo", MAX_MAPS_BYTES)?;
            let mounts = String::from_utf8_lossy(&mounts);
            let mount = mounts.lines().find(|it| it.split(' ').nth(2) == Some(&device))?;
            Some(mount.split_once(" - ")?.1.starts_with("fuse"))
        };
        find() == Some(true)
    }
}

#[derive(Debug)]
struct KnownFailure(ReadFailure);

impl fmt::Display for KnownFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0.reason())
    }
}

impl error::Error for KnownFailure {}

/// The cause of an error of [`Mapping::open_file`], where it is known.
pub fn open_failure(error: &io::Error) -> Option<ReadFailure> {
    Some(error.get_ref()?.downcast_ref::<KnownFailure>()?.0)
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
    fn without_a_page_map_only_heaps_that_are_nearly_all_resident_count() {
        let entry = |start: u64, mebibytes: u64, resident: u64, name: &str| {
            let (start, end) = (start << 20, (start + mebibytes) << 20);
            let (size, resident) = (mebibytes << 10, resident << 10);
            format!(
                "{start:x}-{end:x} rw-p 00000000 00:00 0 {name}\nSize: {size} kB\nRss: {resident} kB\n"
            )
        };
        let smaps =
            [entry(1, 80, 72, "[heap]"), entry(100, 8, 2, ""), entry(200, 4, 2, "")].concat();
        let heaps = parse_resident_heaps((smaps + &entry(300, 1, 0, "")).as_bytes());
        assert_eq!(heaps, [200 << 20..204 << 20, 1 << 20..81 << 20]);
    }

    #[test]
    fn heaps_are_the_writable_anonymous_ranges_with_the_main_heap_last() {
        assert_eq!(parse_heaps(MAPS), [0x7000..0x8000, 0x9000..0xa000, 0x5000..0x6000]);
    }
}
