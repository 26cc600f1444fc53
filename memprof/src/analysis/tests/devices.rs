use proptest::prelude::*;

use super::*;
use crate::analysis::device_view;
use crate::analysis::{Detail, DeviceSummary, Summary};
use crate::ledger::Ledger;
use crate::model::arbitrary;
use crate::testing::NCCL;

fn gpu(trace: &Trace) -> DeviceSummary {
    trace.summary().processes.remove(0).devices.remove(0)
}

fn peaks(device: &DeviceSummary) -> [Option<u64>; 3] {
    [device.peak_allocated_bytes, device.peak_reserved_bytes, device.peak_used_bytes]
        .map(|bytes| bytes.map(mib))
}

#[test]
fn every_level_gives_a_pytorch_job_the_same_totals() {
    for level in Level::ALL {
        let mut trace = torch_job(level);
        trace.alloc(GIB);
        let device = gpu(trace.sample().advance(SECOND).temporary(2 * GIB).sample());

        assert_eq!(peaks(&device), [3072, 3072, 3372].map(Some), "{level}");
        assert_eq!(device.allocated_bytes, Some(GIB), "{level}");
        assert_eq!((device.allocations, device.frees), (Some(2), Some(1)), "{level}");
        assert_eq!(device.allocated_from, Some("framework"), "{level}");
    }
}

#[test]
fn without_a_framework_allocated_is_the_driver_calls_or_else_unknown() {
    let [traced, sampled] = [Level::Driver, Level::Counters].map(|level| {
        let mut trace = Trace::new(level, 1, 8 * GIB);
        trace.spawn(1, "app").load_cuda().driver_alloc(NCCL, GIB);
        gpu(trace.sample())
    });

    assert_eq!(peaks(&traced), [Some(1024), None, Some(1324)]);
    assert_eq!(traced.allocated_from, Some("driver"));
    assert_eq!(peaks(&sampled), [None, None, Some(1324)]);
    assert_eq!(Vec::from_iter(sampled.unknown.into_keys()), ["allocated", "reserved"]);
}

#[test]
fn peak_used_includes_a_spike_between_two_samples() {
    let mut trace = torch_job(Level::Tensor);
    trace.open_context().sample().advance(SECOND).temporary(2 * GIB).empty_cache();
    let summary = trace.advance(SECOND).sample().summary();

    assert_eq!(summary.processes[0].devices[0].peak_used_bytes, Some(2 * GIB));
    assert_eq!(summary.recordings[0].devices[0].peak_used_bytes, Some(2 * GIB));
}

#[test]
fn the_average_is_weighted_by_time() {
    let mut trace = torch_job(Level::Tensor);
    trace.alloc(GIB);
    trace.advance(3 * SECOND).alloc(4 * GIB);
    assert_eq!(gpu(trace.advance(SECOND).close()).average_allocated_bytes, Some(2 * GIB));
}

proptest! {
    #![proptest_config(crate::seeded(128))]

    /// A recording may hold any events, and any may be missing.
    #[test]
    fn any_events_give_a_summary_in_which_every_null_has_a_reason(events in arbitrary::events(300)) {
        let detail = Detail { blocks: true, timeline_points: Some(7), ..Detail::default() };
        let summary = Summary::of(None, &Ledger::from_iter(&events), detail);

        for device in summary.processes.iter().flat_map(|process| &process.devices) {
            for (name, last, peak) in [
                ("allocated", device.allocated_bytes, device.peak_allocated_bytes),
                ("reserved", device.reserved_bytes, device.peak_reserved_bytes),
                ("used", device.used_bytes, device.peak_used_bytes),
            ] {
                prop_assert!(last <= peak);
                prop_assert_eq!(last.is_none(), device.unknown.contains_key(name));
            }
        }
    }
}

#[test]
fn no_allocation_means_zero_only_in_a_trace_without_a_gap() {
    let mut trace = Trace::new(Level::Driver, 1, 8 * GIB);
    trace.spawn(1, "app").load_cuda().open_context().sample();
    let allocated = |trace: &Trace| {
        let device = trace.summary().processes.remove(0).devices.remove(0);
        (
            device.allocated_bytes,
            device.unknown.get("allocated").is_some_and(|it| it.contains("gap")),
        )
    };
    assert_eq!(allocated(&trace), (Some(0), false));
    assert_eq!(
        allocated(trace.node_event(crate::model::Gap::CollectorDied.note("."))),
        (None, true)
    );
}

#[test]
fn an_unreadable_allocator_gives_its_own_cause() {
    use crate::model::{Extension, Fact, Library, PoolReadError, ReadFailure};
    let mut trace = torch_job(Level::Counters);
    let (framework, obstacle) = (Some(Library::Torch), Some(PoolReadError::NotFound));
    trace.open_context().sample_gpus().event(Fact::Allocator {
        framework,
        obstacle,
        may_be_copy: false,
    });
    trace.event(Fact::from(Extension::AllocatorUnreadable(ReadFailure::SymbolsMissing)));
    let reason = trace.summary().processes[0].devices[0].unknown["allocated"];
    assert!(reason.contains("lacks the allocator's symbols"), "{reason}");
}

#[test]
fn a_process_that_dies_between_polls_is_not_blamed_on_a_new_layout() {
    use crate::model::{Fact, Library, PoolReadError};
    let reason = |time_on_gpu| {
        let (framework, obstacle) = (Some(Library::Torch), Some(PoolReadError::NotFound));
        let mut trace = torch_job(Level::Counters);
        trace.event(Fact::Allocator { framework, obstacle, may_be_copy: false });
        trace.open_context().sample_gpus().advance(time_on_gpu).exit();
        trace.summary().processes[0].devices[0].unknown["allocated"]
    };
    assert_eq!(reason(SECOND / 10), "the process ended before its allocator was read");
    assert!(reason(60 * SECOND).contains("in a new way"));
}

#[test]
fn a_job_that_fails_in_the_trainers_first_forward_pass_trains_without_a_heap_walk() {
    let trains = |function| {
        let trainer = ("/venv/site-packages/transformers/trainer.py", 1, function);
        let ledger = torch_job(Level::Tensor).at(&[trainer]).oom(100 * GIB).ledger();
        device_view::device_views(&ledger, &ledger.processes()[0]).any(|it| it.trains())
    };
    assert_eq!(["training_step", "evaluation_loop"].map(trains), [true, false]);
}
