//! Samples the counters of one process. The caller timestamps the events.

use std::time::{Duration, Instant};

use nix::time::ClockId;

use super::gpu_usage::{GpuUsageTracker, SampleReason};
use super::lifecycle::Lifecycle;
use super::usage::UsageByGpu;
use crate::capture::Clock;
use crate::capture::pools::{PoolMonitor, PriorActivity};
use crate::host::job_timeout::{self, JobResource};
use crate::host::{ExitWatch, process};
use crate::model::{Event, Fact, Level, ProcessId, Sample};

/// Reading private bytes walks page tables under the job's lock, so the next read waits this many
/// times as long as the last one took.
pub const PRIVATE_BYTES_BACKOFF: u32 = 100;
const MAX_CHEAP_READ_TIME: Duration = Duration::from_millis(50);

pub struct SampledProcess {
    pub id: ProcessId,
    command: Vec<String>,
    /// If so, the kernel's high-water mark of resident bytes is a peak of the trace.
    is_traced_from_start: bool,
    gpus: GpuUsageTracker,
    host: Option<Sample>,
    /// The private bytes, when they were read, and how long that took.
    private: Option<(Option<u64>, Instant, Duration)>,
    pools: Option<PoolMonitor>,
    /// The collector has read the pools so far.
    are_pools_inherited: bool,
    /// The collector reads them now, though it has no eBPF.
    pub is_hooked: bool,
    pub exit: ExitWatch,
    pub lifecycle: Lifecycle,
    is_identified: bool,
}

impl SampledProcess {
    pub fn new(id: ProcessId, command: Vec<String>, is_traced_from_start: bool) -> Self {
        Self {
            id,
            command,
            is_traced_from_start,
            gpus: GpuUsageTracker::default(),
            host: None,
            private: None,
            pools: None,
            are_pools_inherited: false,
            is_hooked: false,
            exit: ExitWatch::new(id),
            lifecycle: Lifecycle::default(),
            is_identified: false,
        }
    }

    pub fn is_recorded(&self) -> bool {
        !self.command.is_empty() || self.host.is_some()
    }

    /// Emits the process's command, identity and orphan state, where they have changed.
    pub fn update_info(&mut self, stat: &process::ProcessStat, events: &mut Vec<Event>) {
        let (command, mut facts) = (process::command(self.id.pid()), Vec::new());
        if !command.is_empty() && command != self.command {
            self.command.clone_from(&command);
            facts.push(Fact::Process { parent: Some(stat.parent), command });
        }
        if !std::mem::replace(&mut self.is_identified, true) || !facts.is_empty() {
            facts.extend(self.lifecycle.identify(self.id, false));
        }
        facts.extend(self.lifecycle.observe(stat));
        events.extend(facts.into_iter().map(|fact| Event::fact(0, self.id, fact)));
    }

    /// `backoff` is how many times their read time must pass before private bytes are read again.
    pub fn sample(
        &mut self,
        usage: &UsageByGpu,
        reason: SampleReason,
        backoff: u32,
        events: &mut Vec<Event>,
    ) {
        let is_periodic = reason == SampleReason::Periodic;
        let was_on_gpu = self.gpus.was_ever_listed();
        let on_gpus = self.gpus.update(self.id.pid(), usage, reason, Instant::now());
        if !was_on_gpu && self.gpus.was_ever_listed() {
            let identity = self.lifecycle.identify(self.id, true);
            events.extend(identity.map(|it| Event::fact(0, self.id, it)));
        }
        events.extend(on_gpus.into_iter().map(|sample| Event::sample(0, self.id, sample)));

        let Some((resident, peak)) = process::resident_bytes(self.id.pid()) else { return };
        let sample = Sample::Host {
            resident,
            private: self.private_bytes(is_periodic, backoff),
            peak: self.is_traced_from_start.then_some(peak),
        };
        if self.host.replace(sample) != Some(sample) || !is_periodic {
            events.push(Event::sample(0, self.id, sample));
        }
    }

    /// The pools pass from the collector to the sampler, or back.
    pub fn hand_over_pools(&mut self) {
        (self.pools, self.are_pools_inherited, self.is_hooked) = (None, true, false);
    }

    pub fn set_hooked(&mut self, is_hooked: bool) {
        (self.pools, self.is_hooked) = (None, is_hooked);
    }

    pub fn poll_pools(&mut self, clock: Clock, is_last: bool, events: &mut Vec<Event>) {
        let id = self.id;
        let is_late =
            self.are_pools_inherited || !self.is_traced_from_start && clock.is_younger_than(id);
        let prior = if is_late { PriorActivity::Untraced } else { PriorActivity::Traced };
        let pools = self.pools.get_or_insert_with(|| PoolMonitor::new(id, Level::Counters, prior));
        let poll = |pools: &mut PoolMonitor, events: &mut Vec<Event>| {
            if is_last {
                pools.request_table();
            }
            events.extend(pools.poll().into_iter().map(|kind| Event::new(0, id, kind)));
        };
        poll(pools, events);
        if pools.is_outdated() && process::resident_bytes(id.pid()).is_some() {
            events.extend(pools.has_pools().then(|| Event::fact(0, id, Fact::Exec)));
            *pools = PoolMonitor::new(id, Level::Counters, PriorActivity::Traced);
            poll(pools, events);
        }
    }

    fn private_bytes(&mut self, is_periodic: bool, backoff: u32) -> Option<u64> {
        if let Some((bytes, read, read_time)) = self.private
            && read.elapsed() < read_time * backoff
            && (is_periodic || read_time > MAX_CHEAP_READ_TIME)
        {
            return bytes;
        }
        let pid = self.id.pid();
        let (bytes, cpu_time) = with_cpu_time(pid, move || process::private_bytes(pid))?;
        self.private = Some((bytes, Instant::now(), cpu_time));
        bytes
    }
}

/// Reads from a job, and measures that on the thread that does it. On a busy node, wall-clock time
/// would be mostly waiting.
fn with_cpu_time<T: Send + 'static>(
    pid: u32,
    read: impl FnOnce() -> T + Send + 'static,
) -> Option<(T, Duration)> {
    let timed = move || {
        let (before, result) = (thread_cpu_time(), read());
        (result, thread_cpu_time().saturating_sub(before))
    };
    job_timeout::call(pid, JobResource::Process, timed).ok()
}

fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cost_of_a_read_includes_what_it_does_under_a_timeout() {
        const COST: Duration = Duration::from_millis(5);
        let work = || {
            let end = thread_cpu_time() + COST;
            while thread_cpu_time() < end {}
        };
        job_timeout::enable(|| {});
        let read = move || job_timeout::call(1, JobResource::Process, work);
        assert!(with_cpu_time(1, read).unwrap().1 >= COST);
    }
}
