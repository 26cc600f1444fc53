//! Tells whether the kernel killed a process for want of host memory.

use std::fs::{self, File};
use std::io::{ErrorKind, Read as _, Seek as _, SeekFrom};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};

use super::process;

const MOST_VICTIMS: usize = 256;

/// The kernel's own word, which needs root.
pub struct KernelLog {
    file: File,
    victims: Vec<u32>,
}

impl KernelLog {
    pub fn open() -> Option<Self> {
        // It gives the host's PIDs.
        process::sees_whole_node().then_some(())?;
        let mut file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").ok()?;
        file.seek(SeekFrom::End(0)).ok()?;
        Some(Self { file, victims: Vec::new() })
    }

    pub fn names(&mut self, pid: u32) -> bool {
        let mut record = [0; 8192];
        loop {
            match self.file.read(&mut record) {
                Ok(length @ 1..) => {
                    self.victims.extend(victim(&String::from_utf8_lossy(&record[..length])))
                }
                // Records were overwritten before they were read.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => break,
            }
        }
        self.victims.drain(..self.victims.len().saturating_sub(MOST_VICTIMS));
        self.victims.extract_if(.., |victim| *victim == pid).count() > 0
    }
}

fn victim(record: &str) -> Option<u32> {
    record
        .split_once("ut of memory")?
        .1
        .split_once("Killed process ")?
        .1
        .split(' ')
        .next()?
        .parse()
        .ok()
}

/// A control group counts its kills, but does not say of whom.
pub struct MemoryGroup {
    events: PathBuf,
    kills: u64,
    pub limit: Option<u64>,
}

impl MemoryGroup {
    pub fn of(pid: u32) -> Option<Self> {
        let cgroups = process::cgroups(pid);
        let path = |prefix| cgroups.lines().find_map(|line| Some(line.split_once(prefix)?.1));
        let (folder, events, limit) = match path(":memory:/") {
            Some(path) => (
                Path::new("/sys/fs/cgroup/memory").join(path),
                "memory.oom_control",
                "memory.limit_in_bytes",
            ),
            None => {
                (Path::new("/sys/fs/cgroup").join(path("0::/")?), "memory.events", "memory.max")
            }
        };
        let limits = folder
            .ancestors()
            .filter_map(|it| fs::read_to_string(it.join(limit)).ok()?.trim().parse().ok());
        let (events, limit) =
            (folder.join(events), limits.filter(|&limit: &u64| limit < 1 << 60).min());
        Some(Self { kills: kills(&events)?, events, limit })
    }

    /// Since the last time that this was asked.
    pub fn has_killed(&mut self) -> bool {
        kills(&self.events).is_some_and(|now| std::mem::replace(&mut self.kills, now) < now)
    }
}

fn kills(events: &Path) -> Option<u64> {
    fs::read_to_string(events)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
