//! Tracks one process's identity, whether it is orphaned, and whether the OOM killer ends it.

use std::time::{Duration, Instant};

use super::orphan::{CpuActivity, OrphanDetector};
use crate::capture::{environment, identity};
use crate::host::job_timeout::{self, JobResource};
use crate::host::{JobFiles, KernelLog, MemoryCgroup, process};
use crate::model::{Fact, Identity, ProcessId};

/// A large process takes this long to die.
const OOM_KILL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Lifecycle {
    /// The parent that the collector saw, which may have died before the first sample.
    pub traced_parent: Option<u32>,
    identity: Option<Identity>,
    cgroup: Option<MemoryCgroup>,
    cgroup_kill_time: Option<Instant>,
    orphan: OrphanDetector,
}

impl Lifecycle {
    /// The identity, if it has changed. It is read again when the process first uses a GPU, by
    /// which time the job has usually set its own variables.
    pub fn identify(&mut self, id: ProcessId, is_on_gpu: bool) -> Option<Fact> {
        let pid = id.pid();
        let variables = if is_on_gpu {
            let read = move || environment::current(pid, JobFiles::of(id).as_ref());
            job_timeout::call(pid, JobResource::Process, read).ok().flatten()
        } else {
            environment::initial(pid)
        };
        // An exiting process has no environment.
        let lost_variables = variables.is_none() && self.identity.is_some();
        let identity = identity::read(pid, variables).filter(|_| !lost_variables)?;
        self.cgroup = MemoryCgroup::of(pid).or(self.cgroup.take());
        (self.identity.as_ref() != Some(&identity))
            .then(|| Fact::Identity(Box::new(self.identity.insert(identity).clone())))
    }

    pub fn observe(&mut self, stat: &process::ProcessStat) -> Option<Fact> {
        if self.cgroup.as_mut().is_some_and(MemoryCgroup::has_new_oom_kill) {
            self.cgroup_kill_time = Some(Instant::now());
        }
        // Only a plain fork counts: a container runtime clones siblings, which go on to exec.
        if stat.is_fork && self.traced_parent.is_some_and(|parent| parent != stat.parent) {
            self.orphan.mark_orphan();
        }
        let activity = CpuActivity { time: stat.cpu_time, is_on_cpu: stat.is_on_cpu };
        self.orphan.update(stat.parent, || process::is_adopted(stat), activity, Instant::now())
    }

    /// Whether the OOM killer ended this process, which has exited.
    pub fn oom_kill(&mut self, pid: u32, log: Option<&mut KernelLog>) -> Option<Fact> {
        let was_killed = match log {
            Some(log) => log.take_oom_kill(pid),
            None => {
                self.cgroup.as_mut().is_some_and(MemoryCgroup::has_new_oom_kill)
                    || self.cgroup_kill_time.is_some_and(|time| time.elapsed() < OOM_KILL_TIMEOUT)
            }
        };
        was_killed.then(|| Fact::OomKilled {
            limit: self.cgroup.as_ref().and_then(|cgroup| cgroup.limit),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a process whose parent is this one is an orphan, once the collector names a parent.
    fn is_orphan(traced_parent: u32, is_fork: bool) -> bool {
        let mut stat = process::stat(std::process::id()).unwrap();
        (stat.parent, stat.is_fork) = (stat.id.pid(), is_fork);
        let mut lifecycle = Lifecycle::default();
        assert_eq!(lifecycle.observe(&stat), None);
        lifecycle.traced_parent = Some(traced_parent);
        matches!(lifecycle.observe(&stat), Some(Fact::Orphan { .. }))
    }

    #[test]
    fn a_fork_whose_parent_died_before_the_first_sample_is_an_orphan() {
        let own = std::process::id();
        assert!(is_orphan(own + 1, true));
        assert!(!is_orphan(own, true));
        assert!(!is_orphan(own + 1, false));
    }
}
