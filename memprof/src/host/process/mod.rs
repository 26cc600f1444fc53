//! Other processes, through `/proc`. Any of them can vanish at any moment, hence the options.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read as _;
use std::time::Duration;

use anyhow::{Result, bail};
use procfs::FromRead as _;
use procfs::process::{Stat, Status};

use super::job_timeout::{self, JobResource};
#[doc(hidden)]
pub use crate::compat::host::process::*;
use crate::model::ProcessId;

const MAX_COMMAND_BYTES: u64 = 16 << 10;
const MAX_THREADS: usize = 4096;
/// Reading one of these takes the lock on the process's address space.
const LOCKING_FILES: [&str; 4] = ["cmdline", "environ", "maps", "smaps_rollup"];

// Bits of `task_struct.flags` (`include/linux/sched.h`), which `/proc/PID/stat` shows.
const PF_FORKNOEXEC: u32 = 0x40;
const PF_KTHREAD: u32 = 0x0020_0000;

/// The link of the namespace whose inode is `PROC_PID_INIT_INO` (`include/linux/proc_ns.h`).
const ROOT_PID_NAMESPACE: &str = "pid:[4026531836]";

/// Up to `limit` bytes of the file `name` in a process's `/proc` directory.
pub fn read(pid: u32, name: &str, limit: u64) -> Option<Vec<u8>> {
    let path = format!("/proc/{pid}/{name}");
    let read = move || {
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(limit).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    };
    if LOCKING_FILES.contains(&name) {
        job_timeout::call(pid, JobResource::Process, read).ok()?
    } else {
        read()
    }
}

/// A process chooses its own name, which need not be UTF-8.
pub(super) fn parse<T: procfs::FromRead>(pid: u32, name: &str) -> Option<T> {
    T::from_read(String::from_utf8_lossy(&read(pid, name, 1 << 20)?).as_bytes()).ok()
}

/// The fields of `/proc/PID/stat` that memprof uses.
#[derive(Clone, Copy, Debug)]
pub struct ProcessStat {
    pub id: ProcessId,
    pub parent: u32,
    /// False once its last thread has exited, though its parent may not have noticed.
    pub is_running: bool,
    /// The process has not called `exec` since it was forked.
    pub is_fork: bool,
    pub is_on_cpu: bool,
    pub cpu_time: Duration,
    group: u32,
    session: u32,
    stack: u64,
}

/// `None` if there is no such process, or it is a kernel thread.
pub fn stat(pid: u32) -> Option<ProcessStat> {
    from_stat(pid, &parse(pid, "stat")?)
}

fn from_stat(pid: u32, stat: &Stat) -> Option<ProcessStat> {
    let has_exited = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
    (stat.flags & PF_KTHREAD == 0).then(|| ProcessStat {
        id: ProcessId::new(pid, stat.starttime),
        parent: stat.ppid as u32,
        is_running: !has_exited,
        is_fork: stat.flags & PF_FORKNOEXEC != 0
            || stat.flags == 0 && has_layout_of(pid, stat.ppid as u32),
        is_on_cpu: stat.state == 'R',
        cpu_time: Duration::from_millis(
            (stat.utime + stat.stime) * 1000 / procfs::ticks_per_second(),
        ),
        group: stat.pgrp as u32,
        session: stat.session as u32,
        stack: stat.startstack,
    })
}

/// gVisor shows no flags. The auxiliary vector has addresses that each exec chooses at random.
fn has_layout_of(pid: u32, parent: u32) -> bool {
    let auxv = |pid| read(pid, "auxv", 1 << 12).filter(|it| it.iter().any(|&byte| byte != 0));
    auxv(pid).is_some_and(|own| Some(own) == auxv(parent))
}

pub fn is_running(id: ProcessId) -> bool {
    stat(id.pid()).is_some_and(|now| now.id == id && now.is_running)
}

/// The process that a user means by `pid`.
fn find(pid: u32) -> Result<ProcessId> {
    const FIX: &str = "`memprof info` lists the processes on each GPU, and `ps -e` all of them";
    let Some(process) = stat(pid) else {
        bail!(
            "no process has PID {pid}. {FIX}; for one in a container, give the PID that the host sees"
        );
    };
    if let Some(status) = status(pid).filter(|status| status.tgid != status.pid) {
        bail!("{pid} is a thread of process {0}. Use --pid {0}", status.tgid);
    }
    if !process.is_running {
        bail!("process {pid} has already exited. {FIX}");
    }
    Ok(process.id)
}

/// The processes that a user named, without duplicates and in order of PID.
pub fn find_all(pids: &[u32]) -> Result<Vec<ProcessId>> {
    BTreeSet::from_iter(pids).into_iter().map(|&pid| find(pid)).collect()
}

/// The CPU seconds and the resident bytes of memprof and its descendants together.
pub fn own_overhead() -> (f64, u64) {
    let mut all = vec![std::process::id()];
    let mut next = 0;
    while let Some(&pid) = all.get(next) {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        for children in threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok())
        {
            all.extend(children.split_whitespace().filter_map(|pid| pid.parse::<u32>().ok()));
        }
        next += 1;
    }
    let all = all.into_iter();
    all.filter_map(|pid| parse::<Stat>(pid, "stat")).fold((0.0, 0), |(seconds, bytes), stat| {
        let ticks = (stat.utime + stat.stime) as f64 + (stat.cutime + stat.cstime) as f64;
        (
            seconds + ticks / procfs::ticks_per_second() as f64,
            bytes + stat.rss * procfs::page_size(),
        )
    })
}

/// Returns freed memory to the kernel, which glibc otherwise keeps after a burst of work.
pub fn trim_own_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Keeps each large allocation in a mapping of its own, which a free returns to the kernel. glibc
/// would otherwise raise that threshold, and leave the memory in a thread's arena that no trim reaches.
pub(crate) fn pin_mmap_threshold() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call only changes a setting.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

/// Whether this process ignores the signal.
pub(crate) fn ignores_signal(signal: i32) -> bool {
    // SAFETY: zeros are a valid action, and the call only stores the current one there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// False in a container with a PID namespace of its own, where other processes are invisible.
pub fn is_in_root_pid_namespace() -> bool {
    fs::read_link("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.as_os_str() == ROOT_PID_NAMESPACE)
}

pub fn all_pids() -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The `candidates` that descend from a member, parents first. memprof is never among them.
pub fn descendants(
    mut is_member: impl FnMut(u32) -> bool,
    mut candidates: Vec<ProcessStat>,
) -> Vec<ProcessStat> {
    candidates.retain(|candidate| candidate.id.pid() != std::process::id());
    let mut found: Vec<ProcessStat> = Vec::new();
    loop {
        let is_child = |candidate: &mut ProcessStat| {
            is_member(candidate.parent)
                || found.iter().any(|member| member.id.pid() == candidate.parent)
        };
        let children: Vec<_> = candidates.extract_if(.., is_child).collect();
        if children.is_empty() {
            return found;
        }
        found.extend(children);
    }
}

/// The command line, which is empty while the process starts or exits.
pub fn command(pid: u32) -> Vec<String> {
    parse_command(&read(pid, "cmdline", MAX_COMMAND_BYTES).unwrap_or_default())
}

fn parse_command(bytes: &[u8]) -> Vec<String> {
    // A process that retitles itself pads with NULs.
    let text = String::from_utf8_lossy(bytes);
    let text = text.trim_end_matches('\0');
    text.split('\0').filter(|_| !text.is_empty()).map(str::to_owned).collect()
}

/// Each thread's id and name, by the id that it has in the process's own PID namespace.
pub fn threads(pid: u32) -> BTreeMap<u32, (u32, String)> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let describe = |entry: fs::DirEntry| {
        let status = read_status(pid, &format!("task/{}/status", entry.file_name().to_str()?))?;
        let own = status.nspid.and_then(|ids| ids.last().copied()).unwrap_or(status.pid);
        Some((own as u32, (status.pid as u32, status.name)))
    };
    entries.take(MAX_THREADS).filter_map(describe).collect()
}

/// The current and the peak resident bytes: `VmRSS` and `VmHWM`, which gVisor lacks.
pub fn resident_bytes(pid: u32) -> Option<(u64, u64)> {
    let status = status(pid)?;
    Some((status.vmrss? * 1024, status.vmhwm.or(status.vmrss)? * 1024))
}

/// Resident bytes that no other process shares. The kernel walks the page tables for this.
pub fn private_bytes(pid: u32) -> Option<u64> {
    let rollup =
        procfs::process::SmapsRollup::from_read(read(pid, "smaps_rollup", 1 << 16)?.as_slice())
            .ok()?;
    let fields = &rollup.memory_map_rollup.iter().next()?.extension.map;
    Some(fields.get("Private_Clean")? + fields.get("Private_Dirty")?)
}

/// True between a `vfork` and the child's `exec`.
pub fn share_memory(first: u32, second: u32) -> bool {
    /// From `enum kcmp_type` (`linux/kcmp.h`).
    const KCMP_VM: libc::c_int = 1;
    // SAFETY: the call takes only numbers.
    unsafe { libc::syscall(libc::SYS_kcmp, first, second, KCMP_VM, 0, 0) == 0 }
}

/// The name of the process's user, or the UID if it has none.
pub fn user_name(pid: u32) -> Option<String> {
    let uid = status(pid)?.ruid;
    Some(
        nix::unistd::User::from_uid(uid.into())
            .ok()
            .flatten()
            .map_or_else(|| uid.to_string(), |user| user.name),
    )
}

pub fn cgroups(pid: u32) -> String {
    String::from_utf8_lossy(&read(pid, "cgroup", 1 << 16).unwrap_or_default()).into_owned()
}

/// Whether a process was orphaned and reparented, for one whose first parent was never seen.
pub fn is_adopted(child: &ProcessStat) -> bool {
    let is_leader_running = || stat(child.group).is_some_and(|leader| leader.is_running);
    stat(child.parent).is_some_and(|parent| is_adopted_by(child, &parent, is_leader_running))
}

/// `is_leader_running` is about the leader of the child's process group.
fn is_adopted_by(
    child: &ProcessStat,
    parent: &ProcessStat,
    is_leader_running: impl FnOnce() -> bool,
) -> bool {
    // A fork has its stack where its parent does. Without permission both read as 0.
    let is_fork_of_another = child.is_fork
        && (parent.stack != 0 || child.parent == 1)
        && child.stack != 0
        && child.stack != parent.stack;
    let has_lost_leader = child.group != parent.group && child.group != 0 && !is_leader_running();
    // A shell's pipeline also outlives its first member, but stays in the shell's session.
    is_fork_of_another
        || has_lost_leader && (child.session != parent.session || child.session == child.group)
}

pub fn status(pid: u32) -> Option<Status> {
    read_status(pid, "status")
}

/// gVisor has no lines for signals, which procfs requires. Of two lines for a field, the last counts.
fn read_status(pid: u32, name: &str) -> Option<Status> {
    const DEFAULTS: &str = "SigQ:0/0\nSigPnd:0\nShdPnd:0\nSigBlk:0\nSigIgn:0\nSigCgt:0\n";
    let text = DEFAULTS.to_owned() + &String::from_utf8_lossy(&read(pid, name, 1 << 20)?);
    Status::from_read(text.as_bytes()).ok()
}

/// The executable's path, as the process's mappings give it.
pub fn executable(pid: u32) -> Option<String> {
    Some(
        fs::read_link(format!("/proc/{pid}/exe"))
            .ok()?
            .to_string_lossy()
            .trim_end_matches(" (deleted)")
            .to_owned(),
    )
}

#[cfg(test)]
mod tests;
