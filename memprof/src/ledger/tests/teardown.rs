//! A process's figures are those from just before its interpreter tears down.

use super::*;
use crate::model::Sample;
use crate::testing::{MIB, MILLISECOND, SECOND, Trace};

fn allocated(ledger: &Ledger) -> Option<u64> {
    account(ledger).pool.allocated.bytes.current()
}

fn gpu_sample(used: u64) -> EventKind {
    EventKind::Sample(Sample::Gpu { gpu: 0, used: Some(used) })
}

fn host_sample(resident: u64) -> EventKind {
    EventKind::Sample(Sample::Host { resident, private: None, peak: None })
}

#[test]
fn what_the_finalizing_thread_does_is_left_out() {
    let ledger =
        fold_kinds([alloc(1, 10), finalizing(), free(1), alloc(2, 500), Fact::Exited.into()]);
    assert_eq!((allocated(&ledger), process(&ledger).end()), (Some(10), Some(1)));
    assert_eq!(account(&ledger).pool.allocated.bytes.peak(), Some(10));
}

#[test]
fn without_a_teardown_the_end_is_the_exit() {
    let ledger = fold_kinds([alloc(1, 10), free(1), Fact::Exited.into()]);
    assert_eq!((allocated(&ledger), process(&ledger).end()), (Some(0), Some(2)));
    assert!(!process(&ledger).has_torn_down());
}

#[test]
fn an_uncaught_exception_is_the_end_unless_the_program_allocates_again() {
    let exception = || Fact::Ending(Ending::UncaughtException).into();
    let fatal = fold_kinds([alloc(1, 10), exception(), free(1), finalizing()]);
    assert_eq!((allocated(&fatal), process(&fatal).end()), (Some(10), Some(1)));

    let at_a_prompt = fold_kinds([alloc(1, 10), exception(), free(1), alloc(2, 3)]);
    assert_eq!((allocated(&at_a_prompt), process(&at_a_prompt).end()), (Some(3), None));
}

#[test]
fn only_the_first_sample_counts_and_only_before_its_memory_is_freed() {
    let last_samples = |teardown: &[EventKind]| {
        let before = [alloc(1, 10), gpu_sample(100), host_sample(100), finalizing()];
        let after = [gpu_sample(200), host_sample(200), gpu_sample(300), host_sample(300)];
        let ledger = fold_kinds([&before, teardown, &after].concat());
        let usage = &process(&ledger).usage;
        [usage.gpus[&0].current().unwrap(), usage.resident.current().unwrap()]
    };
    let driver_free = DriverChange::Freed { kind: MemoryKind::Plain, address: 1 };
    assert_eq!(last_samples(&[]), [200, 200]);
    assert_eq!(last_samples(&[free(1)]), [200, 100]);
    assert_eq!(last_samples(&[EventKind::Driver(driver_free)]), [100, 100]);
}

#[test]
fn a_pool_that_is_polled_over_a_second_later_is_still_running() {
    let has_torn_down = |delay| {
        let mut trace = Trace::new(Level::Counters, 1, 1000 * MIB);
        trace.spawn(7, "python").load_torch().event(Fact::Ending(Ending::Finalizing)).alloc(MIB);
        let ledger = trace.advance(delay).poll().ledger();
        assert_eq!(allocated(&ledger), Some(MIB));
        process(&ledger).has_torn_down()
    };
    assert_eq!([SECOND, SECOND + MILLISECOND].map(has_torn_down), [true, false]);
}

#[test]
fn exec_frees_everything_and_starts_a_new_program() {
    let ledger = fold_kinds([alloc(1, 10), finalizing(), Fact::Exec.into(), alloc(2, 3)]);
    assert_eq!((allocated(&ledger), process(&ledger).end()), (Some(3), None));
    assert_eq!(account(&ledger).pool.allocated.bytes.peak(), Some(10));
}
