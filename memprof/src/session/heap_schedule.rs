//! Decides when a live trace walks a heap. The collector adds the walks at an OOM and at an exit.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::config::HeapPolicy;
use crate::analysis;
use crate::capture::{Target, WalkRequest, WalkScope};
use crate::ledger::{Ledger, Process};
use crate::model::{Device, Level, Library, Nanos, ProcessId, WalkReason};

const SECOND: Nanos = 1_000_000_000;
/// A process that is first seen within this time was there when the trace attached.
const ATTACH_WINDOW: Nanos = 2 * SECOND;
/// After this many passes or its first optimizer step, a job's model and state exist.
const MIN_LOOP_PASSES: u32 = 3;
/// A peak that has grown by half since may have another model in it.
const MIN_LOOP_WALK_GAP: Nanos = SECOND / 2;
const MIN_OOM_WALK_GAP: Nanos = 60 * SECOND;
/// The second walk of growth waits this long, and then for more growth.
const MIN_GROWTH_WALK_GAP: Nanos = SECOND;
const TRACE_COOLDOWN: Duration = Duration::from_secs(600);
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// The time between searches for growth, in a trace and in an agent.
const GROWTH_CHECK_INTERVALS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(4)];
/// Those searches take at most this small a share of the time.
const GROWTH_CHECK_BACKOFF: u32 = 200;

pub struct HeapSchedule {
    policy: HeapPolicy,
    target: Target,
    processes: BTreeMap<ProcessId, Walked>,
    requested: Vec<ProcessId>,
    awaited: Option<WalkRequest>,
    /// Whether the collector walks at an OOM even if the policy has no walks.
    pub walks_at_ooms: bool,
    next_check: Instant,
    next_growth_check: Instant,
}

#[derive(Default)]
struct Walked {
    at_start: bool,
    first_allocated: Option<Nanos>,
    /// The time of the last walk of the loop, and the peak then.
    in_loop: Option<(Nanos, u64)>,
    /// When growth was last investigated, and its bytes then if the second walk is yet to come.
    growth: Option<(Nanos, Option<u64>)>,
    ooms: u64,
    last_oom: Option<Nanos>,
}

impl HeapSchedule {
    pub fn new(policy: HeapPolicy, target: Target) -> Self {
        let (now, processes) = (Instant::now(), BTreeMap::new());
        Self {
            policy,
            target,
            processes,
            requested: Vec::new(),
            awaited: None,
            walks_at_ooms: false,
            next_check: now,
            next_growth_check: now,
        }
    }

    /// `None` if there are no walks.
    pub fn scope(&self) -> Option<WalkScope> {
        match self.policy {
            HeapPolicy::Never => self.walks_at_ooms.then_some(WalkScope::Whole),
            HeapPolicy::Agent { .. } => Some(WalkScope::Modest),
            HeapPolicy::Trace | HeapPolicy::OnDemand => Some(WalkScope::Whole),
        }
    }

    /// Makes a walk of `process` due.
    pub fn request(&mut self, process: ProcessId) {
        self.requested.push(process);
    }

    /// Makes a walk due at once and under any policy, for a job that waits for it.
    pub fn request_now(&mut self, process: ProcessId, reason: WalkReason) {
        self.awaited = Some(WalkRequest { process, reason, scope: WalkScope::Whole });
    }

    pub fn due(&mut self, ledger: &Ledger, now: Instant) -> Vec<WalkRequest> {
        if let Some(request) = self.awaited.take() {
            return vec![request];
        }
        let is_due = self.policy != HeapPolicy::Never && now >= self.next_check;
        let Some(scope) = self.scope().filter(|_| is_due) else { return Vec::new() };
        self.next_check = now + MIN_CHECK_INTERVAL;
        self.processes.retain(|&id, _| ledger.process(id).is_some_and(|it| it.exited.is_none()));
        let checks_growth = now >= self.next_growth_check;
        let (mut due, start) = (
            Vec::from_iter(self.requested.drain(..).map(|it| (it, WalkReason::Request))),
            Instant::now(),
        );
        for process in self.candidates(ledger) {
            due.extend(
                self.reason(ledger, process, checks_growth).map(|reason| (process.id, reason)),
            );
        }
        if checks_growth {
            let interval = GROWTH_CHECK_INTERVALS[usize::from(scope == WalkScope::Modest)];
            self.next_growth_check = now + interval.max(start.elapsed() * GROWTH_CHECK_BACKOFF);
        }
        let requests = |(process, reason)| {
            let whole = WalkRequest { process, reason, scope };
            // A short job may drop its model before a whole walk ends.
            let has_quick = matches!(reason, WalkReason::Loop | WalkReason::Growth)
                && (ledger.level(), scope) == (Level::Tensor, WalkScope::Whole);
            has_quick
                .then_some(WalkRequest { scope: WalkScope::Quick, ..whole })
                .into_iter()
                .chain([whole])
        };
        due.into_iter().flat_map(requests).collect()
    }

    /// The walks at the end of a trace whose processes go on.
    pub fn at_the_end(&self, ledger: &Ledger) -> Vec<WalkRequest> {
        let processes = self
            .candidates(ledger)
            .into_iter()
            .filter(|_| self.policy == HeapPolicy::Trace && !self.is_launched());
        processes
            .map(|it| WalkRequest {
                process: it.id,
                reason: WalkReason::End,
                scope: WalkScope::Whole,
            })
            .collect()
    }

    fn is_launched(&self) -> bool {
        matches!(self.target, Target::Command { .. })
    }

    /// The running processes that may have tensors of their own, which leaves out data loaders.
    fn candidates<'a>(&self, ledger: &'a Ledger) -> Vec<&'a Process> {
        let is_candidate = |process: &&Process| {
            let is_on_gpu = process.framework == Some(Library::Torch)
                && (!process.usage.gpus.is_empty()
                    || process.accounts().keys().any(|&it| it != Device::Cpu));
            process.end().is_none()
                && (is_on_gpu
                    || process.training.passes > 0
                    || self.target.roots().contains(&process.id))
        };
        ledger.processes().iter().filter(is_candidate).collect()
    }

    fn reason(
        &mut self,
        ledger: &Ledger,
        process: &Process,
        checks_growth: bool,
    ) -> Option<WalkReason> {
        let (now, is_trace, is_launched) =
            (ledger.duration, self.policy == HeapPolicy::Trace, self.is_launched());
        let cooldown = if let HeapPolicy::Agent { cooldown } = self.policy {
            cooldown
        } else {
            TRACE_COOLDOWN
        };
        let walked = self.processes.entry(process.id).or_default();
        let since = |time: Nanos| now.saturating_sub(time);

        let has_new_oom =
            std::mem::replace(&mut walked.ooms, process.incidents.count) < walked.ooms;
        if has_new_oom
            && ledger.level() == Level::Counters
            && walked.last_oom.is_none_or(|it| since(it) >= MIN_OOM_WALK_GAP)
        {
            walked.last_oom = Some(now);
            return Some(WalkReason::OutOfMemory);
        }
        let is_attached = is_trace && !is_launched && process.first_seen <= ATTACH_WINDOW;
        if is_attached && !std::mem::replace(&mut walked.at_start, true) {
            return Some(WalkReason::Start);
        }
        let peak = process
            .accounts()
            .values()
            .filter_map(|it| it.pool.allocated.bytes.peak())
            .max()
            .unwrap_or(0);
        // Only level `tensor` sees a loop, so below it a launched job is given a moment to reach one.
        let is_in_loop = match ledger.level() {
            Level::Tensor => {
                process.training.step >= 2 || process.training.passes >= MIN_LOOP_PASSES
            }
            _ => {
                is_launched
                    && peak > 0
                    && since(*walked.first_allocated.get_or_insert(now)) >= SECOND
            }
        };
        let is_new = |(time, before): (Nanos, u64)| {
            since(time) >= MIN_LOOP_WALK_GAP && peak / 3 > before / 2
        };
        if is_trace && is_in_loop && walked.in_loop.is_none_or(is_new) {
            walked.in_loop = Some((now, peak));
            return Some(WalkReason::Loop);
        }
        let is_rested =
            walked.growth.is_none_or(|(time, _)| u128::from(since(time)) >= cooldown.as_nanos());
        let first = walked.growth.and_then(|(time, bytes)| Some((time, bytes?)));
        let bytes = (checks_growth && (is_rested || first.is_some()))
            .then(|| analysis::growth_bytes(ledger, process))??;
        walked.growth = match first {
            Some((time, before)) if since(time) >= MIN_GROWTH_WALK_GAP && bytes > before => {
                Some((time, None))
            }
            None => Some((now, Some(bytes))),
            Some(_) => return None,
        };
        Some(WalkReason::Growth)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{GIB, MIB, Trace};

    /// The reason and the second of each walk of a job that leaks for a minute.
    fn walks(policy: HeapPolicy, target: impl Fn(ProcessId) -> Target) -> Vec<(WalkReason, u64)> {
        let mut trace = Trace::new(Level::Counters, 1, 8 * GIB);
        let id = trace.spawn(100, "python serve.py").load_torch().process_id();
        let (mut schedule, start, mut walks) =
            (HeapSchedule::new(policy, target(id)), Instant::now(), Vec::new());
        for second in 0..60 {
            trace.alloc(20 * MIB);
            let ledger = trace.sample().ledger();
            // The checks back off by how long they take, which must not matter here.
            let due = schedule.due(&ledger, start + Duration::from_secs(3600 * (second + 1)));
            walks.extend(due.into_iter().map(|it| (it.reason, second)));
            trace.advance(SECOND);
        }
        walks.extend(schedule.at_the_end(&trace.ledger()).into_iter().map(|it| (it.reason, 60)));
        walks
    }

    #[test]
    fn a_trace_walks_at_both_ends_and_twice_for_growth() {
        use WalkReason::{End, Growth, Loop, Start};
        let attached = |id| Target::Processes { roots: vec![id], children: true };
        let reasons =
            |walks: Vec<(WalkReason, u64)>| walks.into_iter().map(|it| it.0).collect::<Vec<_>>();
        assert_eq!(reasons(walks(HeapPolicy::Trace, attached)), [Start, Growth, Growth, End]);
        let launched = |process| Target::Command { process, hold: true };
        let mut launched = reasons(walks(HeapPolicy::Trace, launched));
        assert_eq!(launched[0], Loop);
        launched.retain(|&it| it != Loop);
        assert_eq!(launched, [Growth, Growth]);
        assert_eq!(walks(HeapPolicy::Never, attached), []);
    }

    #[test]
    fn a_quick_walk_precedes_the_whole_one_of_a_traced_loop() {
        let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
        let process = trace.spawn(100, "python train.py").load_torch().process_id();
        trace.alloc(20 * MIB);
        for _ in 0..3 {
            trace.backward(|_| ()).optimizer_step(|_| ());
        }
        let due = HeapSchedule::new(HeapPolicy::Trace, Target::Command { process, hold: true })
            .due(&trace.ledger(), Instant::now());
        let scopes: Vec<_> = due.into_iter().map(|it| it.scope).collect();
        assert_eq!(scopes, [WalkScope::Quick, WalkScope::Whole]);
    }

    #[test]
    fn an_agent_looks_into_growth_once_in_each_cooldown() {
        let policy = HeapPolicy::Agent { cooldown: Duration::from_secs(30) };
        let seconds: Vec<_> = walks(policy, |_| Target::Node).into_iter().map(|it| it.1).collect();
        assert_eq!(seconds.iter().map(|it| it - seconds[0]).collect::<Vec<_>>(), [0, 1, 30, 31]);
    }
}
