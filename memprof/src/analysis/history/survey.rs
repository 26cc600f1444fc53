//! The first pass: where each process's peaks, steps and OOMs lie among its events.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::position::{Position, Stretch, Turn};
use super::sightings::Sightings;
use crate::ledger::{Downsampler, Ledger, Mergeable, Process};
use crate::model::{Device, Event, EventKind, Extension, Nanos, ProcessId, Sample};

/// Intervals start at 2^10 ns, about a microsecond.
pub(super) const MIN_INTERVAL_LOG2: u32 = 10;
const MAX_TURNS: usize = 16_384;
const MAX_FAILURES: usize = 256;

pub(in crate::analysis) struct Survey {
    pub(super) stretch: Stretch,
    pub(super) processes: FxHashMap<ProcessId, ProcessSurvey>,
}

#[derive(Default)]
pub(super) struct ProcessSurvey {
    position: Position,
    /// The ordinals of the last event before the stretch, and of the last in it.
    pub before: u64,
    pub last: u64,
    pub steps: Turns,
    pub passes: Turns,
    /// The latest failed requests.
    pub failures: VecDeque<Position>,
    oom_count: u64,
    /// The highest allocated total in each interval.
    pub peaks: BTreeMap<Device, Downsampler<Peak>>,
    /// The highest sample in each interval that has any event.
    pub activity: Downsampler<Peak>,
    pub sightings: BTreeMap<Device, Sightings>,
}

#[derive(Clone, Copy)]
pub(super) struct Peak {
    pub at: Position,
    pub bytes: u64,
}

/// Where the turns of a loop began. A long run keeps every second one, then every fourth, and so on.
#[derive(Default)]
pub(super) struct Turns {
    pub starts: Vec<(u32, Position)>,
    current: u32,
    stride_log2: u32,
}

impl Mergeable for Peak {
    const MAX_POINTS: usize = 1024;

    fn bucket(&self, level: u32) -> u64 {
        self.at.time >> (MIN_INTERVAL_LOG2 + level)
    }

    #[inline]
    fn merge(&mut self, later: Self) {
        if later.bytes > self.bytes {
            *self = later;
        }
    }
}

impl Survey {
    pub fn new(stretch: Stretch) -> Self {
        Self { stretch, processes: FxHashMap::default() }
    }

    /// Call this after `ledger` has applied `event`.
    pub fn observe(&mut self, event: &Event, ledger: &Ledger) {
        let Some(process) = ledger.process(event.process) else { return };
        let survey = self.processes.entry(event.process).or_default();
        let counts = survey.position.advance(event);
        if let Some(Extension::Heap(walk)) = event.as_fact().and_then(Extension::of) {
            for heap in &walk.devices {
                let Some(account) = process.accounts().get(&heap.device) else { continue };
                let sightings = survey.sightings.entry(heap.device).or_default();
                sightings.add(&walk, heap, &account.pool.tensors, &ledger.stacks);
            }
        }
        let at = survey.position;
        if at.time > *self.stretch.end() {
            return;
        }
        let is_inside = at.time >= *self.stretch.start();
        survey.last = at.ordinal;
        survey.steps.observe(Turn::Step.of(process), at, is_inside);
        survey.passes.observe(Turn::Pass.of(process), at, is_inside);
        if !is_inside {
            (survey.before, survey.oom_count) = (at.ordinal, process.oom_count());
        } else if counts {
            survey.observe_change(event, process);
        }
    }
}

impl ProcessSurvey {
    fn observe_change(&mut self, event: &Event, process: &Process) {
        let at = self.position;
        let known = std::mem::replace(&mut self.oom_count, process.oom_count());
        if self.oom_count > known || event.kind.is_out_of_memory() {
            if self.failures.len() == MAX_FAILURES {
                self.failures.pop_front();
            }
            self.failures.push_back(at);
        }
        let sampled = match event.kind {
            EventKind::Sample(Sample::Gpu { used: Some(used), .. }) => used,
            _ => 0,
        };
        self.activity.push(Peak { at, bytes: sampled });
        for (&device, account) in process.accounts() {
            let counter =
                if account.pool.is_known() { &account.pool.allocated } else { &account.driver };
            if let Some(bytes) = counter.bytes.highest_at_last_set() {
                self.peaks.entry(device).or_default().push(Peak { at, bytes });
            }
        }
    }

    /// The failed request that is nearest to `time`.
    pub fn failure_at(&self, time: Nanos) -> Option<Position> {
        self.failures.iter().min_by_key(|it| it.time.abs_diff(time)).copied()
    }
}

impl Turns {
    #[inline]
    fn observe(&mut self, number: u32, at: Position, is_inside: bool) {
        let is_new = std::mem::replace(&mut self.current, number) != number;
        if !is_new || !is_inside || number.trailing_zeros() < self.stride_log2 {
            return;
        }
        self.starts.push((number, at));
        if self.starts.len() > MAX_TURNS {
            self.stride_log2 += 1;
            self.starts.retain(|it| it.0.trailing_zeros() >= self.stride_log2);
        }
    }
}
