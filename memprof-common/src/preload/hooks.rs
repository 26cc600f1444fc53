//! The library's hooks. A record's cookie names its hook by its index in [`HOOKS`], and the
//! collector decodes it as it would that function's probe.

use self::Action::*;
use self::Group::*;
use crate::{ExtraRead, Flags, StringType};

#[derive(Clone, Copy, Debug)]
pub struct Hook {
    /// A symbol's name, in which one `*` stands for any text.
    pub symbol: &'static str,
    pub place: Place,
    pub group: Group,
    pub action: Action,
    pub flags: Flags,
    /// See [`Cookie::parameter`](crate::Cookie::parameter).
    pub parameter: u16,
}

/// Which pointers to a function are redirected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The relocations of every library that uses PyTorch.
    TorchImport,
    /// The relocations of the library that has PyTorch's GPU allocator.
    AllocatorImport,
    /// That library's virtual tables.
    AllocatorMethod,
    /// What that library looks up in the driver.
    DriverLookup,
    DriverImport,
    InterpreterImport,
    /// No relocation has it: another hook reports it, or the library installs it by name.
    Nowhere,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    /// PyTorch's blocks, ranges and backward passes, at level `tensor`.
    Tensor,
    Oom,
    /// The allocator's settings, and `empty_cache()`.
    Pool,
    /// PyTorch's own calls of CUDA or HIP.
    Driver,
    /// The interpreter's state, and the process's end.
    Process,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Report the entry.
    Enter,
    /// Report the entry and the return of a C API's function.
    Call,
    RangeEnter,
    /// `RecordFunction::end`, which every profiled operator calls too.
    RangeExit,
    BackwardEnter,
    BackwardLeave,
    /// The first call of the GPU's runtime, in which the driver reads the environment.
    Init,
    /// The driver's `getenv`, which shows that it starts.
    DriverGetenv,
    Dlsym,
    /// symbol, &function
    DriverEntryPoint,
    CodeFreed,
    // What CPython calls at its end, since its own functions are called without a relocation.
    Getenv,
    Fflush,
    Sigaction,
    Kill,
    Abort,
    // What those report.
    Finalizing,
    UncaughtException,
}

/// The stems of the libraries that eBPF probes, at whose loading the job is held.
pub const PROBED_LIBRARIES: [&str; 10] = [
    "libcuda",
    "libcudart",
    "libamdhip64",
    "libc10",
    "libc10_cuda",
    "libc10_hip",
    "libtorch_cpu",
    "libtensorflow_framework",
    "xla_cuda_plugin",
    "xla_rocm_plugin",
];

const STACKS: Flags = Flags::PYTHON_STACK.with(Flags::NATIVE_STACK);
const ALLOCATES: Flags = STACKS.with(Flags::READ_RESULT);
const CREATES: Flags = ALLOCATES.with(Flags::EXTRA_READ);
/// `CUmemAllocationProp::location` (cuda.h).
const LOCATION: u16 = ExtraRead { argument: 2, offset: 8 }.to_parameter();

const fn torch(symbol: &'static str, group: Group, action: Action, flags: Flags) -> Hook {
    Hook { symbol, place: Place::TorchImport, group, action, flags, parameter: 0 }
}

const fn parser(symbol: &'static str, argument: StringType) -> Hook {
    Hook { parameter: argument as u16, ..torch(symbol, Pool, Enter, Flags::STRING_ARGUMENT) }
}

const fn method(symbol: &'static str, flags: Flags) -> Hook {
    Hook { place: Place::AllocatorMethod, ..torch(symbol, Pool, Enter, flags) }
}

const fn call(symbol: &'static str, flags: Flags) -> Hook {
    torch(symbol, Driver, Call, flags)
}

const fn looked_up(symbol: &'static str, flags: Flags) -> Hook {
    Hook { place: Place::DriverLookup, ..call(symbol, flags) }
}

const fn at(place: Place, symbol: &'static str, group: Group, action: Action) -> Hook {
    Hook { place, ..torch(symbol, group, action, Flags::NONE) }
}

#[rustfmt::skip]
pub const HOOKS: &[Hook] = &[
    torch("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", Tensor, Enter, Flags::PYTHON_STACK.with(Flags::BLOCK_REQUEST)),
    torch("_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm", Tensor, Enter, Flags::PYTHON_STACK),
    torch("_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv", Tensor, Enter, Flags::NONE),
    torch("_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE", Oom, Enter, STACKS.with(Flags::HOLD)),
    torch("_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm", Oom, Enter, STACKS),
    torch("_ZN5torch8autograd8profiler25record_function_enter_newE*", Tensor, RangeEnter, Flags::TEXT_ARGUMENT),
    torch("_ZN2at14RecordFunction3endEv", Tensor, RangeExit, Flags::NONE),
    torch("_ZN5torch8autograd6Engine7executeE*", Tensor, BackwardEnter, Flags::PYTHON_STACK),
    at(Place::Nowhere, "", Tensor, BackwardLeave),

    parser("_ZN3c10*AllocatorConfig9parseArgsEPKc", StringType::Pointer),
    parser("_ZN3c10*AllocatorConfig9parseArgsERKSt8optionalINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEE", StringType::Optional),
    parser("_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig9parseArgsERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE", StringType::String),
    method("_ZN3c10*NativeCachingAllocator17setMemoryFractionEda", Flags::HOLD),
    method("_ZN3c10*NativeCachingAllocator17setMemoryFractionEdi", Flags::HOLD),
    method("_ZN3c10*NativeCachingAllocator10emptyCacheEv", Flags::NONE),
    method("_ZN3c10*NativeCachingAllocator10emptyCacheESt4pairIyyE", Flags::NONE),

    torch("cudaGetDeviceCount", Driver, Init, Flags::NONE),
    call("cudaSetDevice", Flags::NONE),
    call("cudaMalloc", ALLOCATES),
    call("cudaMallocAsync", ALLOCATES.with(Flags::FREQUENT)),
    call("cudaHostAlloc", ALLOCATES),
    call("cudaHostRegister", STACKS),
    call("cudaFree", Flags::NONE),
    call("cudaFreeAsync", Flags::NONE),
    call("cudaFreeHost", Flags::NONE),
    call("cudaHostUnregister", Flags::NONE),
    Hook { parameter: LOCATION, ..looked_up("cuMemCreate", CREATES) },
    looked_up("cuMemRelease", Flags::NONE),
    looked_up("cuMemMap", Flags::NONE),
    looked_up("cuMemUnmap", Flags::NONE),
    looked_up("cuMemAddressReserve", Flags::READ_RESULT),
    looked_up("cuMemAddressFree", Flags::NONE),
    at(Place::DriverImport, "getenv", Driver, DriverGetenv),
    at(Place::AllocatorImport, "dlsym", Driver, Dlsym),
    at(Place::AllocatorImport, "cudaGetDriverEntryPoint*", Driver, DriverEntryPoint),

    torch("hipGetDeviceCount", Driver, Init, Flags::NONE),
    call("hipSetDevice", Flags::NONE),
    call("hipMalloc", ALLOCATES),
    call("hipMallocAsync", ALLOCATES.with(Flags::FREQUENT)),
    call("hipHostMalloc", ALLOCATES),
    call("hipHostRegister", STACKS),
    call("hipFree", Flags::NONE),
    call("hipFreeAsync", Flags::NONE),
    call("hipHostFree", Flags::NONE),
    call("hipHostUnregister", Flags::NONE),
    Hook { parameter: LOCATION, ..call("hipMemCreate", CREATES) },
    call("hipMemRelease", Flags::NONE),
    call("hipMemMap", Flags::NONE),
    call("hipMemUnmap", Flags::NONE),
    call("hipMemAddressReserve", Flags::READ_RESULT),
    call("hipMemAddressFree", Flags::NONE),

    at(Place::Nowhere, "", Process, CodeFreed),
    at(Place::InterpreterImport, "getenv", Process, Getenv),
    at(Place::InterpreterImport, "fflush", Process, Fflush),
    at(Place::InterpreterImport, "sigaction", Process, Sigaction),
    at(Place::InterpreterImport, "kill", Process, Kill),
    at(Place::InterpreterImport, "abort", Process, Abort),
    at(Place::Nowhere, "", Process, Finalizing),
    at(Place::Nowhere, "", Process, UncaughtException),
];

const _: () = assert!(HOOKS.len() <= u64::BITS as usize);

/// The first hook that has `action`.
pub const fn hook_index(action: Action) -> usize {
    let mut index = 0;
    while HOOKS[index].action as u8 != action as u8 {
        index += 1;
    }
    index
}

/// Whether a symbol's name fits a pattern. A name with a dot is a fragment such as `.cold`, which
/// is not entered with the arguments.
pub fn matches(pattern: &str, name: &[u8]) -> bool {
    // Most names differ at once, and PyTorch imports tens of thousands.
    let same = pattern.bytes().zip(name).take_while(|&(wanted, &byte)| wanted == byte).count();
    match pattern.as_bytes()[same..].split_first() {
        Some((b'*', suffix)) => name.ends_with(suffix) && !name.contains(&b'.'),
        Some(_) => false,
        None => same == name.len(),
    }
}
