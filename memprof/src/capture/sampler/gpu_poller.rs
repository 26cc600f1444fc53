//! Decides which GPUs to ask, and how often. A process list takes a driver lock that jobs need too.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::usage::{Lists, UsageByGpu};
use crate::host::{Gpus, UsageByPid};
use crate::model::{GpuIndex, GpuMemory};

/// How often a GPU with no sampled process has its total read, which is cheap.
const OTHER_TOTAL_INTERVAL: Duration = Duration::from_secs(1);
/// How often it has its processes listed even though its total has not changed.
const OTHER_LIST_INTERVAL: Duration = Duration::from_secs(10);
/// After a round the driver is left alone for this many times as long as the round took.
const BACKOFF: u32 = 19;
/// The ledger expects a sample within two seconds of a driver call.
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// How much a round must find out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Routine,
    /// A process may have started on any GPU.
    Searching,
    /// A caller waits for the sample, so every GPU is listed at once.
    Awaited,
}

/// The two queries, apart from [`Gpus`] so that tests can count them.
pub trait GpuQueries {
    fn memory(&self, gpu: GpuIndex) -> GpuMemory;
    fn usage_by_pid(&mut self, gpu: GpuIndex) -> Result<UsageByPid, String>;
}

impl GpuQueries for Gpus {
    fn memory(&self, gpu: GpuIndex) -> GpuMemory {
        self.memory(gpu)
    }

    fn usage_by_pid(&mut self, gpu: GpuIndex) -> Result<UsageByPid, String> {
        self.usage_by_pid(gpu)
    }
}

#[derive(Default)]
pub struct GpuPoller {
    /// The last list of each GPU whose driver gives one.
    pub usage: UsageByGpu,
    /// The last total of each GPU, and when it was read.
    used: BTreeMap<GpuIndex, (Option<u64>, Instant)>,
    listed: BTreeMap<GpuIndex, Instant>,
    last_cost: Duration,
    paused_until: Option<Instant>,
}

impl GpuPoller {
    pub fn used(&self) -> impl Iterator<Item = (GpuIndex, Option<u64>)> {
        self.used.iter().map(|(&gpu, &(used, _))| (gpu, used))
    }

    /// Reads what is due. `node` has each GPU, and whether it has processes of its own to list.
    pub fn poll(
        &mut self,
        driver: &mut impl GpuQueries,
        node: impl IntoIterator<Item = (GpuIndex, bool)>,
        is_sampled: impl Fn(u32) -> bool,
        urgency: Urgency,
        now: Instant,
    ) -> Lists {
        let mut lists = Lists::new();
        if urgency < Urgency::Awaited && self.paused_until.is_some_and(|until| now < until) {
            return lists;
        }
        let has_sampled = |list: &UsageByPid| list.keys().any(|&pid| is_sampled(pid));
        let is_searching = urgency > Urgency::Routine || !self.usage.values().any(has_sampled);
        for (gpu, has_list) in node {
            let is_watched = self.usage.get(&gpu).is_some_and(has_sampled);
            let last = self.used.get(&gpu).copied();
            let is_recent = last.is_some_and(|(_, read)| now - read < OTHER_TOTAL_INTERVAL);
            if is_recent && !is_watched && !is_searching {
                continue;
            }
            let used = driver.memory(gpu).used;
            self.used.insert(gpu, (used, now));
            let is_unchanged = used.is_some() && last.is_some_and(|(before, _)| before == used);
            let is_stale = self.listed.get(&gpu).is_none_or(|&at| now - at >= OTHER_LIST_INTERVAL);
            if has_list && (is_watched || !is_unchanged || is_stale || urgency == Urgency::Awaited)
            {
                let list = driver.usage_by_pid(gpu);
                match &list {
                    Ok(list) => self.usage.insert(gpu, list.clone()),
                    Err(_) => self.usage.remove(&gpu),
                };
                self.listed.insert(gpu, now);
                lists.insert(gpu, list);
            }
        }
        lists
    }

    /// Takes the time that a round spent in the driver. One slow round may only have been
    /// preempted, so it takes two to slow the polling down.
    pub fn back_off(&mut self, cost: Duration, now: Instant) {
        let usual = cost.min(std::mem::replace(&mut self.last_cost, cost));
        self.paused_until = Some(now + (usual * BACKOFF).min(MAX_PAUSE));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const JOB: u32 = 7;
    const INTERVAL: Duration = Duration::from_millis(100);

    /// Eight GPUs, polled ten times a second, with the job on the first.
    struct Node {
        driver: Driver,
        poller: GpuPoller,
        now: Instant,
    }

    #[derive(Default)]
    struct Driver {
        processes: [UsageByPid; 8],
        totals: Cell<u32>,
        lists: [u32; 8],
    }

    impl GpuQueries for Driver {
        fn memory(&self, gpu: GpuIndex) -> GpuMemory {
            self.totals.set(self.totals.get() + 1);
            let used = self.processes[usize::from(gpu)].values().flatten().sum();
            GpuMemory { used: Some(used), ..GpuMemory::default() }
        }

        fn usage_by_pid(&mut self, gpu: GpuIndex) -> Result<UsageByPid, String> {
            self.lists[usize::from(gpu)] += 1;
            Ok(self.processes[usize::from(gpu)].clone())
        }
    }

    impl Node {
        fn new() -> Self {
            let mut driver = Driver::default();
            driver.processes[0].insert(JOB, Some(100));
            Self { driver, poller: GpuPoller::default(), now: Instant::now() }
        }

        fn run(&mut self, rounds: u32, urgency: Urgency, cost: Duration) {
            for _ in 0..rounds {
                let (node, is_job) = ((0..8).map(|gpu| (gpu, true)), |pid| pid == JOB);
                if !self.poller.poll(&mut self.driver, node, is_job, urgency, self.now).is_empty() {
                    self.poller.back_off(cost, self.now);
                }
                self.now += INTERVAL;
            }
        }
    }

    #[test]
    fn only_the_jobs_gpu_is_listed_in_every_round() {
        let mut node = Node::new();
        node.run(200, Urgency::Routine, Duration::ZERO);
        assert_eq!(node.driver.lists, [200, 2, 2, 2, 2, 2, 2, 2]);
        assert_eq!(node.driver.totals.get(), 200 + 7 * 20);
    }

    #[test]
    fn a_second_gpu_is_found_within_a_second_or_at_once_after_a_driver_call() {
        for (urgency, rounds) in [(Urgency::Routine, 10), (Urgency::Searching, 1)] {
            let mut node = Node::new();
            node.run(1, Urgency::Routine, Duration::ZERO);
            node.driver.processes[5].insert(JOB, Some(30));
            node.run(rounds, urgency, Duration::ZERO);
            assert_eq!(node.poller.usage[&5], UsageByPid::from([(JOB, Some(30))]));
        }
    }

    #[test]
    fn a_slow_driver_is_polled_less_often_unless_a_caller_waits() {
        let cost = Duration::from_millis(25);
        let mut node = Node::new();
        node.run(101, Urgency::Routine, cost);
        assert_eq!(node.driver.lists[0], 1 + 100 / 5);
        node.run(10, Urgency::Awaited, cost);
        assert_eq!(node.driver.lists[0], 21 + 10);
    }
}
