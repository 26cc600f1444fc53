//! The rule for `high_memory_pressure`. The thresholds are 6554 MiB and 7782 MiB.

use proptest::prelude::*;

use super::helpers::{PID, cuda_job, line, only_finding, torch_job};
use crate::analysis::Severity::{Critical, Warning};
use crate::analysis::{Kind, Severity};
use crate::model::{EventKind, Fact, Level, LossReason, Nanos, Sample};
use crate::testing::{GIB, MIB, MILLISECOND, NCCL, SECOND, Trace};

const SOLVER: &str = "/srv/solver";
const HOUR: Nanos = 3600 * SECOND;

/// The finding's severity, and the MiB in use.
fn verdict(trace: &Trace) -> Option<(Severity, u64)> {
    let findings = trace.summary().findings;
    let finding = findings.iter().find(|finding| finding.kind == Kind::HighMemoryPressure)?;
    Some((finding.severity, finding.evidence["in_use_bytes"].as_u64()? / MIB))
}

/// A job of `count` temporaries, of which those that `is_large` picks have `large` MiB.
fn temporaries(count: u32, large: u64, is_large: impl Fn(u32) -> bool) -> Trace {
    let mut trace = torch_job(Level::Tensor);
    trace.reserve(large * MIB);
    for index in 0..count {
        trace.advance(MILLISECOND).temporary(if is_large(index) { large * MIB } else { MIB });
    }
    trace
}

#[test]
fn memory_that_is_held_at_the_end_counts_from_each_threshold_on() {
    for (tensors, expected) in
        [(6253, None), (6254, Some(Warning)), (7482, Some(Warning)), (7483, Some(Critical))]
    {
        for level in Level::ALL {
            let mut trace = torch_job(level);
            trace.alloc(tensors * MIB);
            let expected = expected.map(|severity| (severity, tensors + 300));
            assert_eq!(verdict(trace.sample()), expected, "level {level}");
        }
    }
}

#[test]
fn a_level_counts_once_it_recurs_in_35_percent_of_the_work() {
    assert_eq!(verdict(&temporaries(20, 7000, |index| index < 6)), None);
    assert_eq!(verdict(&temporaries(20, 7000, |index| index < 7)), Some((Warning, 7300)));
    assert_eq!(verdict(&temporaries(20, 7600, |index| index < 7)), Some((Critical, 7900)));
}

#[test]
fn a_level_must_be_reached_three_times() {
    assert_eq!(verdict(&temporaries(2, 7000, |_| true)), None);
    assert_eq!(verdict(&temporaries(3, 7000, |_| true)), Some((Warning, 7300)));
}

#[test]
fn a_phase_of_10_000_allocations_counts_in_a_job_of_any_length() {
    assert_eq!(verdict(&temporaries(40_000, 7000, |index| index < 9_000)), None);
    assert_eq!(verdict(&temporaries(40_000, 7000, |index| index < 10_000)), Some((Warning, 7300)));
}

#[test]
fn one_spike_is_a_warning_only_at_the_critical_threshold() {
    assert_eq!(verdict(&temporaries(20, 7482, |index| index == 9)), None);
    assert_eq!(verdict(&temporaries(20, 7483, |index| index == 9)), Some((Warning, 7783)));
}

#[test]
fn a_stall_does_not_make_a_spike_sustained() {
    for level in Level::ALL {
        let mut trace = torch_job(level);
        let spike = trace.alloc(7 * GIB);
        trace.sample().advance(HOUR).sample().free(spike).advance(MILLISECOND).sample().exit();
        assert_eq!(verdict(&trace), None, "level {level}");
    }
}

#[test]
fn a_library_that_takes_the_released_cache_is_not_added_to_the_earlier_peak() {
    for level in Level::ALL {
        let mut trace = torch_job(level);
        trace.temporary(7 * GIB).sample().empty_cache().driver_alloc(NCCL, 2 * GIB);
        trace.advance(SECOND).sample().exit();
        assert_eq!(verdict(&trace), None, "level {level}");
        let share = trace.summary().recordings[0].peak_share_in_use;
        assert_eq!(share, Some((7168.0 + 300.0) / 8192.0), "level {level}");
    }
}

#[test]
fn a_library_that_is_there_all_along_is_added_to_the_peak() {
    for level in Level::ALL {
        let mut trace = torch_job(level);
        trace.driver_alloc(NCCL, 2000 * MIB);
        trace.temporary(5500 * MIB).sample();
        assert_eq!(verdict(&trace), Some((Warning, 7800)), "level {level}");
    }
}

#[test]
fn a_last_sample_from_before_the_cache_was_emptied_does_not_count() {
    let stale = EventKind::Sample(Sample::Gpu { gpu: 0, used: Some((7168 + 300) * MIB) });
    let mut trace = torch_job(Level::Tensor);
    trace.temporary(7 * GIB).sample().empty_cache();
    assert_eq!(verdict(&trace), None);
    assert_eq!(verdict(trace.event(stale)), None, "read before the release, and stamped after it");
}

#[test]
fn a_stale_last_sample_does_not_count_when_events_were_lost_either() {
    let mut trace = torch_job(Level::Tensor);
    trace.node_event(Fact::Lost { reason: LossReason::RingFull, count: 1 });
    assert_eq!(verdict(trace.temporary(7 * GIB).sample().empty_cache()), None);
}

#[test]
fn processes_add_up_only_while_they_are_alive_together() {
    for (overlap, expected) in [(true, Some((Warning, 7200))), (false, None)] {
        let mut trace = torch_job(Level::Tensor);
        trace.alloc(3300 * MIB);
        trace.sample().advance(SECOND);
        if !overlap {
            trace.exit().advance(1);
        }
        trace.spawn(PID + 1, "python serve.py").load_torch().alloc(3300 * MIB);
        assert_eq!(verdict(trace.advance(HOUR).sample()), expected);
    }
}

#[test]
fn an_untraced_process_counts_and_is_named() {
    let mut trace = torch_job(Level::Tensor);
    trace.untraced_process(0, 555, "python serve.py", 6 * GIB).at(&line(10)).alloc(724 * MIB);
    let finding = only_finding(trace.sample());
    assert_eq!(finding.pids, [555, PID]);
    assert_eq!(
        finding.summary,
        "88% of gpu:0 is in use, excluding idle caches (7.0 GiB of 8.0 GiB): 6.0 GiB by process \
         555 (python serve.py), 1.0 GiB by process 100 (python train.py)."
    );
    assert_eq!(finding.advice, "Move one of these processes to another GPU.");
}

#[test]
fn a_process_that_takes_the_released_cache_is_not_added_to_the_earlier_peak() {
    let mut trace = torch_job(Level::Tensor);
    trace.temporary(5 * GIB).sample().empty_cache();
    assert_eq!(verdict(trace.untraced_process(0, 555, "python serve.py", 4 * GIB).sample()), None);
}

#[test]
fn a_program_with_no_pool_works_at_the_level_of_its_last_allocations() {
    let mut trace = cuda_job(Level::Driver);
    let buffers = [3000, 4000].map(|size| trace.driver_alloc(SOLVER, size * MIB));
    trace.driver_free(buffers[0]).driver_free(buffers[1]).exit();
    assert_eq!(verdict(&trace), Some((Warning, 7300)));

    let mut trace = cuda_job(Level::Driver);
    let spike = trace.driver_alloc(SOLVER, 7000 * MIB);
    trace.sample().advance(HOUR).driver_free(spike).driver_alloc(SOLVER, GIB);
    assert_eq!(verdict(trace.exit()), None);
}

#[test]
fn managed_memory_counts_only_as_far_as_the_gpu_charges_it() {
    let mut trace = cuda_job(Level::Driver);
    trace.managed_alloc(SOLVER, 20 * GIB);
    assert_eq!(verdict(trace.sample()), None);
}

#[test]
fn with_samples_alone_a_level_must_last_35_percent_of_the_time_at_any_speed() {
    for unit in [10 * MILLISECOND, HOUR] {
        for (percent, expected) in [(30, None), (40, Some((Warning, 7300)))] {
            let mut trace = cuda_job(Level::Counters);
            let buffer = trace.driver_alloc(SOLVER, 7000 * MIB);
            trace.sample().advance(percent * unit).driver_free(buffer).sample();
            assert_eq!(verdict(trace.advance((100 - percent) * unit).exit()), expected);
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    Keep(u64),
    FreeOldest,
    Temporary(u64),
    EmptyCache,
    LibraryAlloc(u64),
}

/// How the machine ran one operation: the time that it took, and whether the sampler ran after it.
type Timing = (Nanos, bool);

/// A job, with two independent timings of each operation.
fn timed_jobs(min_gap: Nanos) -> impl Strategy<Value = Vec<(Operation, [Timing; 2])>> {
    let operation = prop_oneof![
        2 => (1..2000_u64).prop_map(Operation::Keep),
        3 => Just(Operation::FreeOldest),
        4 => (1..7800_u64).prop_map(Operation::Temporary),
        2 => Just(Operation::EmptyCache),
        1 => (1..1000_u64).prop_map(Operation::LibraryAlloc),
    ];
    let timing = ((0..42_u32).prop_map(move |power| min_gap + (1 << power)), any::<bool>());
    prop::collection::vec((operation, [timing.clone(), timing]), 1..100)
}

/// Runs the operations that fit on the GPU, through a pool or else straight through the driver.
fn run(job: &[(Operation, [Timing; 2])], timing: usize, has_pool: bool) -> Trace {
    let mut trace = if has_pool { torch_job(Level::Tensor) } else { cuda_job(Level::Driver) };
    let alloc = |trace: &mut Trace, number, size| {
        let (trace, size) = (trace.at(&line(number)), size * MIB);
        if has_pool && trace.free_bytes() < size {
            trace.empty_cache();
        }
        let fits = trace.free_bytes() >= size;
        fits.then(|| if has_pool { trace.alloc(size) } else { trace.driver_alloc(SOLVER, size) })
    };
    let free = |trace: &mut Trace, address: Option<u64>| match address {
        Some(address) if has_pool => _ = trace.free(address),
        Some(address) => _ = trace.driver_free(address),
        None => {}
    };
    let mut kept = std::collections::VecDeque::new();
    for &(operation, timings) in job {
        let (gap, is_sampled) = timings[timing];
        match operation {
            Operation::Keep(size) => kept.extend(alloc(&mut trace, 1, size)),
            Operation::FreeOldest => free(&mut trace, kept.pop_front()),
            Operation::Temporary(size) => {
                let address = alloc(&mut trace, 2, size);
                free(trace.advance(gap), address);
            }
            Operation::EmptyCache => _ = trace.empty_cache(),
            Operation::LibraryAlloc(size) if trace.free_bytes() >= size * MIB => {
                trace.at(&line(3)).driver_alloc(NCCL, size * MIB);
            }
            Operation::LibraryAlloc(_) => {}
        }
        if is_sampled {
            trace.sample_gpus();
        }
        trace.advance(gap);
    }
    trace.exit();
    trace
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn neither_the_time_between_events_nor_the_sampling_changes_the_verdict(job in timed_jobs(0)) {
        prop_assert_eq!(verdict(&run(&job, 0, true)), verdict(&run(&job, 1, true)));
    }

    /// A time series cannot order events that are within about a millisecond.
    #[test]
    fn timing_does_not_change_the_verdict_of_a_program_with_no_pool(job in timed_jobs(3 * MILLISECOND)) {
        prop_assert_eq!(verdict(&run(&job, 0, false)), verdict(&run(&job, 1, false)));
    }
}
