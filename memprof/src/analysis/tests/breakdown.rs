use super::*;
use crate::analysis::{Breakdown, CacheSummary};
use crate::model::{
    Block, BlockState, BlockTable, Device, EventKind, Fact, GpuProcess, GpuSnapshot, Sample,
    Segment, TableReason,
};
use crate::testing::{CONTEXT_BYTES, NCCL};

const SIGNED_MIB: i64 = MIB as i64;

fn process_breakdown(trace: &Trace) -> Breakdown {
    trace.summary().processes[0].devices[0].breakdown.clone().unwrap()
}

#[test]
fn a_sample_from_before_a_private_pool_grew_is_no_sign_of_sleep() {
    let mut trace = torch_job(Level::Tensor);
    trace.temporary(4 * GIB).empty_cache().advance(SECOND).sample().advance(MILLISECOND);
    let address = trace.alloc(GIB);
    let segment = Segment {
        address,
        stream: 0,
        is_small: false,
        private_pool: Some([0, 1]),
        reservation: None,
        blocks: vec![Block { size: GIB, requested: GIB, state: BlockState::ActiveAllocated }],
    };
    let table = BlockTable { segments: vec![segment] };
    trace.event(Fact::Blocks { device: Device::Gpu(0), purpose: TableReason::Look, table });
    assert_eq!(process_breakdown(&trace).tensors_bytes, Some(GIB));

    trace
        .advance(SECOND)
        .event(EventKind::Sample(Sample::Gpu { gpu: 0, used: Some(CONTEXT_BYTES) }));
    assert_eq!(process_breakdown(&trace).tensors_bytes, Some(0));
}

#[test]
fn a_process_is_its_tensors_idle_cache_libraries_and_context() {
    let mut trace = torch_job(Level::Tensor);
    trace.reserve(GIB);
    trace.alloc(768 * MIB);
    trace.driver_alloc("/usr/lib/libcublas.so.12", 32 * MIB);
    trace.driver_alloc(NCCL, 100 * MIB);
    trace.driver_alloc(NCCL, 28 * MIB);
    let breakdown = process_breakdown(trace.sample());

    assert_eq!(breakdown.tensors_bytes.map(mib), Some(768));
    assert_eq!(breakdown.idle_cache_bytes.map(mib), Some(256));
    let libraries: Vec<_> =
        breakdown.libraries.iter().map(|it| (&*it.name, mib(it.bytes))).collect();
    assert_eq!(libraries, [("NCCL", 128), ("cuBLAS", 32)]);
    assert_eq!(breakdown.rest_bytes, 300 * SIGNED_MIB);
}

#[test]
fn without_probes_a_librarys_memory_is_in_the_rest() {
    let mut trace = torch_job(Level::Counters);
    trace.alloc(GIB);
    trace.driver_alloc(NCCL, 128 * MIB);
    let breakdown = process_breakdown(trace.sample());

    assert!(breakdown.libraries.is_empty());
    assert_eq!(breakdown.rest_bytes, (300 + 128) * SIGNED_MIB);
}

#[test]
fn a_sample_that_lags_the_pool_makes_the_rest_negative() {
    let mut trace = torch_job(Level::Tensor);
    trace.open_context().sample().alloc(GIB);
    assert_eq!(process_breakdown(&trace).rest_bytes, (300 - 1024) * SIGNED_MIB);
}

#[test]
fn a_gpu_is_its_processes_the_drivers_share_the_unlisted_rest_and_free_memory() {
    let process = |pid, used| GpuProcess { pid, title: "job".into(), used };
    let tenants = vec![process(7, None), process(100, Some(GIB)), process(8, Some(3 * GIB))];
    let snapshot = GpuSnapshot { gpu: 0, used: Some(5 * GIB), reserved: Some(512 * MIB), tenants };
    let mut trace = torch_job(Level::Tensor);
    trace.alloc(GIB - CONTEXT_BYTES);
    let summary = trace.sample().node_event(Fact::Card(snapshot)).summary();
    let gpu = summary.recordings[0].devices[0].ledger.as_ref().unwrap();

    assert_eq!(gpu.processes.iter().map(|it| it.pid).collect::<Vec<_>>(), [8, 100, 7]);
    assert_eq!((mib(gpu.free_bytes), gpu.rest_bytes), (8192 - 5120 - 512, 1024 * SIGNED_MIB));
}

#[test]
fn the_gpus_breakdown_dates_from_before_the_job_exited() {
    let mut trace = torch_job(Level::Tensor);
    trace.advance(SECOND).alloc(GIB);
    let summary = trace.sample().advance(SECOND).exit().advance(SECOND).sample_gpus().summary();
    let gpu = &summary.recordings[0].devices[0];

    assert_eq!(gpu.used_bytes, Some(0));
    assert_eq!(
        gpu.ledger.as_ref().map(|it| (it.seconds, mib(it.free_bytes))),
        Some((1.0, 8192 - 1324))
    );
}

#[test]
fn fragmentation_is_the_idle_cache_that_one_request_cannot_get() {
    let mut trace = torch_job(Level::Counters);
    trace.reserve(400 * MIB);
    let blocks = [100, 50, 200, 50].map(|size| trace.alloc(size * MIB));
    trace.free(blocks[0]).free(blocks[2]).reserve(100 * MIB);
    let cache = |trace: &mut Trace| -> CacheSummary {
        trace.sample().block_table().summary().processes[0].devices[0].cache.unwrap()
    };

    let split = cache(&mut trace);
    let sizes = [split.idle_bytes, split.largest_free_block_bytes, split.releasable_bytes];
    assert_eq!((sizes.map(mib), split.fragmentation), ([400, 200, 100], 0.5));
    // Two idle segments can be released and then reserved as one.
    assert_eq!(cache(trace.free(blocks[1]).free(blocks[3])).fragmentation, 0.0);
}
