use std::time::{Duration, Instant};

use bytemuck::Zeroable as _;
use memprof_common::{Hit, Name};

use super::hooks::BfcMethod::{self, *};
use super::hooks::{BfcDecoder, HOOKS};
use super::*;
use crate::allocator::interface::Allocator as _;
use crate::allocator::{Totals, WORD};
use crate::fuzzing::Heap;
use crate::model::{Counts, Device, EventKind, PeakStat};

const VTABLE: u64 = 0x7f00_0000_1010;
const LIMIT: u64 = 1 << 30;
const THIS: u64 = 0xf0;
const LABEL: u64 = 0x7f00_0000_2000;

fn text<const WORDS: usize>(bytes: &[u8]) -> [u64; WORDS] {
    let mut words = [0; WORDS];
    bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
    words
}

/// An allocator with a short libc++ name. `tail` is its stats from `bytes_reserved` on.
fn object(name: &str, tail: &[u64]) -> Vec<u64> {
    let name: [u64; 3] = text(&[&[2 * name.len() as u8], name.as_bytes()].concat());
    let stats = [7, 1024, 4096, 2048, LIMIT, 1];
    let mut words = [&[VTABLE, 0, LIMIT][..], &name, &stats, tail].concat();
    words.resize(32, 0);
    words
}

fn search_all(heap: &Heap) -> Vec<BfcAllocator> {
    let mut ranges = Vec::from_iter(Some(Heap::BASE..Heap::BASE + heap.0.len() as u64 * WORD));
    let (deadline, mut found) = (Instant::now() + Duration::from_secs(3600), Vec::new());
    search(heap, &[VTABLE], &mut ranges, deadline, &mut found);
    assert_eq!(ranges, []);
    found
}

fn all_totals(words: Vec<u64>) -> Vec<Totals> {
    let heap = Heap(words);
    search_all(&heap).iter().map(|found| found.totals(&heap).unwrap()).collect()
}

fn totals(device: Device, reserved: Option<PeakStat>) -> Totals {
    let counts = Counts { allocations: 7, ..Counts::default() };
    Totals { device, allocated: PeakStat { current: 1024, peak: 4096 }, reserved, counts }
}

#[test]
fn the_pool_size_is_read_in_each_layout_of_the_stats() {
    let pool = Some(PeakStat { current: 1 << 20, peak: 2 << 20 });
    for (words_before, reserved) in [(5, pool), (6, pool), (10, None)] {
        let tail = [vec![0; words_before], vec![1 << 20, 1, 2 << 20, 1]].concat();
        assert_eq!(all_totals(object("GPU_1_bfc", &tail)), [totals(Device::Gpu(1), reserved)]);
    }
}

#[test]
fn a_name_behind_a_pointer_is_read_in_either_standard_library() {
    let address = Heap::BASE + 32 * WORD;
    for string in [[address, 9, 0], [33, 9, address]] {
        let mut words = object("", &[]);
        words[3..6].copy_from_slice(&string);
        words.extend(text::<2>(b"GPU_3_bfc"));
        assert_eq!(all_totals(words), [totals(Device::Gpu(3), None)]);
    }
}

#[test]
fn adjacent_allocators_are_each_found_once() {
    let words = [object("GPU_0_bfc", &[]), object("gpu_host_bfc", &[])].concat();
    assert_eq!(all_totals(words), [totals(Device::Gpu(0), None), totals(Device::Cpu, None)]);
}

#[test]
fn an_object_that_breaks_an_invariant_is_not_an_allocator() {
    for (index, word, what) in [
        (2, LIMIT + 1, "`memory_limit_` differs from `bytes_limit`"),
        (3, 0, "no name"),
        (7, 1000, "bytes in use are not whole chunks"),
        (7, 8192, "bytes in use exceed their peak"),
        (8, 2 * LIMIT, "the peak exceeds the limit"),
        (11, 0, "no limit"),
        (12, 256, "`bytes_reserved` is set"),
    ] {
        let mut words = object("GPU_0_bfc", &[]);
        words[index] = word;
        assert_eq!(search_all(&Heap(words)), [], "{what}");
    }
}

#[test]
fn an_allocator_is_dead_once_its_vtable_pointer_changes() {
    let mut heap = Heap(object("GPU_0_bfc", &[]));
    let found = search_all(&heap)[0];
    assert!(found.is_alive(&heap));
    heap.0[0] = 0;
    assert!(!found.is_alive(&heap));
}

#[test]
fn a_search_past_its_deadline_leaves_the_ranges_for_next_time() {
    let (heap, range) = (Heap(object("GPU_0_bfc", &[])), Heap::BASE..Heap::BASE + 32 * WORD);
    let (mut ranges, mut found) = (vec![range.clone()], Vec::new());
    search(&heap, &[VTABLE], &mut ranges, Instant::now(), &mut found);
    assert_eq!((ranges, found), (vec![range], vec![]));
}

#[test]
fn an_allocators_name_gives_its_device() {
    for (name, device) in [
        ("GPU_1_bfc", Some(Device::Gpu(1))),
        ("GPU_collectivememory_12_bfc", Some(Device::Gpu(12))),
        ("gpu_host_bfc", Some(Device::Cpu)),
        ("bfc_cpu_allocator_for_gpu", Some(Device::Cpu)),
        ("TPU_0_bfc", None),
    ] {
        assert_eq!(named_device(name), device, "{name}");
    }
}

#[test]
fn the_plugins_name_gives_the_vendor() {
    let paths = ["/v/xla_cuda_plugin.so", "/v/xla_rocm_plugin.so", "/v/xla_cuda_plugin.py"];
    assert_eq!(
        paths.map(|path| Bfc.pool_library_vendor(path)),
        [Some(Vendor::Nvidia), Some(Vendor::Amd), None]
    );
}

fn call(
    decoder: &mut BfcDecoder,
    thread: u32,
    method: BfcMethod,
    arguments: &[u64],
) -> Option<EventKind> {
    let mut hit = Hit::zeroed();
    hit.header.thread = thread;
    hit.arguments[..arguments.len()].copy_from_slice(arguments);
    decoder.decode(HOOKS.iter().position(|(known, _)| *known == method).unwrap(), &hit)
}

#[test]
fn the_labels_length_separates_an_allocation_from_a_free_in_either_register() {
    let trace = |first, second| {
        call(&mut BfcDecoder::default(), 1, Trace, &[THIS, first, second, 0xa0, 1000, 1024])
    };
    let (device, address, size, totals) = (Device::Cpu, 0xa0, 1024, None);
    assert_eq!(trace(16, LABEL), Some(EventKind::Alloc { device, address, size, totals }));
    assert_eq!(trace(LABEL, 18), Some(EventKind::Free { device, address, size, totals }));
    assert_eq!(trace(17, LABEL), None);
}

#[test]
fn a_grant_takes_the_size_of_its_own_threads_request_rounded_up() {
    let decoder = &mut BfcDecoder::default();
    call(decoder, 1, Request, &[THIS, 64, 257]);
    call(decoder, 2, Request, &[THIS, 64, 9000]);
    assert_eq!(
        call(decoder, 1, Grant, &[THIS, 16, LABEL, 0xa0]),
        Some(EventKind::Alloc { device: Device::Cpu, address: 0xa0, size: 512, totals: None })
    );
    assert_eq!(call(decoder, 1, Grant, &[THIS, 16, LABEL, 0xb0]), None);
    decoder.on_thread_exit(2);
    assert_eq!(call(decoder, 2, Grant, &[THIS, 16, LABEL, 0xc0]), None);
}

#[test]
fn an_unnamed_allocator_is_on_an_unknown_gpu_once_a_gpu_api_is_loaded() {
    let decoder = &mut BfcDecoder::default();
    let oom = |device| Some(EventKind::OutOfMemory { device, size: 4096, totals: None });
    assert_eq!(call(decoder, 1, Oom, &[THIS, 4096]), oom(Device::Cpu));
    decoder.on_gpu_api_loaded();
    assert_eq!(call(decoder, 1, Oom, &[THIS, 4096]), oom(Device::UnknownGpu));
    decoder.on_name(&Name { object: THIS, inline: text(b"\x12GPU_5_bfc"), ..Name::zeroed() });
    assert_eq!(call(decoder, 1, Oom, &[THIS, 4096]), oom(Device::Gpu(5)));
}
