//! Detects that the kernel's OOM killer killed a process.

use std::fs::{self, File};
use std::io::{ErrorKind, Read as _, Seek as _, SeekFrom};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};

use super::process;

const MAX_VICTIMS: usize = 256;
/// A read of `/dev/kmsg` fails unless the buffer holds a whole record.
const MAX_RECORD_BYTES: usize = 8192;
const LOG_TAIL_BYTES: usize = 256 << 10;
const MAX_CGROUPS: usize = 4096;
/// cgroup v1 shows no limit as a number just below 2^63.
const UNLIMITED_BYTES: u64 = 1 << 60;

/// The kernel log, which names each victim. Reading it needs `CAP_SYSLOG` on most systems.
pub struct KernelLog {
    source: LogSource,
    victims: Vec<u32>,
}

enum LogSource {
    Device(File),
    /// A container has no `/dev/kmsg`, and unless it is privileged cannot open one that is mounted.
    /// `syslog(2)` keeps no position, so these are the kills that its last reading had.
    SystemCall(Vec<String>),
}

impl KernelLog {
    pub fn open() -> Option<Self> {
        // The log's PIDs are those of the root namespace.
        process::is_in_root_pid_namespace().then_some(())?;
        let device = || {
            let mut file =
                File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").ok()?;
            file.seek(SeekFrom::End(0)).ok().map(|_| LogSource::Device(file))
        };
        let source = device().or_else(|| recent_kills().map(LogSource::SystemCall))?;
        Some(Self { source, victims: Vec::new() })
    }

    /// Whether the log shows an OOM kill of `pid`. Each kill is reported once.
    pub fn take_oom_kill(&mut self, pid: u32) -> bool {
        match &mut self.source {
            LogSource::Device(file) => self.victims.extend(new_victims(file)),
            LogSource::SystemCall(known) => {
                let kills = recent_kills().unwrap_or_else(|| known.clone());
                let new = kills.iter().filter(|kill| !known.contains(kill));
                self.victims.extend(new.filter_map(|kill| parse_victim(kill)));
                *known = kills;
            }
        }
        self.victims.drain(..self.victims.len().saturating_sub(MAX_VICTIMS));
        self.victims.extract_if(.., |victim| *victim == pid).count() > 0
    }
}

fn new_victims(device: &mut File) -> Vec<u32> {
    let (mut record, mut victims) = ([0; MAX_RECORD_BYTES], Vec::new());
    loop {
        match device.read(&mut record) {
            Ok(length @ 1..) => {
                victims.extend(parse_victim(&String::from_utf8_lossy(&record[..length])))
            }
            // Records were overwritten before they were read.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            _ => return victims,
        }
    }
}

/// The lines at the end of the log that name a victim.
fn recent_kills() -> Option<Vec<String>> {
    /// Reads without consuming (`include/linux/syslog.h`).
    const SYSLOG_ACTION_READ_ALL: libc::c_int = 3;
    let mut tail = vec![0_u8; LOG_TAIL_BYTES];
    // SAFETY: the kernel writes at most as many bytes as `tail` has.
    let length =
        unsafe { libc::klogctl(SYSLOG_ACTION_READ_ALL, tail.as_mut_ptr().cast(), tail.len() as _) };
    let text = String::from_utf8_lossy(&tail[..usize::try_from(length).ok()?]);
    Some(text.lines().filter(|line| parse_victim(line).is_some()).map(String::from).collect())
}

/// The PID in the message of `__oom_kill_process` (`mm/oom_kill.c`). A cgroup's has a lowercase "out".
fn parse_victim(record: &str) -> Option<u32> {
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

/// A process's memory cgroup, which counts its OOM kills but does not name the victims.
pub struct MemoryCgroup {
    events: PathBuf,
    kills: u64,
    /// The lowest limit of the cgroup and its ancestors, in bytes.
    pub limit: Option<u64>,
}

impl MemoryCgroup {
    pub fn of(pid: u32) -> Option<Self> {
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
        Self::find(Path::new("/sys/fs/cgroup"), &process::cgroups(pid), &mounts)
    }

    /// `cgroups` is the text of `/proc/PID/cgroup`, where a v1 memory controller takes precedence.
    fn find(mount: &Path, cgroups: &str, mounts: &str) -> Option<Self> {
        let path = |prefix| cgroups.lines().find_map(|line| Some(line.split_once(prefix)?.1));
        let (mount, path, events, limit) = match path(":memory:/") {
            Some(path) => {
                (mount.join("memory"), path, "memory.oom_control", "memory.limit_in_bytes")
            }
            None => (mount.to_owned(), path("0::/")?, "memory.events", "memory.max"),
        };
        let dir = locate(&mount, path, mounts)?;
        let limits = dir
            .ancestors()
            .filter_map(|it| fs::read_to_string(it.join(limit)).ok()?.trim().parse().ok());
        let (events, limit) =
            (dir.join(events), limits.filter(|&limit: &u64| limit < UNLIMITED_BYTES).min());
        Some(Self { kills: read_kill_count(&events)?, events, limit })
    }

    /// Whether the OOM killer has killed in this cgroup since the last call.
    pub fn has_new_oom_kill(&mut self) -> bool {
        read_kill_count(&self.events)
            .is_some_and(|now| std::mem::replace(&mut self.kills, now) < now)
    }
}

/// In a cgroup namespace, paths start at memprof's own cgroup: another pod's is `../../pod/job`,
/// and the root of the host's mount `/../../../..`. The difference is how many names are hidden.
fn locate(mount: &Path, path: &str, mounts: &str) -> Option<PathBuf> {
    let count_ups = |path: &str| path.split('/').filter(|&part| part == "..").count();
    let mut lines = mounts.lines().rev().map(|line| Vec::from_iter(line.split(' ').take(5)));
    let fields = lines.find(|fields| fields.get(4).copied() == mount.to_str());
    let hidden = fields.map_or(0, |fields| count_ups(fields[3])).checked_sub(count_ups(path))?;
    let mut parents = vec![mount.to_owned()];
    for _ in 0..hidden {
        let entries = parents.iter().filter_map(|it| fs::read_dir(it).ok()).flatten().flatten();
        let groups = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
        parents = groups.map(|it| it.path()).take(MAX_CGROUPS).collect();
    }
    let rest = PathBuf::from_iter(path.split('/').filter(|&part| part != ".."));
    let mut found = parents.iter().map(|parent| parent.join(&rest)).filter(|it| it.is_dir());
    found.next().filter(|_| found.next().is_none())
}

fn read_kill_count(events: &Path) -> Option<u64> {
    fs::read_to_string(events)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(mount: &Path, path: &str, contents: &str) {
        let path = mount.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    #[test]
    fn only_an_oom_kill_record_names_a_victim() {
        let records = [
            "3,901,5,-;Out of memory: Killed process 4321 (python) total-vm:9kB",
            "3,902,6,-;Memory cgroup out of memory: Killed process 77 (pt_main) total-vm:9kB",
            "4,903,7,-;python invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0",
            "6,904,8,-;watchdog: Killed process 12 (python)",
        ];
        assert_eq!(records.map(parse_victim), [Some(4321), Some(77), None, None]);
    }

    #[test]
    fn a_v2_cgroup_has_its_ancestors_limit_and_reports_each_new_kill_once() {
        let mount = tempfile::tempdir().unwrap();
        write(mount.path(), "pod/memory.max", "2000\n");
        write(mount.path(), "pod/job/memory.max", "max\n");
        write(mount.path(), "pod/job/memory.events", "oom 9\noom_kill 2\noom_group_kill 0\n");
        let mut cgroup = MemoryCgroup::find(mount.path(), "0::/pod/job\n", "").unwrap();
        assert_eq!((cgroup.limit, cgroup.has_new_oom_kill()), (Some(2000), false));

        write(mount.path(), "pod/job/memory.events", "oom 9\noom_kill 3\noom_group_kill 0\n");
        assert_eq!([cgroup.has_new_oom_kill(), cgroup.has_new_oom_kill()], [true, false]);
    }

    #[test]
    fn another_pods_cgroup_is_found_from_inside_a_cgroup_namespace() {
        let mount = tempfile::tempdir().unwrap();
        for group in ["pods/burstable/own/agent", "pods/burstable/a/job", "pods/b/job", "init"] {
            write(mount.path(), &format!("{group}/memory.events"), "");
        }
        let mounts = format!("9 8 0:7 /../../../.. {} ro - cgroup2", mount.path().display());
        let find = |path| locate(mount.path(), path, &mounts);
        assert_eq!(find("../../a/job"), Some(mount.path().join("pods/burstable/a/job")));
        assert_eq!(find("../../../b/job"), Some(mount.path().join("pods/b/job")));
        assert_eq!(find("../../gone/job"), None);
        assert_eq!(locate(mount.path(), "../../a/job", ""), None, "only its own is mounted");
    }

    #[test]
    fn a_v1_cgroup_takes_precedence_and_its_default_limit_is_none() {
        let mount = tempfile::tempdir().unwrap();
        write(mount.path(), "memory/job/memory.limit_in_bytes", "9223372036854771712\n");
        write(mount.path(), "memory/job/memory.oom_control", "oom_kill_disable 0\noom_kill 4\n");
        let cgroup = MemoryCgroup::find(mount.path(), "0::/other\n4:memory:/job\n", "").unwrap();
        assert_eq!((cgroup.limit, cgroup.kills), (None, 4));
    }
}
