//! Other processes, through `/proc`. Any of them can vanish at any moment, hence the options.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read as _;
use std::time::Duration;

use anyhow::{Result, bail};
use procfs::FromRead as _;
use procfs::process::{Stat, Status};

use crate::model::ProcessId;

const LONGEST_COMMAND: u64 = 16 << 10;
/// `PF_KTHREAD`.
const KERNEL_THREAD: u32 = 0x0020_0000;
/// `PF_FORKNOEXEC`.
const FORKED: u32 = 0x40;
const MOST_THREADS: usize = 4096;

/// The start of one of a process's files.
pub fn read(pid: u32, name: &str, limit: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(format!("/proc/{pid}/{name}")).ok()?.take(limit).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// A process chooses its own name, which need not be UTF-8.
fn parse<T: procfs::FromRead>(pid: u32, name: &str) -> Option<T> {
    T::from_read(String::from_utf8_lossy(&read(pid, name, 1 << 20)?).as_bytes()).ok()
}

#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub id: ProcessId,
    pub parent: u32,
    /// False once its last thread has exited, though its parent may not have noticed.
    pub is_running: bool,
    /// It has not become another program since it was forked.
    pub is_fork: bool,
    pub is_on_cpu: bool,
    pub cpu_time: Duration,
    group: u32,
    session: u32,
    stack: u64,
}

pub fn identify(pid: u32) -> Option<Identity> {
    let stat: Stat = parse(pid, "stat")?;
    let has_exited = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
    (stat.flags & KERNEL_THREAD == 0).then(|| Identity {
        id: ProcessId::new(pid, stat.starttime),
        parent: stat.ppid as u32,
        is_running: !has_exited,
        is_fork: stat.flags & FORKED != 0,
        is_on_cpu: stat.state == 'R',
        cpu_time: Duration::from_millis(
            (stat.utime + stat.stime) * 1000 / procfs::ticks_per_second(),
        ),
        group: stat.pgrp as u32,
        session: stat.session as u32,
        stack: stat.startstack,
    })
}

pub fn is_running(id: ProcessId) -> bool {
    identify(id.pid()).is_some_and(|identity| identity.id == id && identity.is_running)
}

/// The process that a user means by `pid`.
fn find(pid: u32) -> Result<ProcessId> {
    const FIX: &str = "`memprof info` lists the processes on each GPU, and `ps -e` all of them";
    let Some(identity) = identify(pid) else {
        bail!(
            "no process has PID {pid}. {FIX}; for one in a container, give the PID that the host sees"
        );
    };
    if let Some(status) = status(pid).filter(|status| status.tgid != status.pid) {
        bail!("{pid} is a thread of process {0}. Use --pid {0}", status.tgid);
    }
    if !identity.is_running {
        bail!("process {pid} has already exited. {FIX}");
    }
    Ok(identity.id)
}

/// Each once, in order of PID.
pub fn find_all(pids: &[u32]) -> Result<Vec<ProcessId>> {
    BTreeSet::from_iter(pids).into_iter().map(|&pid| find(pid)).collect()
}

/// The CPU seconds and the resident bytes of memprof and its children together.
pub fn own_cost() -> (f64, u64) {
    let own = std::process::id();
    let children = String::from_utf8_lossy(
        &read(own, &format!("task/{own}/children"), 4096).unwrap_or_default(),
    )
    .into_owned();
    let all = children.split_whitespace().filter_map(|pid| pid.parse().ok()).chain([own]);
    all.filter_map(|pid| parse::<Stat>(pid, "stat")).fold((0.0, 0), |(seconds, bytes), stat| {
        let ticks = (stat.utime + stat.stime) as f64 + (stat.cutime + stat.cstime) as f64;
        (
            seconds + ticks / procfs::ticks_per_second() as f64,
            bytes + stat.rss * procfs::page_size(),
        )
    })
}

/// glibc otherwise keeps what a burst of work has freed.
pub fn trim_own_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// False in a PID namespace of memprof's own, as in a container.
pub fn sees_whole_node() -> bool {
    fs::read_link("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.as_os_str() == "pid:[4026531836]")
}

pub fn all_pids() -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Those of `candidates` that descend from a member, parents first. memprof is never among them.
pub fn descendants(
    mut is_member: impl FnMut(u32) -> bool,
    mut candidates: Vec<Identity>,
) -> Vec<Identity> {
    candidates.retain(|candidate| candidate.id.pid() != std::process::id());
    let mut found: Vec<Identity> = Vec::new();
    loop {
        let is_child = |candidate: &mut Identity| {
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

/// Empty while the process starts or exits.
pub fn command(pid: u32) -> Vec<String> {
    let bytes = read(pid, "cmdline", LONGEST_COMMAND).unwrap_or_default();
    // A process that retitles itself pads with NULs.
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_end_matches('\0');
    text.split('\0').filter(|_| !text.is_empty()).map(str::to_owned).collect()
}

/// Its threads' ids and names, by the ids that they have in its own PID namespace.
pub fn threads(pid: u32) -> BTreeMap<u32, (u32, String)> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let describe = |entry: fs::DirEntry| {
        let status: Status = parse(pid, &format!("task/{}/status", entry.file_name().to_str()?))?;
        let own = status.nspid.and_then(|ids| ids.last().copied()).unwrap_or(status.pid);
        Some((own as u32, (status.pid as u32, status.name)))
    };
    entries.take(MOST_THREADS).filter_map(describe).collect()
}

/// Resident bytes, and the most that they have been.
pub fn resident_bytes(pid: u32) -> Option<(u64, u64)> {
    let status = status(pid)?;
    Some((status.vmrss? * 1024, status.vmhwm? * 1024))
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
    const KCMP_VM: libc::c_int = 1;
    // SAFETY: the call takes only numbers.
    unsafe { libc::syscall(libc::SYS_kcmp, first, second, KCMP_VM, 0, 0) == 0 }
}

/// Its user's name, or number if it has none.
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

/// Whether its parent has adopted it, for a process whose first parent was never seen.
pub fn is_adopted(child: &Identity) -> bool {
    let Some(parent) = identify(child.parent) else { return false };
    // A fork has its stack where its parent does. Without permission both read as 0.
    let is_strangers_fork = child.is_fork
        && (parent.stack != 0 || child.parent == 1)
        && child.stack != 0
        && child.stack != parent.stack;
    let has_lost_leader = child.group != parent.group
        && child.group != 0
        && !identify(child.group).is_some_and(|it| it.is_running);
    // A shell's pipeline also outlives its first member, but stays in the shell's session.
    is_strangers_fork
        || has_lost_leader && (child.session != parent.session || child.session == child.group)
}

pub fn status(pid: u32) -> Option<Status> {
    parse(pid, "status")
}

/// Its path, as the process's mappings give it.
pub fn executable(pid: u32) -> Option<String> {
    Some(
        fs::read_link(format!("/proc/{pid}/exe"))
            .ok()?
            .to_string_lossy()
            .trim_end_matches(" (deleted)")
            .to_owned(),
    )
}
