//! Each cause of an OOM: a job that fails of it, a near miss that runs, and the post-mortem.

use strum::VariantArray as _;

use super::helpers::Variant::{self, Faulty, NearMiss};
use super::helpers::{PID, Scenario, blamed_line, kinds, line, only_finding, torch_job};
use crate::analysis::{Cause, DeviceName, Finding, Kind, PostMortem};
use crate::model::{Device, Fact, Level, Library};
use crate::testing::{GIB, MIB, NCCL, SECOND, TORCH_POOL, Trace};

/// The line of the request that fails in each scenario.
const REQUEST: u32 = 99;

/// A new cause does not compile until it has a scenario here.
fn scenario(cause: Cause) -> Scenario {
    match cause {
        Cause::LiveTensors => live_tensors,
        Cause::Fragmentation => fragmentation,
        Cause::CachedByFramework => cached_by_framework,
        Cause::OutsideFramework => outside_framework,
        Cause::OtherProcess => other_process,
        Cause::OversizedRequest => oversized_request,
        Cause::MemoryLimit => memory_limit,
    }
}

#[test]
fn each_cause_is_blamed_for_its_oom_and_a_near_miss_raises_nothing() {
    for &cause in Cause::VARIANTS {
        let (finding, state) = only_oom(&scenario(cause)(Faulty));
        assert_eq!(finding.cause, Some(cause));
        assert_eq!(state.requested_at.and_then(|frame| frame.line), Some(REQUEST), "{cause:?}");
        assert_eq!(kinds(&scenario(cause)(NearMiss)), [], "the near miss of {cause:?}");
    }
}

#[track_caller]
fn only_oom(trace: &Trace) -> (Finding, PostMortem) {
    let mut ooms = trace.summary().findings;
    ooms.retain(|finding| finding.kind == Kind::OutOfMemory);
    assert_eq!(ooms.len(), 1, "{ooms:#?}");
    let state = ooms[0].post_mortem.clone().expect("an OOM has a post-mortem");
    (ooms.remove(0), state)
}

/// Ends a scenario with a request for a tensor, which only the near miss gets.
fn request(mut trace: Trace, size: u64, variant: Variant) -> Trace {
    trace.sample().advance(SECOND).at(&line(REQUEST));
    match variant {
        Faulty => _ = trace.oom(size),
        NearMiss => _ = trace.alloc(size),
    }
    trace.sample();
    trace
}

fn live_tensors(variant: Variant) -> Trace {
    let mut trace = torch_job(Level::Tensor);
    trace.at(&line(10)).alloc(GIB);
    for _ in 0..variant.pick(3, 2) {
        trace.at(&line(11)).alloc(2 * GIB);
    }
    request(trace, GIB, variant)
}

#[test]
fn live_tensors_blames_the_line_that_holds_the_most() {
    let (finding, state) = only_oom(&live_tensors(Faulty));
    assert_eq!((blamed_line(&finding), finding.wasted_bytes), (Some(11), 0));
    assert_eq!((state.seconds, state.failed.as_str()), (1.0, "framework"));
    assert_eq!((state.requested_bytes, state.total_bytes), (Some(GIB), Some(8 * GIB)));
    assert_eq!((state.allocated_bytes, state.idle_cache_bytes), (Some(7 * GIB), Some(0)));
    assert_eq!((state.unattributed_bytes, state.free_bytes), (300 * MIB, Some(724 * MIB)));
    assert_eq!(Vec::from_iter(state.sites.iter().map(|site| site.bytes)), [6 * GIB, GIB]);
}

#[test]
fn a_small_library_and_a_small_neighbor_are_not_blamed() {
    let mut trace = torch_job(Level::Tensor);
    trace.untraced_process(0, 555, "Xorg", 900 * MIB).driver_alloc(NCCL, 900 * MIB);
    trace.alloc(5500 * MIB);
    assert_eq!(only_oom(&request(trace, 800 * MIB, Faulty)).0.cause, Some(Cause::LiveTensors));
}

/// A small tensor lands in a temporary's segment. In the near miss, it is allocated first.
fn fragmentation(variant: Variant) -> Trace {
    let mut trace = torch_job(Level::Tensor);
    if variant == NearMiss {
        trace.at(&line(21)).alloc(16 * MIB);
    }
    trace.at(&line(20)).temporary(5 * GIB);
    if variant == Faulty {
        trace.at(&line(21)).alloc(16 * MIB);
    }
    request(trace, 5 * GIB, variant)
}

#[test]
fn fragmentation_blames_the_block_that_splits_the_segment() {
    let trace = fragmentation(Faulty);
    let (finding, state) = only_oom(&trace);
    assert_eq!((blamed_line(&finding), finding.wasted_bytes), (Some(21), 5104 * MIB));
    assert_eq!(state.largest_free_block_bytes, Some(5104 * MIB));
    assert_eq!(
        finding.summary,
        "A request for 5.0 GiB failed on gpu:0 at train.py:99 in main. Enough is free, with 5.0 \
         GiB idle in the pool, but the largest free block is 5.0 GiB, 16.0 MiB too small: 16.0 MiB \
         in 1 block keeps a segment of 5.0 GiB from being released."
    );
    assert_eq!(kinds(&trace), [Kind::OutOfMemory, Kind::FragmentationDetected]);
}

#[test]
fn a_bfc_pool_that_refuses_is_fragmented_full_or_at_its_limit() {
    let refused = |reserved: u64, live: u64, requested: u64| {
        let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
        trace.spawn(PID, "python train.py").load_framework(Library::Xla, "/xla_cuda_plugin.so");
        trace.reserve(reserved * GIB);
        trace.alloc(live * GIB);
        only_oom(trace.sample().framework_oom(requested * GIB)).0
    };
    let fragmented = refused(6, 3, 2);
    assert_eq!(fragmented.cause, Some(Cause::Fragmentation));
    assert!(fragmented.advice.contains("XLA_PYTHON_CLIENT_ALLOCATOR"), "{}", fragmented.advice);
    assert_eq!(refused(6, 5, 2).cause, Some(Cause::LiveTensors));
    assert_eq!(refused(3, 2, 2).cause, Some(Cause::MemoryLimit));
}

/// NCCL asks for 2 GiB while 7 GiB are cached. In the near miss, the cache is emptied first.
fn cached_by_framework(variant: Variant) -> Trace {
    let mut trace = torch_job(Level::Tensor);
    trace.at(&line(30)).temporary(7 * GIB).sample().advance(SECOND).at(&line(REQUEST));
    match variant {
        Faulty => _ = trace.driver_oom(NCCL, "cuMemAlloc_v2", 2 * GIB),
        NearMiss => _ = trace.empty_cache().driver_alloc(NCCL, 2 * GIB),
    }
    trace.sample();
    trace
}

#[test]
fn cached_by_framework_names_the_library_and_the_idle_cache() {
    let (finding, state) = only_oom(&cached_by_framework(Faulty));
    assert_eq!((blamed_line(&finding), finding.wasted_bytes), (Some(REQUEST), 7 * GIB));
    assert_eq!((state.failed.as_str(), state.idle_cache_bytes), ("cuMemAlloc_v2", Some(7 * GIB)));
    assert!(finding.summary.contains("It came from NCCL"), "{}", finding.summary);
}

fn outside_framework(variant: Variant) -> Trace {
    let mut trace = torch_job(Level::Tensor);
    trace.at(&line(40)).driver_alloc(NCCL, variant.pick(5, 3) * GIB);
    trace.at(&line(41)).alloc(2 * GIB);
    request(trace, GIB, variant)
}

#[test]
fn outside_framework_blames_the_library_call() {
    let (finding, state) = only_oom(&outside_framework(Faulty));
    assert_eq!((blamed_line(&finding), finding.wasted_bytes), (Some(40), 5 * GIB));
    let libraries =
        Vec::from_iter(state.libraries.iter().map(|it| (it.owner.as_deref(), it.bytes)));
    assert_eq!(libraries, [(Some("NCCL"), 5 * GIB)]);
}

fn other_process(variant: Variant) -> Trace {
    let mut trace = torch_job(Level::Tensor);
    trace.untraced_process(0, 555, "Xorg", 100 * MIB);
    trace.untraced_process(0, 556, "python serve.py", variant.pick(5, 2) * GIB);
    request(trace, 4 * GIB, variant)
}

#[test]
fn other_process_lists_the_others_largest_first() {
    let mut trace = other_process(Faulty);
    let (finding, state) = only_oom(trace.close());
    assert_eq!(finding.wasted_bytes, 5220 * MIB);
    assert_eq!(state.free_bytes, Some((8192 - 300 - 5220) * MIB));
    let others = Vec::from_iter(state.other_processes.iter().map(|it| (it.pid, it.used_bytes)));
    assert_eq!(others, [(556, Some(5 * GIB)), (555, Some(100 * MIB))]);
}

fn oversized_request(variant: Variant) -> Trace {
    request(torch_job(Level::Tensor), variant.pick(8 * GIB + 1, 6 * GIB), variant)
}

#[test]
fn a_request_is_oversized_only_above_the_whole_device() {
    let (finding, state) = only_oom(&oversized_request(Faulty));
    assert_eq!((blamed_line(&finding), finding.wasted_bytes), (Some(REQUEST), 0));
    assert_eq!((state.requested_bytes, state.total_bytes), (Some(8 * GIB + 1), Some(8 * GIB)));
    let (finding, _) = only_oom(&request(torch_job(Level::Tensor), 8 * GIB, Faulty));
    assert_ne!(finding.cause, Some(Cause::OversizedRequest));
}

/// The framework refuses a request without asking the driver.
fn memory_limit(variant: Variant) -> Trace {
    let mut trace = torch_job(Level::Tensor);
    trace.alloc(GIB);
    match variant {
        Faulty => _ = trace.sample().at(&line(REQUEST)).framework_oom(2 * GIB),
        NearMiss => _ = trace.at(&line(REQUEST)).alloc(2 * GIB),
    }
    trace
}

#[test]
fn memory_limit_says_how_much_of_the_gpu_was_free() {
    let (finding, state) = only_oom(&memory_limit(Faulty));
    assert_eq!((blamed_line(&finding), finding.wasted_bytes), (Some(REQUEST), 0));
    assert_eq!(state.free_bytes, Some((8192 - 300 - 1024) * MIB));
}

#[test]
fn a_failed_call_for_pinned_memory_is_an_oom_of_the_host() {
    for (function, device) in [
        ("cuMemHostAlloc", DeviceName::Cpu),
        ("cudaHostRegister", DeviceName::Cpu),
        ("hipHostMalloc", DeviceName::Cpu),
        ("cudaMalloc", DeviceName::Gpu(0)),
    ] {
        let mut trace = torch_job(Level::Tensor);
        let (finding, state) = only_oom(trace.driver_oom(NCCL, function, GIB));
        assert_eq!((finding.device, state.failed.as_str()), (device, function));
    }
}

#[test]
fn a_pools_failed_call_is_an_oom_by_itself_only_if_it_is_stream_ordered() {
    for (function, expected) in [("cudaMallocAsync", &[Kind::OutOfMemory][..]), ("cudaMalloc", &[])]
    {
        let mut trace = torch_job(Level::Tensor);
        trace.alloc(4 * GIB);
        assert_eq!(kinds(trace.driver_oom(TORCH_POOL, function, 5 * GIB)), expected);
    }
}

#[test]
fn an_oom_that_is_only_counted_goes_by_the_peak_if_the_job_has_freed_since() {
    let mut trace = torch_job(Level::Counters);
    let block = trace.alloc(7 * GIB);
    trace.oom(GIB).free(block).empty_cache().advance(SECOND).sample();
    let (finding, state) = only_oom(&trace);
    assert_eq!((finding.cause, state.is_from_peak), (Some(Cause::LiveTensors), true));
    assert_eq!((state.allocated_bytes, state.requested_bytes), (Some(7 * GIB), None));
}

/// The host has 64 GiB.
#[test]
fn the_oom_killers_cause_follows_from_the_limit_and_the_victims_memory() {
    for (limit, resident, tensors, cause, total) in [
        (Some(4 * GIB), 4, 1, Cause::MemoryLimit, 4),
        (Some(u64::MAX), 4, 1, Cause::OtherProcess, 64),
        (None, 60, 40, Cause::LiveTensors, 64),
        (None, 60, 20, Cause::OutsideFramework, 64),
    ] {
        let mut trace = Trace::new(Level::Tensor, 0, 0);
        trace.spawn(PID, "python train.py").load_torch().on(Device::Cpu).alloc(tensors * GIB);
        trace.sample_host(resident * GIB, resident * GIB).event(Fact::OomKilled { limit }).exit();
        let finding = only_finding(&trace);
        assert_eq!((finding.device, finding.cause), (DeviceName::Cpu, Some(cause)));
        let state = finding.post_mortem.expect("an OOM has a post-mortem");
        assert_eq!((state.failed.as_str(), state.total_bytes), ("kernel", Some(total * GIB)));
        assert_eq!(state.unattributed_bytes, (resident - tensors) * GIB);
    }
}
