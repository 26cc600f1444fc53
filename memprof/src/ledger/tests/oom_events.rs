//! What counts as an OOM, and what is kept of each.

use super::*;
use crate::model::{GpuProcess, GpuSnapshot};
use crate::testing::{CONTEXT_BYTES, GIB, MIB, MILLISECOND, NCCL, SECOND, TORCH_POOL, Trace};

fn job(level: Level) -> Trace {
    let mut trace = Trace::new(level, 1, 8 * GIB);
    trace.spawn(7, "python train.py").load_torch().open_context();
    trace
}

fn kept(trace: &Trace) -> Vec<OomEvent> {
    process(&trace.ledger()).incidents.kept.clone()
}

fn kinds(trace: &Trace) -> Vec<OomKind> {
    kept(trace).iter().map(|oom| oom.request.failure).collect()
}

#[test]
fn an_oom_keeps_what_was_live_then_and_not_later() {
    let mut trace = job(Level::Tensor);
    trace.at(&[("train.py", 1, "main")]).alloc(GIB);
    let batch = trace.at(&[("train.py", 2, "main")]).alloc(3 * GIB);
    trace.temporary(2 * GIB).driver_alloc(NCCL, 100 * MIB);
    trace.advance(SECOND).oom(5 * GIB).free(batch).empty_cache().sample();

    let ledger = trace.ledger();
    let [oom] = &process(&ledger).incidents.kept[..] else { panic!("expected one OOM") };
    assert_eq!((oom.request.time, oom.request.size), (SECOND, Some(5 * GIB)));
    assert_eq!([oom.allocated, oom.reserved], [Some(4 * GIB), Some(6 * GIB)]);
    assert_eq!((oom.peak_allocated, oom.library_bytes), (Some(6 * GIB), 100 * MIB));
    let line = |site: &AllocationSite| ledger.stacks.frame(site.frame?)?.line;
    let sites = oom.tensors.iter().map(|(site, bytes)| (line(site), *bytes));
    assert_eq!(Vec::from_iter(sites), [(Some(2), 3 * GIB), (Some(1), GIB)]);
}

/// The collector does not send a table again while the pool is unchanged.
#[test]
fn a_table_from_before_an_oom_describes_it_unless_the_pool_has_changed() {
    let largest_free_block = |trace: &Trace| kept(trace).pop()?.holes.map(|free| free.largest);
    let mut trace = job(Level::Driver);
    trace.temporary(3 * GIB).alloc(GIB);
    trace.poll().block_table().advance(MILLISECOND).framework_oom(6 * GIB);
    assert_eq!(largest_free_block(&trace), Some(2 * GIB));

    trace.alloc(GIB);
    trace.poll().framework_oom(6 * GIB);
    assert_eq!(largest_free_block(&trace), None);
}

#[test]
fn the_kind_says_whether_the_driver_was_asked() {
    let mut trace = job(Level::Tensor);
    trace.oom(GIB).framework_oom(GIB).driver_oom(NCCL, "cudaMalloc", GIB);
    let expected = [
        OomKind::Framework { asked_driver: true },
        OomKind::Framework { asked_driver: false },
        OomKind::Call(1),
    ];
    assert_eq!(kinds(&trace), expected);
}

#[test]
fn a_pools_failed_call_is_pending_until_a_retry_of_that_size_succeeds() {
    let state = |trace: &Trace| {
        let ledger = trace.ledger();
        (process(&ledger).oom_count(), process(&ledger).incidents.pending.is_some())
    };
    let mut trace = job(Level::Tensor);
    trace.driver_oom(TORCH_POOL, "cudaMalloc", GIB).reserve(2 * MIB);
    assert_eq!(state(&trace), (0, true));
    trace.reserve(GIB);
    assert_eq!(state(&trace), (0, false));
}

#[test]
fn of_many_ooms_the_first_eight_and_the_last_eight_are_kept() {
    let sizes_after = |interval| {
        let mut trace = job(Level::Tensor);
        for size in 1..=30 {
            trace.advance(interval).framework_oom(size);
        }
        assert_eq!(process(&trace.ledger()).oom_count(), 30);
        Vec::from_iter(kept(&trace).iter().filter_map(|oom| oom.request.size))
    };
    assert_eq!(sizes_after(SECOND), Vec::from_iter((1..=8).chain(23..=30)));
    assert_eq!(sizes_after(MILLISECOND), Vec::from_iter(1..=16), "a burst is only counted");
}

#[test]
fn a_polled_counter_gives_an_oom_only_where_no_probe_does() {
    let kinds_at = |level| kinds(job(level).sample().framework_oom(GIB).sample().sample());
    assert_eq!(kinds_at(Level::Counters), [OomKind::Counted]);
    assert_eq!(kinds_at(Level::Tensor), [OomKind::Framework { asked_driver: false }]);
}

#[test]
fn a_counted_oom_is_described_at_the_peak_if_the_job_has_freed_since() {
    let allocated_at_the_peak = |frees: bool| {
        let mut trace = job(Level::Counters);
        trace.alloc(GIB);
        let batch = trace.alloc(6 * GIB);
        trace.oom(2 * GIB);
        if frees {
            trace.free(batch);
        }
        kept(trace.sample())[0].at_the_peak().map(|oom| oom.allocated)
    };
    assert_eq!([true, false].map(allocated_at_the_peak), [Some(Some(7 * GIB)), None]);
}

#[test]
fn the_free_blocks_show_the_segment_that_a_small_tensor_blocks() {
    let mut trace = job(Level::Tensor);
    let first = trace.alloc(4 * GIB);
    trace.temporary(GIB).free(first).alloc(MIB);
    let free = kept(trace.oom(5 * GIB))[0].holes.clone().unwrap();
    assert_eq!((free.largest, free.releasable), (4 * GIB - MIB, GIB));
    let blocker = free.pin.unwrap();
    assert_eq!((blocker.segment_bytes, blocker.live_bytes, blocker.blocks), (4 * GIB, MIB, 1));
}

#[test]
fn a_sample_describes_an_oom_for_a_second_unless_the_driver_is_called_first() {
    let unattributed = |delay, empties_cache| {
        let mut trace = job(Level::Tensor);
        trace.temporary(GIB).oom(8 * GIB).advance(delay);
        if empties_cache {
            trace.empty_cache();
        }
        kept(trace.sample())[0].unattributed
    };
    assert_eq!(unattributed(999 * MILLISECOND, false), CONTEXT_BYTES);
    assert_eq!([unattributed(SECOND, false), unattributed(0, true)], [0, 0]);
}

#[test]
fn the_next_gpu_snapshot_replaces_the_last_but_keeps_a_process_that_died() {
    let snapshot = |processes: &[(u32, u64)]| {
        let process = |&(pid, used)| GpuProcess { pid, title: String::new(), used: Some(used) };
        let used = Some(processes.iter().map(|&(_, used)| used).sum());
        let tenants = processes.iter().map(process).collect();
        Fact::Card(GpuSnapshot { gpu: 0, used, reserved: None, tenants })
    };
    let mut trace = job(Level::Tensor);
    trace.node_event(snapshot(&[(7, 10), (8, 70)])).oom(GIB);
    trace.node_event(snapshot(&[(7, 20)])).node_event(snapshot(&[(7, 1)]));
    let processes = kept(&trace)[0].cards[&0].tenants.clone();
    let processes = processes.iter().map(|it| (it.pid, it.used));
    assert_eq!(Vec::from_iter(processes), [(7, Some(20)), (8, Some(70))]);
}

#[test]
fn an_oom_kill_counts_unless_the_process_had_begun_its_teardown() {
    let count =
        |first| process(&fold_kinds([first, Fact::OomKilled { limit: None }.into()])).oom_count();
    assert_eq!([alloc(1, 1), finalizing()].map(count), [1, 0]);
}

#[test]
fn ooms_in_a_checkpoint_do_not_count() {
    let mut trace = job(Level::Counters);
    trace.oom(GIB).sample().node_event(Fact::Resumed).sample();
    assert_eq!(kinds(&trace), []);
    assert_eq!(kinds(trace.oom(GIB).sample()), [OomKind::Counted]);
}
