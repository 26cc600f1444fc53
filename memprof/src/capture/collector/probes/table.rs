//! The probe table: the GPU APIs, Python, PyTorch's ranges, settings and autograd, and XLA's
//! preallocation.
//! Each allocator adds its own hooks, from its directory under [`crate::allocator`].

use std::sync::LazyLock;

use memprof_common::StringType;

use super::probe::Call::*;
use super::probe::Hook::*;
use super::probe::{Action, Call, Hook, Probe};
use crate::allocator::ALLOCATORS;
use crate::cpython;
use crate::model::Ending::{Finalizing, UncaughtException};
use crate::model::Library::{self, *};
use crate::model::MemoryKind::*;

const fn call(library: Library, symbol: &'static str, call: Call) -> Probe {
    Probe { library, symbol, action: Action::Call(call), follows_wrapper: false }
}

const fn hook(library: Library, symbol: &'static str, hook: Hook) -> Probe {
    Probe { library, symbol, action: Action::Hook(hook), follows_wrapper: false }
}

/// Every probe. A cookie names its probe by its index here, which must fit in one byte.
pub static PROBES: LazyLock<Vec<Probe>> = LazyLock::new(|| {
    let mut probes = COMMON_PROBES.to_vec();
    for (allocator, owner) in (0..).zip(ALLOCATORS) {
        probes.extend((0..).zip(owner.hooks()).map(|(index, hook)| Probe {
            library: owner.library(),
            symbol: hook.symbol,
            action: Action::Allocator { allocator, index, hook },
            follows_wrapper: false,
        }));
    }
    assert!(probes.len() <= MAX_PROBES);
    probes
});

pub const MAX_PROBES: usize = 1 << u8::BITS;

const XLA_PREALLOCATION: &str =
    "_ZN15stream_executor27GpuCudaMallocAsyncAllocator29SetStreamAndPreallocateMemoryEPv";

#[rustfmt::skip]
const COMMON_PROBES: &[Probe] = &[
    call(CudaDriver, "cuMemAlloc_v2", Alloc(Plain)),
    call(CudaDriver, "cuMemAllocPitch_v2", AllocPitched),
    call(CudaDriver, "cuMemAllocManaged", Alloc(Managed)),
    call(CudaDriver, "cuMemAllocAsync", Alloc(StreamOrdered)),
    call(CudaDriver, "cuMemAllocAsync_ptsz", Alloc(StreamOrdered)),
    call(CudaDriver, "cuMemAllocFromPoolAsync", AllocFromPool),
    call(CudaDriver, "cuMemAllocFromPoolAsync_ptsz", AllocFromPool),
    call(CudaDriver, "cuMemAllocHost_v2", Alloc(Pinned)),
    call(CudaDriver, "cuMemHostAlloc", Alloc(Pinned)),
    call(CudaDriver, "cuMemHostRegister_v2", Register),
    call(CudaDriver, "cuMemFree_v2", Free(Plain)),
    call(CudaDriver, "cuMemFreeAsync", Free(StreamOrdered)),
    call(CudaDriver, "cuMemFreeAsync_ptsz", Free(StreamOrdered)),
    call(CudaDriver, "cuMemFreeHost", Free(Pinned)),
    call(CudaDriver, "cuMemHostUnregister", Free(Pinned)),
    call(CudaDriver, "cuMemCreate", Create),
    call(CudaDriver, "cuMemRetainAllocationHandle", Retain),
    call(CudaDriver, "cuMemRelease", Release),
    call(CudaDriver, "cuMemMap", Map),
    call(CudaDriver, "cuMemUnmap", Unmap),
    call(CudaDriver, "cuMemAddressReserve", ReserveRange),
    call(CudaDriver, "cuMemAddressFree", FreeRange),
    call(CudaDriver, "cuMemPoolCreate", CreatePool),
    call(CudaDriver, "cuDeviceGetDefaultMemPool", DevicePool),
    call(CudaDriver, "cuDeviceGetMemPool", DevicePool),
    call(CudaDriver, "cuMemGetDefaultMemPool", LocationPool),
    call(CudaDriver, "cuMemGetMemPool", LocationPool),
    call(CudaDriver, "cuDevicePrimaryCtxRetain", RetainPrimaryContext),
    // CUDA's runtimes use the unsuffixed Release and Reset. That Release gets no probe: a runtime
    // that lets go of its contexts as the process exits would erase every leak.
    call(CudaDriver, "cuDevicePrimaryCtxRelease_v2", ReleasePrimaryContext),
    call(CudaDriver, "cuDevicePrimaryCtxReset", ResetPrimaryContext),
    call(CudaDriver, "cuDevicePrimaryCtxReset_v2", ResetPrimaryContext),
    call(CudaDriver, "cuCtxCreate_v2", CreateContext { device_argument: 2 }),
    call(CudaDriver, "cuCtxCreate_v3", CreateContext { device_argument: 4 }),
    call(CudaDriver, "cuCtxCreate_v4", CreateContext { device_argument: 3 }),
    call(CudaDriver, "cuCtxDestroy_v2", DestroyContext),
    hook(CudaDriver, "cuCtxSetCurrent", SetContext),
    hook(CudaDriver, "cuCtxPushCurrent_v2", PushContext),
    hook(CudaDriver, "cuCtxPopCurrent_v2", PopContext),
    hook(CudaDriver, "cuInit", Init),

    // Never cudaGetDevice: PyTorch calls it four times for each allocation.
    call(CudaRuntime, "cudaMalloc", Alloc(Plain)),
    call(CudaRuntime, "cudaMallocPitch", AllocPitched),
    call(CudaRuntime, "cudaMalloc3D", Alloc3d),
    call(CudaRuntime, "cudaMallocManaged", Alloc(Managed)),
    call(CudaRuntime, "cudaMallocAsync", Alloc(StreamOrdered)),
    call(CudaRuntime, "cudaMallocAsync_ptsz", Alloc(StreamOrdered)),
    call(CudaRuntime, "cudaMallocFromPoolAsync", AllocFromPool),
    call(CudaRuntime, "cudaMallocFromPoolAsync_ptsz", AllocFromPool),
    call(CudaRuntime, "cudaMallocHost", Alloc(Pinned)),
    call(CudaRuntime, "cudaHostAlloc", Alloc(Pinned)),
    call(CudaRuntime, "cudaHostRegister", Register),
    call(CudaRuntime, "cudaFree", Free(Plain)),
    call(CudaRuntime, "cudaFreeAsync", Free(StreamOrdered)),
    call(CudaRuntime, "cudaFreeAsync_ptsz", Free(StreamOrdered)),
    call(CudaRuntime, "cudaFreeHost", Free(Pinned)),
    call(CudaRuntime, "cudaHostUnregister", Free(Pinned)),
    call(CudaRuntime, "cudaSetDevice", SetDevice),
    call(CudaRuntime, "cudaDeviceReset", ResetDevice),

    call(Hip, "hipMalloc", Alloc(Plain)),
    call(Hip, "hipExtMallocWithFlags", Alloc(Plain)),
    call(Hip, "hipMallocPitch", AllocPitched),
    call(Hip, "hipMemAllocPitch", AllocPitched),
    call(Hip, "hipMalloc3D", Alloc3d),
    call(Hip, "hipMallocManaged", Alloc(Managed)),
    call(Hip, "hipMallocAsync", Alloc(StreamOrdered)),
    call(Hip, "hipMallocFromPoolAsync", AllocFromPool),
    call(Hip, "hipHostMalloc", Alloc(Pinned)),
    call(Hip, "hipHostAlloc", Alloc(Pinned)),
    call(Hip, "hipMallocHost", Alloc(Pinned)),
    call(Hip, "hipMemAllocHost", Alloc(Pinned)),
    call(Hip, "hipHostRegister", Register),
    call(Hip, "hipFree", Free(Plain)),
    call(Hip, "hipFreeAsync", Free(StreamOrdered)),
    call(Hip, "hipHostFree", Free(Pinned)),
    call(Hip, "hipFreeHost", Free(Pinned)),
    call(Hip, "hipHostUnregister", Free(Pinned)),
    call(Hip, "hipMemCreate", Create),
    call(Hip, "hipMemRetainAllocationHandle", Retain),
    call(Hip, "hipMemRelease", Release),
    call(Hip, "hipMemMap", Map),
    call(Hip, "hipMemUnmap", Unmap),
    call(Hip, "hipMemAddressReserve", ReserveRange),
    call(Hip, "hipMemAddressFree", FreeRange),
    call(Hip, "hipMemPoolCreate", CreatePool),
    call(Hip, "hipDeviceGetDefaultMemPool", DevicePool),
    call(Hip, "hipSetDevice", SetDevice),
    call(Hip, "hipDeviceReset", ResetDevice),

    hook(TorchOperators, "_ZN5torch8autograd8profiler25record_function_enter_newE*", RangeEnter),
    hook(TorchOperators, "_ZN5torch8autograd8profilerL24record_function_exit_newE*", RangeExit),
    hook(TorchOperators, "_ZN2at14RecordFunctionC1ENS_11RecordScopeE", RecordCreated),
    hook(TorchOperators, "_ZN2at14RecordFunction3endEv", RecordEnded),
    hook(TorchOperators, "_ZN5torch8autograd6Engine7executeE*", BackwardEnter),
    hook(TorchOperators, "_ZN5torch8autograd6Engine7executeE*", BackwardLeave),

    hook(Xla, XLA_PREALLOCATION, PreallocationEnter),
    hook(Xla, XLA_PREALLOCATION, PreallocationLeave),

    // The settings' parser has changed its class and its argument, and moved to libc10.
    hook(Torch, "_ZN3c10*AllocatorConfig9parseArgsEPKc", ParseSettings(StringType::Pointer)),
    hook(Torch, "_ZN3c10*AllocatorConfig9parseArgsERKSt8optionalINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEE", ParseSettings(StringType::Optional)),
    hook(Torch, "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig9parseArgsERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE", ParseSettings(StringType::String)),
    hook(Torch, "_ZN3c10*NativeCachingAllocator17setMemoryFractionEda", SetMemoryFraction),
    hook(Torch, "_ZN3c10*NativeCachingAllocator17setMemoryFractionEdi", SetMemoryFraction),
    hook(Torch, "_ZN3c10*NativeCachingAllocator10emptyCacheEv", EmptyCache { takes_pool: false }),
    hook(Torch, "_ZN3c10*NativeCachingAllocator10emptyCacheESt4pairIyyE", EmptyCache { takes_pool: true }),

    hook(Python, cpython::TYPE_SYMBOL, CodeFreed),
    hook(Python, "Py_GetCopyright", Region),
    // Each build inlines some of these into the others.
    Probe { follows_wrapper: true, ..hook(Python, "Py_FinalizeEx", Ending(Finalizing)) },
    hook(Python, "Py_Exit", Ending(Finalizing)),
    hook(Python, "PyErr_Print", Ending(UncaughtException)),
    hook(Python, "PyErr_PrintEx", Ending(UncaughtException)),
    hook(Python, "_Py_HandleSystemExit*", Ending(UncaughtException)),
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::memory_kind_by_name;

    #[test]
    fn each_allocator_has_a_framework_library_of_its_own() {
        for allocator in ALLOCATORS {
            let library = allocator.library();
            let probes = PROBES.iter().filter(|probe| {
                probe.library == library && matches!(probe.action, Action::Allocator { .. })
            });
            assert!(library.is_framework(), "{library:?}");
            assert_eq!(probes.count(), allocator.hooks().len(), "{library:?}");
        }
    }

    #[test]
    fn the_findings_know_each_functions_kind_of_memory() {
        for probe in PROBES.iter() {
            let kind = match probe.action {
                Action::Call(Alloc(kind)) => kind,
                Action::Call(AllocFromPool) => StreamOrdered,
                Action::Call(Register) => Pinned,
                _ => Plain,
            };
            assert_eq!(memory_kind_by_name(probe.symbol), kind, "{}", probe.symbol);
        }
    }

    #[test]
    fn code_that_may_throw_has_no_return_probe() {
        for probe in PROBES.iter().filter(|probe| matches!(probe.action, Action::Call(_))) {
            assert!(probe.library.is_gpu_api(), "{}", probe.symbol);
        }
    }
}
