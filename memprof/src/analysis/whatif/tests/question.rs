use std::cell::Cell;

use proptest::prelude::*;

use super::*;
use crate::analysis::whatif::search::first_that_fits;
use crate::analysis::whatif::survey::MAX_CACHED_OPS;
use crate::model::{
    Device, Ending, EventKind, Extension, Fact, Library, LossReason, PoolTotals, Request, Sample,
    arbitrary,
};
use crate::testing::NCCL;
use crate::view;

/// 20 MiB pin a free segment of 1,000, so a block of 1,500 needs one of its own.
fn fragmenting_job() -> Trace {
    let mut trace = job();
    trace.temporary(1000 * MIB).alloc(20 * MIB);
    trace.at(&[("train.py", 9, "main")]).temporary(1500 * MIB).sample();
    trace
}

#[test]
fn a_card_loses_the_context_and_a_failure_says_where_and_by_how_much() {
    let trace = fragmenting_job();
    let fitting = ask(&trace, &on_card(2800));
    assert_eq!((fitting.fits, fitting.exact), (Some(true), true));
    assert_eq!(
        [fitting.peak_allocated_bytes, fitting.peak_reserved_bytes],
        [1520 * MIB, 2500 * MIB]
    );

    let failing = ask(&trace, &on_card(2790));
    insta::assert_snapshot!(view::what_if(&failing));
    let failure = failing.failure.unwrap();
    assert_eq!((failure.allocation, failure.over_by_bytes), (Some(3), 10 * MIB));
}

#[test]
fn with_no_option_it_gives_the_smallest_card_and_the_best_settings() {
    insta::assert_snapshot!(view::what_if(&ask(&fragmenting_job(), &Scenario::default())));
}

#[test]
fn another_process_counts_on_the_recorded_card_only() {
    let mut trace = fragmenting_job();
    trace.untraced_process(0, 7, "neighbour", 5334 * MIB).sample();
    // This rounds 1,000 and 1,500 MiB up to 1,024 and 1,536, and 2,558 are left.
    let alloc_conf = Some("roundup_power2_divisions:2".into());
    let own = ask(&trace, &Scenario { capacity: None, alloc_conf });
    assert_eq!(own.failure.map(|it| it.over_by_bytes), Some(2 * MIB));
    assert_eq!(own.other_processes_bytes, 5334 * MIB);
    assert_eq!(ask(&trace, &on_card(2800)).fits, Some(true));
}

#[test]
fn a_library_cannot_have_the_pools_cache() {
    let mut trace = job();
    trace.temporary(1000 * MIB).driver_alloc(NCCL, 500 * MIB);
    assert_eq!(ask(trace.sample(), &on_card(1800)).fits, Some(true));
    let failure = ask(&trace, &on_card(1700)).failure.unwrap();
    assert_eq!((failure.allocation, failure.over_by_bytes), (None, 100 * MIB));
}

#[test]
fn a_memory_fraction_is_a_share_of_whichever_card() {
    let mut trace = job();
    let limit = Extension::MemoryLimit { device: Device::Gpu(0), bytes: 2 * GIB };
    trace.event(Fact::from(limit)).temporary(GIB);
    assert_eq!(ask(&trace, &Scenario::default()).smallest_capacity_bytes, Some(4 * GIB));
}

#[test]
fn a_trace_that_ends_in_an_oom_never_shows_that_the_job_fits() {
    let mut trace = job();
    trace.alloc(7 * GIB);
    run_out(&mut trace, 2 * GIB);
    let fits = |scenario| ask(&trace, &scenario).fits;
    assert_eq!([Scenario::default(), on_card(20_000)].map(fits), [Some(false), None]);

    let recovered = ask(trace.temporary(100 * MIB), &Scenario::default());
    assert_eq!((recovered.fits, recovered.exact), (Some(true), true));
}

#[test]
fn each_failed_self_check_names_its_cause() {
    let reason = |change: fn(&mut Trace)| {
        let mut trace = job();
        change(trace.temporary(100 * MIB));
        let answer = ask(&trace, &Scenario::default());
        assert!(!answer.exact && view::what_if(&answer).to_string().contains("an estimate"));
        answer.inexact_because.unwrap()
    };
    let cases: [(fn(&mut Trace), _); 5] = [
        (|it| _ = it.node_event(Fact::Lost { reason: LossReason::RingFull, count: 1 }), "lost"),
        (|it| _ = it.node_event(Fact::Resumed), "a part of a longer trace"),
        (
            |it| {
                _ = it.event(Fact::Library {
                    library: Library::Torch,
                    path: "a".into(),
                    late: true,
                })
            },
            "attached late",
        ),
        (
            |it| _ = it.event(Request::encode(None, Device::Gpu(0))).alloc(20 * MIB),
            "of 1 allocation could not be read",
        ),
        // The real allocator would have used the cached block.
        (|it| _ = (it.reserve(50 * MIB), it.alloc(50 * MIB)), "after 1 of 2 allocations"),
    ];
    for (change, part) in cases {
        let reason = reason(change);
        assert!(reason.contains(part), "{reason}");
    }
}

#[test]
fn a_last_sample_that_raced_with_the_pool_makes_an_estimate() {
    fn used(used: Option<u64>) -> EventKind {
        EventKind::Sample(Sample::Gpu { gpu: 0, used })
    }
    let is_exact = |then: fn(&mut Trace)| {
        let mut trace = job();
        // The counter was read before the pool grew.
        trace.temporary(100 * MIB).event(used(Some(300 * MIB)));
        then(&mut trace);
        let answer = ask(trace.exit(), &Scenario::default());
        assert_eq!(answer.exact, answer.overhead_bytes == 300 * MIB);
        assert!(answer.inexact_because.is_none_or(|it| it.contains("size of the context")));
        answer.exact
    };
    assert!(!is_exact(|_| {}));
    assert!(!is_exact(|it| _ = it.advance(1).event(used(Some(300 * MIB)))));
    assert!(!is_exact(|it| _ = it.event(used(None)).advance(3_000_000_000)));
    assert!(is_exact(|it| _ = it.advance(3_000_000_000).sample()));
    assert!(is_exact(|it| _ = it.sample().advance(1).temporary(200 * MIB).sample()));
    assert!(is_exact(|it| _ = it.event(Fact::Ending(Ending::Finalizing)).advance(1).sample()));
    assert!(is_exact(|it| {
        it.advance(1).sample().advance(1).event(Fact::Ending(Ending::Finalizing));
        it.advance(1).sample();
    }));
}

#[test]
fn another_allocator_is_an_estimate_with_no_settings_to_try() {
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(100, "python").load_framework(Library::Xla, "/xla_cuda_plugin.so");
    let answer = ask(trace.temporary(GIB), &Scenario::default());
    assert!(answer.inexact_because.unwrap().contains("another allocator"));
    assert_eq!((answer.peak_allocated_bytes, answer.tried_settings), (GIB, false));
}

#[test]
fn a_file_with_no_tensor_events_says_why() {
    let error = |level, device| {
        let mut trace = Trace::new(level, 1, 8 * GIB);
        trace.spawn(100, "python").load_torch().on(device).temporary(GIB).sample();
        format!("{:#}", try_ask(&[(trace.events(), None)], &Scenario::default()).unwrap_err())
    };
    assert!(error(Level::Driver, Device::Gpu(0)).contains("recorded at level driver. Record"));
    assert!(error(Level::Tensor, Device::Cpu).contains("kept its tensors on the host"));
}

#[test]
fn a_long_trace_is_read_again_and_its_end_counts() {
    let mut trace = job();
    let (device, address, size) = (Device::Gpu(0), trace.alloc(20 * MIB), 20 * MIB);
    let totals = |allocated| Some(PoolTotals { allocated, reserved: size });
    for _ in 0..MAX_CACHED_OPS / 2 {
        trace.event(EventKind::Free { device, address, size, totals: totals(0) });
        trace.event(EventKind::Alloc { device, address, size, totals: totals(size) });
    }
    let events = trace.temporary(GIB).events();
    let (ledger, plays) = (Ledger::from_iter(&events), Cell::new(0));
    let play = |sink: &mut Sink| {
        plays.set(plays.get() + 1);
        player(&events)(sink)
    };
    let run = Run { path: "a".as_ref(), ledger: &ledger, play: &play, batch: None };
    let answer = what_if(&[run], &on_card(2000), &|_, _| {}).unwrap();
    assert_eq!((answer.exact, answer.peak_reserved_bytes, plays.get()), (true, GIB + size, 1));
    let failing = what_if(&[run], &on_card(1340), &|_, _| {}).unwrap();
    assert_eq!(failing.smallest_capacity_bytes, Some(300 * MIB + GIB + size));
    assert!(plays.get() > 2);
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn a_search_finds_a_boundary_from_either_side(
        from in 0..5000_u64, to in 0..5000_u64, share in 0.0..=1.0, width in 1..70_u64,
    ) {
        let distance = (from.abs_diff(to) as f64 * share) as u64;
        let first_fit = |all: &[u64]| Ok(all.iter().position(|it| it.abs_diff(from) >= distance));
        let found = first_that_fits(from, to, width, first_fit).unwrap();
        prop_assert_eq!(found, if from < to { from + distance } else { from - distance });
    }

    #[test]
    fn any_events_can_be_replayed(events in arbitrary::events(300)) {
        crate::fuzzing::report(&events);
    }
}

#[test]
fn without_the_gpus_size_a_limit_stays_fixed_and_fitting_is_unknown() {
    let mut trace = job();
    trace.session().gpus[0].total_bytes = None;
    let limit = Extension::MemoryLimit { device: Device::Gpu(0), bytes: 2 * GIB };
    let answer = ask(trace.event(Fact::from(limit)).temporary(GIB), &Scenario::default());
    assert_eq!((answer.fits, answer.smallest_capacity_bytes), (None, Some(GIB + 300 * MIB)));
}
