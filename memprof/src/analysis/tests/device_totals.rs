use super::*;
use crate::analysis::{DeviceName, DeviceTotals, Sums};
use crate::model::Device;
use crate::testing::NCCL;

fn sizes(sums: Sums) -> [u64; 3] {
    [sums.allocated, sums.reserved, sums.used].map(mib)
}

/// Process 100 holds 256 MiB of a 1 GiB pool. Process 200 has no pool, and uses 400 MiB.
fn two_processes() -> Trace {
    let mut trace = torch_job(Level::Counters);
    trace.reserve(GIB);
    trace.alloc(256 * MIB);
    trace.spawn(200, "app").driver_alloc(NCCL, 100 * MIB);
    trace.sample().advance(SECOND);
    trace
}

#[test]
fn used_stands_in_for_a_process_without_a_pool() {
    let ledger = two_processes().ledger();
    assert_eq!(sizes(DeviceTotals::new(&ledger, None, true).current()), [656, 1424, 1724]);
}

#[test]
fn an_exited_process_counts_only_once_all_targets_have_exited() {
    let mut trace = two_processes();
    let allocated = |trace: &Trace, has_targets| {
        mib(DeviceTotals::new(&trace.ledger(), None, has_targets).current().allocated)
    };
    assert_eq!(allocated(trace.exit(), true), 256);
    assert_eq!(allocated(trace.select(100).exit(), true), 656);
    assert_eq!(allocated(&trace, false), 0);
}

#[test]
fn the_default_device_is_the_gpu_with_the_highest_peak() {
    let mut trace = Trace::new(Level::Tensor, 2, 8 * GIB);
    trace.spawn(1, "python").load_torch().alloc(GIB);
    let ledger = trace.on(Device::Gpu(1)).temporary(2 * GIB).sample().ledger();
    let totals = DeviceTotals::new(&ledger, None, true);
    assert_eq!((totals.device, mib(totals.peak())), (DeviceName::Gpu(1), 2048));
}

#[test]
fn the_peak_sums_only_what_was_held_at_the_same_time() {
    let mut trace = torch_job(Level::Tensor);
    trace.temporary(3 * GIB).advance(10 * SECOND).alloc(2 * GIB);
    trace.spawn(200, "python").load_torch().alloc(2 * GIB);
    let ledger = trace.advance(10 * SECOND).close().ledger();
    assert_eq!(mib(DeviceTotals::new(&ledger, None, true).peak()), 4096);
}
