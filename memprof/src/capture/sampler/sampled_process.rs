//! The counters of one process. Events get their time from the caller.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::time::ClockId;

use super::lifecycle::Lifecycle;
use super::usage::UsageByGpu;
use crate::capture::Clock;
use crate::capture::pools::{PoolMonitor, PriorActivity};
use crate::host::process;
use crate::model::{Event, Fact, GpuIndex, Level, ProcessId, Sample};

/// An exiting process leaves the GPU's list first. Taking that for zero would erase what it held.
const UNLISTED_TIMEOUT: Duration = Duration::from_secs(2);
/// Reading private bytes walks page tables under the job's lock, so it gets one part in this many.
pub const PRIVATE_BYTES_BACKOFF: u32 = 100;
const MAX_CHEAP_READ_TIME: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SampleReason {
    Periodic,
    /// Its interpreter is about to tear down.
    Ending,
    Exit,
}

pub struct SampledProcess {
    pub id: ProcessId,
    command: Vec<String>,
    /// Its whole life is traced, so the kernel's high-water mark is a peak of the trace.
    is_traced_from_start: bool,
    /// What was sent last, and when the GPU last listed it.
    gpus: BTreeMap<GpuIndex, (Option<u64>, Instant)>,
    host: Option<Sample>,
    /// The value, when it was read, and how long that took.
    private: Option<(Option<u64>, Instant, Duration)>,
    pools: Option<PoolMonitor>,
    pub lifecycle: Lifecycle,
    is_identified: bool,
}

impl SampledProcess {
    pub fn new(id: ProcessId, command: Vec<String>, is_traced_from_start: bool) -> Self {
        Self {
            id,
            command,
            is_traced_from_start,
            gpus: BTreeMap::new(),
            host: None,
            private: None,
            pools: None,
            lifecycle: Lifecycle::default(),
            is_identified: false,
        }
    }

    pub fn is_recorded(&self) -> bool {
        !self.command.is_empty() || self.host.is_some()
    }

    /// Says who it is, if that is news.
    pub fn update_info(&mut self, now: &process::ProcessStat, events: &mut Vec<Event>) {
        let (command, mut facts) = (process::command(self.id.pid()), Vec::new());
        if !command.is_empty() && command != self.command {
            self.command.clone_from(&command);
            facts.push(Fact::Process { parent: Some(now.parent), command });
        }
        if !std::mem::replace(&mut self.is_identified, true) || !facts.is_empty() {
            facts.extend(self.lifecycle.identify(self.id, false));
        }
        facts.extend(self.lifecycle.observe(now));
        events.extend(facts.into_iter().map(|fact| Event::fact(0, self.id, fact)));
    }

    /// `rest` is how many times its cost must pass before the private bytes are read again.
    pub fn sample(
        &mut self,
        usage: &UsageByGpu,
        reason: SampleReason,
        backoff: u32,
        events: &mut Vec<Event>,
    ) {
        let is_periodic = reason == SampleReason::Periodic;
        // While the driver does not answer, the last figure is not passed off as the current one.
        for (&gpu, (sent, _)) in self.gpus.iter_mut().filter(|it| !usage.contains_key(it.0)) {
            let unknown = Event::sample(0, self.id, Sample::Gpu { gpu, used: None });
            events.extend(sent.take().map(|_| unknown));
        }
        for (&gpu, usage) in usage {
            let last = self.gpus.get(&gpu).copied();
            let (used, listed) = match (usage.get(&self.id.pid()), last) {
                (Some(&used), _) => (used, Instant::now()),
                (None, Some((_, listed)))
                    if reason == SampleReason::Ending
                        || (is_periodic && listed.elapsed() > UNLISTED_TIMEOUT) =>
                {
                    (Some(0), listed)
                }
                (None, _) => continue,
            };
            if self.gpus.is_empty() {
                events.extend(
                    self.lifecycle.identify(self.id, true).map(|it| Event::fact(0, self.id, it)),
                );
            }
            self.gpus.insert(gpu, (used, listed));
            if !is_periodic || last.is_none_or(|(sent, _)| sent != used) {
                events.push(Event::sample(0, self.id, Sample::Gpu { gpu, used }));
            }
        }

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

    pub fn poll_pools(&mut self, clock: Clock, is_last: bool, events: &mut Vec<Event>) {
        let is_late = !self.is_traced_from_start && clock.is_younger_than(self.id);
        let mut prior = if is_late { PriorActivity::Untraced } else { PriorActivity::Traced };
        let has_memory = || process::resident_bytes(self.id.pid()).is_some();
        if let Some(old) = self.pools.take_if(|pools| pools.is_outdated() && has_memory()) {
            events.extend(old.has_pools().then(|| Event::fact(0, self.id, Fact::Exec)));
            prior = PriorActivity::Traced;
        }
        let pools =
            self.pools.get_or_insert_with(|| PoolMonitor::new(self.id, Level::Counters, prior));
        if is_last {
            pools.request_table();
        }
        events.extend(pools.poll().into_iter().map(|kind| Event::new(0, self.id, kind)));
    }

    fn private_bytes(&mut self, is_periodic: bool, backoff: u32) -> Option<u64> {
        if let Some((bytes, read, read_time)) = self.private
            && read.elapsed() < read_time * backoff
            && (is_periodic || read_time > MAX_CHEAP_READ_TIME)
        {
            return bytes;
        }
        // Not the time on the wall, which on a busy node is mostly spent waiting.
        let cpu_time =
            || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default();
        let (before, bytes) = (cpu_time(), process::private_bytes(self.id.pid()));
        self.private = Some((bytes, Instant::now(), cpu_time().saturating_sub(before)));
        bytes
    }
}
