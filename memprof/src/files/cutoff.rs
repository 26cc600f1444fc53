//! Ends a trace just after a moment, as if the recording had been closed then.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::export::Sink;
use crate::model::{Event, Extension, Fact, Gap, Nanos, ProcessId, WalkReason};

const MAX_WALK_DELAY: Nanos = 1_000_000_000;

pub(super) struct Cutoff {
    time: Nanos,
    /// The processes that have had a later event. A few of their next may be stamped earlier, as on
    /// two CPUs, and would make no sense without it.
    ended: FxHashSet<ProcessId>,
    /// Later definitions, which a process that has not ended may still need.
    definitions: Vec<Event>,
    /// When each process last ran out of memory, unless it does so again later.
    ooms: FxHashMap<ProcessId, Nanos>,
    pub has_cut: bool,
}

impl Cutoff {
    pub fn new(time: Nanos) -> Self {
        let (ended, definitions, ooms, has_cut) = Default::default();
        Self { time, ended, definitions, ooms, has_cut }
    }

    pub fn pass(&mut self, event: &Event, sink: &mut Sink) {
        let is_late = event.time > self.time;
        self.has_cut |= is_late;
        if !is_late && !self.ended.contains(&event.process) {
            self.definitions.drain(..).for_each(|it| sink(&it));
            self.ooms.extend(event.kind.is_out_of_memory().then_some((event.process, event.time)));
            return sink(event);
        }
        let time = self.time;
        let moved = || Event { time, ..event.clone() };
        if event.process != ProcessId::NODE {
            self.ended.insert(event.process);
            if event.kind.is_out_of_memory() {
                self.ooms.remove(&event.process);
            } else if self.is_walk_of_the_past(event) {
                sink(&moved());
            }
            return;
        }
        match event.as_fact() {
            Some(fact) if is_about_file(fact) => sink(&moved()),
            Some(fact) if is_definition(fact) => self.definitions.push(moved()),
            _ => {}
        }
    }

    /// A heap walk is recorded when it ends, and an OOM's own begins just after the OOM.
    fn is_walk_of_the_past(&mut self, event: &Event) -> bool {
        let Some(Extension::Heap(walk)) = event.as_fact().and_then(Extension::of) else {
            return false;
        };
        let oom =
            self.ooms.remove(&event.process).filter(|_| walk.reason == WalkReason::OutOfMemory);
        walk.started <= self.time
            || oom.is_some_and(|it| walk.started.saturating_sub(it) <= MAX_WALK_DELAY)
    }
}

fn is_about_file(fact: &Fact) -> bool {
    match fact {
        Fact::Note { text } => Gap::of(text) == Some(Gap::Damage),
        _ => *fact == Fact::Closed,
    }
}

fn is_definition(fact: &Fact) -> bool {
    matches!(
        fact,
        Fact::Frame { .. } | Fact::Stack { .. } | Fact::Range { .. } | Fact::Function { .. }
    ) || matches!(Extension::of(fact), Some(Extension::ModuleCall { .. }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{Detail, Summary};
    use crate::ledger::Ledger;
    use crate::model::{EventKind, Level};
    use crate::testing::heap::Walk;
    use crate::testing::scenarios::out_of_memory_job;
    use crate::testing::{GIB, MIB, SECOND, Trace};

    fn cut(events: &[Event], time: Nanos) -> Summary {
        let (mut cutoff, mut ledger) = (Cutoff::new(time), Ledger::default());
        events.iter().for_each(|event| cutoff.pass(event, &mut |it| ledger.apply(it)));
        Summary::of(None, &ledger, Detail::default())
    }

    fn allocated(summary: &Summary, process: usize) -> Option<u64> {
        summary.processes[process].devices[0].allocated_bytes
    }

    #[test]
    fn the_moments_own_events_count_and_later_ones_do_not() {
        let events = out_of_memory_job().events();
        let [before, at, failure] =
            [3 * SECOND - 1, 3 * SECOND, 5 * SECOND].map(|time| cut(&events, time));

        assert_eq!([allocated(&before, 0), allocated(&at, 0)], [Some(3 * GIB), Some(5 * GIB)]);
        assert!(at.findings.iter().all(|it| it.post_mortem.is_none()));
        assert_eq!(failure.findings[0].seconds(), 5.0);
        assert_eq!((at.recordings[0].duration_seconds, at.recordings[0].closed), (3.0, true));
    }

    #[test]
    fn an_oom_comes_with_its_own_heap_walk_and_not_a_later_ones() {
        let mut trace = Trace::new(Level::Tensor, 1, GIB);
        let block = trace.spawn(1, "a").load_torch().alloc(MIB);
        for name in ["first", "second"] {
            trace.advance(SECOND).oom(2 * GIB).advance(SECOND / 100);
            let walk = Walk::new(&trace, WalkReason::OutOfMemory).holder(name, &[(block, MIB)]);
            walk.add_to(trace.advance(SECOND / 2));
        }
        let walks = |time| {
            let (mut cutoff, mut ledger) = (Cutoff::new(time), Ledger::default());
            trace.events().iter().for_each(|event| cutoff.pass(event, &mut |it| ledger.apply(it)));
            ledger.processes()[0].heap.walks.len()
        };

        assert_eq!([SECOND - 1, SECOND, 2 * SECOND].map(walks), [0, 1, 1]);
    }

    #[test]
    fn a_process_ends_at_its_own_first_later_event() {
        let mut trace = Trace::new(Level::Tensor, 1, GIB);
        trace.spawn(1, "a").load_torch().alloc(MIB);
        trace.spawn(2, "b").load_torch();
        let block = trace.select(1).advance(2 * SECOND).alloc(2 * MIB);
        trace.free(block).select(2).at(&[("b.py", 7, "f")]).alloc(4 * MIB);
        let mut events = trace.events();
        // The free and the other process's allocation are stamped early.
        let is_early =
            |it: &&mut Event| matches!(it.kind, EventKind::Free { .. }) || it.process.pid() == 2;
        events.iter_mut().filter(is_early).for_each(|it| it.time = it.time.min(SECOND));
        let summary = cut(&events, SECOND);

        assert_eq!(summary.processes[0].devices[0].frees, Some(0));
        assert_eq!([allocated(&summary, 0), allocated(&summary, 1)], [Some(MIB), Some(4 * MIB)]);
        assert_eq!(summary.processes[1].sites[0].frame.line, Some(7));
    }
}
