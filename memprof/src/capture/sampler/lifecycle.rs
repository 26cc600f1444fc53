//! What becomes of one process: whose it is, whether its parent dies, and how it ends.

use std::time::{Duration, Instant};

use crate::capture::{environment, identity};
use crate::host::{JobFiles, KernelLog, MemoryCgroup, process};
use crate::model::{Fact, Identity, ProcessId};

/// It is idle if it ran for under a twentieth of a window at least this long.
const IDLE_WINDOW: Duration = Duration::from_millis(300);
const IDLE_CPU_DIVISOR: u32 = 20;
/// A large process takes this long to die.
const OOM_KILL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Lifecycle {
    identity: Option<Identity>,
    group: Option<MemoryCgroup>,
    group_killed: Option<Instant>,
    first_parent: Option<u32>,
    is_orphan: bool,
    is_idle: bool,
    window: Option<(Instant, Duration)>,
    reported_idle: Option<bool>,
}

impl Lifecycle {
    /// It is read again when the process gets to work, by when it has usually set its own variables.
    pub fn identify(&mut self, id: ProcessId, is_on_gpu: bool) -> Option<Fact> {
        let pid = id.pid();
        let variables = if is_on_gpu {
            environment::current(pid, JobFiles::of(id).as_ref())
        } else {
            environment::initial(pid)
        };
        // One that is exiting has none.
        let lost_variables = variables.is_none() && self.identity.is_some();
        let identity = identity::read(pid, variables).filter(|_| !lost_variables)?;
        self.group = MemoryCgroup::of(pid).or(self.group.take());
        (self.identity.as_ref() != Some(&identity))
            .then(|| Fact::Identity(Box::new(self.identity.insert(identity).clone())))
    }

    pub fn observe(&mut self, now: &process::ProcessStat) -> Option<Fact> {
        if self.group.as_mut().is_some_and(MemoryCgroup::has_new_oom_kill) {
            self.group_killed = Some(Instant::now());
        }
        self.is_orphan |= match self.first_parent.replace(now.parent) {
            Some(parent) => parent != now.parent,
            None => process::is_adopted(now),
        };
        match self.window {
            Some((start, _)) if start.elapsed() < IDLE_WINDOW => {}
            window => {
                self.is_idle = window.map_or(!now.is_on_cpu, |(start, before)| {
                    now.cpu_time.saturating_sub(before) * IDLE_CPU_DIVISOR < start.elapsed()
                });
                self.window = Some((Instant::now(), now.cpu_time));
            }
        }
        let is_idle = self.is_idle;
        (self.is_orphan && self.reported_idle.replace(is_idle) != Some(is_idle))
            .then_some(Fact::Orphan { is_idle })
    }

    /// For a process that has exited.
    pub fn oom_kill(&mut self, pid: u32, log: Option<&mut KernelLog>) -> Option<Fact> {
        let was_killed = match log {
            Some(log) => log.take_oom_kill(pid),
            None => {
                self.group.as_mut().is_some_and(MemoryCgroup::has_new_oom_kill)
                    || self.group_killed.is_some_and(|time| time.elapsed() < OOM_KILL_TIMEOUT)
            }
        };
        was_killed
            .then(|| Fact::OomKilled { limit: self.group.as_ref().and_then(|group| group.limit) })
    }
}
