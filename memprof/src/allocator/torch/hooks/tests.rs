use bytemuck::Zeroable as _;

use super::TorchFunction::*;
use super::*;

/// `cuda:2`, with garbage in the register's upper bytes.
const CUDA_2: u64 = 0xdead_beef_0201;
const TOTALS: Option<PoolTotals> = Some(PoolTotals { allocated: 4096, reserved: 8192 });

fn call(
    decoder: &mut TorchDecoder,
    thread: u32,
    function: TorchFunction,
    arguments: &[u64],
) -> Option<EventKind> {
    let mut hit = Hit::zeroed();
    hit.header.thread = thread;
    hit.arguments[..arguments.len()].copy_from_slice(arguments);
    decoder.decode(HOOKS.iter().position(|(known, _)| *known == function).unwrap(), &hit)
}

fn call_once(function: TorchFunction, arguments: &[u64]) -> Option<EventKind> {
    call(&mut TorchDecoder::default(), 1, function, arguments)
}

#[test]
fn the_sign_of_the_size_separates_an_allocation_from_a_free() {
    let report = |size: i64| call_once(ReportUsage, &[0xa0, size as u64, 4096, 8192, CUDA_2]);
    let (device, address, size, totals) = (Device::Gpu(2), 0xa0, 512, TOTALS);
    assert_eq!(report(512), Some(EventKind::Alloc { device, address, size, totals }));
    assert_eq!(report(-512), Some(EventKind::Free { device, address, size, totals }));
    assert_eq!(report(0), None);
}

#[test]
fn only_cpu_cuda_and_hip_devices_are_decoded() {
    const XPU: u64 = 12;
    let devices = [0xff00, CUDA_2, 0x0706, 0xff01, XPU].map(decode_device);
    let known = [Device::Cpu, Device::Gpu(2), Device::Gpu(7), Device::UnknownGpu].map(Some);
    assert_eq!((&devices[..4], devices[4]), (&known[..], None));
}

#[test]
fn a_host_block_that_the_profiler_reports_again_counts_once() {
    let decoder = &mut TorchDecoder::default();
    let host =
        |address| Some(EventKind::Alloc { device: Device::Cpu, address, size: 64, totals: None });
    assert_eq!(call(decoder, 1, HostAlloc, &[0xf0, 0xa0, 64]), host(0xa0));
    // Another thread's shared memory comes between the two reports.
    assert_eq!(call(decoder, 2, ReportUsage, &[0xb0, 64, 1, 1, 0]), host(0xb0));
    assert_eq!(call(decoder, 1, ReportUsage, &[0xa0, 64, 1, 1, 0]), None);
}

#[test]
fn an_address_reused_after_a_host_free_is_a_new_block() {
    let decoder = &mut TorchDecoder::default();
    let (device, address, totals) = (Device::Cpu, 0xa0, None);
    call(decoder, 1, HostAlloc, &[0xf0, address, 64]);
    assert_eq!(
        call(decoder, 1, HostFree, &[0xf0, address]),
        Some(EventKind::Free { device, address, size: 0, totals })
    );
    assert_eq!(
        call(decoder, 1, ReportUsage, &[address, 32, 0, 0, 0]),
        Some(EventKind::Alloc { device, address, size: 32, totals })
    );
}

#[test]
fn a_gpu_oom_carries_the_pools_totals() {
    assert_eq!(
        call_once(ReportOom, &[1 << 30, 4096, 8192, CUDA_2]),
        Some(EventKind::OutOfMemory { device: Device::Gpu(2), size: 1 << 30, totals: TOTALS })
    );
}

#[test]
fn a_host_oom_is_reported_by_only_one_of_its_two_hooks() {
    assert_eq!(
        call_once(HostOom, &[0xf0, 1 << 40]),
        Some(EventKind::OutOfMemory { device: Device::Cpu, size: 1 << 40, totals: None })
    );
    assert_eq!(call_once(ReportOom, &[1 << 40, 0, 0, 0]), None);
}

#[test]
fn after_the_first_request_only_those_that_are_not_implied_are_sent() {
    let (decoder, device) = (&mut TorchDecoder::default(), Device::Gpu(2));
    let mut sent = |signed_size: i64, register, size, stream| {
        let arguments = [0xa0, signed_size as u64, 4096, 8192, register, 0];
        let mut hit = Hit { arguments, ..Hit::zeroed() };
        BlockRequest { size, stream }.store(&mut hit.arguments);
        let decoded = decoder.decode(0, &hit).unwrap();
        decoder.request(&hit, &decoded)
    };
    let known = |size, stream| Some(Request::encode(Some(Request { size, stream }), device));
    assert_eq!(sent(512, 0, 100, 0), None, "on the host");
    assert_eq!(sent(-512, CUDA_2, 100, 0), None, "a free");
    assert_eq!(sent(512, CUDA_2, 512, 0), known(512, 0));
    assert_eq!(sent(512, CUDA_2, 512, 0), None);
    assert_eq!(sent(512, CUDA_2, 100, 0), known(100, 0));
    assert_eq!(sent(512, CUDA_2, 512, 7), known(512, 7));
    assert_eq!(sent(512, CUDA_2, 0, 0), Some(Request::encode(None, device)));
}
