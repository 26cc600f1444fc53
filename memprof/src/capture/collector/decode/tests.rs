use memprof_common::{Cookie, Flags, Header, Hit, Name, Return};
use proptest::prelude::*;

use super::*;
use crate::capture::collector::probes::PROBES;
use crate::model::{Device, DriverChange, MemoryKind, Vendor};

/// Feeds a decoder as the probes on one process would.
#[derive(Default)]
struct Job {
    decoder: Decoder,
    time: u64,
    events: Vec<EventKind>,
}

impl Job {
    fn hit(&mut self, thread: u32, symbol: &str, arguments: [u64; 6]) -> Hit {
        let row = PROBES.iter().position(|probe| probe.symbol.ends_with(symbol)).unwrap();
        self.hit_row(thread, row, arguments)
    }

    fn hook(&mut self, thread: u32, hook: Hook) {
        let row = PROBES.iter().position(|probe| probe.action == Action::Hook(hook)).unwrap();
        self.hit_row(thread, row, [0; 6]);
    }

    fn hit_row(&mut self, thread: u32, row: usize, arguments: [u64; 6]) -> Hit {
        self.time += 1;
        let header = Header {
            time: self.time,
            cookie: Cookie::new(1, row as u8, Flags::NONE, 0),
            thread,
            ..bytemuck::Zeroable::zeroed()
        };
        let hit = Hit { header, arguments, python_stack: 0 };
        self.feed(Record::Hit(hit));
        hit
    }

    /// `depth` is how far down the stack the call is.
    fn enter(&mut self, thread: u32, symbol: &str, [first, second]: [u64; 2], depth: u64) -> Hit {
        self.hit(thread, symbol, [first, second, 0, 0, 0, 1000 - depth])
    }

    fn leave(&mut self, entry: Hit, status: u64, result: u64) {
        self.feed(Record::Return(Return { entry, time: self.time, status, result, extra: 0 }));
    }

    fn feed(&mut self, record: Record) {
        let probe = &PROBES[usize::from(record.header().cookie.probe())];
        self.decoder.decode(&record, probe, &mut |kind| self.events.push(kind));
    }

    fn changes(&self) -> Vec<DriverChange> {
        self.events
            .iter()
            .filter_map(
                |kind| if let EventKind::Driver(change) = kind { Some(*change) } else { None },
            )
            .collect()
    }
}

fn allocated(device: Device, address: u64) -> DriverChange {
    DriverChange::Allocated { device, context: 0, kind: MemoryKind::Plain, address, size: 64 }
}

#[test]
fn a_free_goes_before_another_threads_reuse_of_its_address() {
    let mut job = Job::default();
    let free = job.enter(1, "cuMemFree_v2", [0xa0, 0], 0);
    let allocation = job.enter(2, "cuMemAlloc_v2", [1, 64], 0);
    job.leave(allocation, 0, 0xa0);
    job.leave(free, 0, 0);
    let freed = DriverChange::Freed { kind: MemoryKind::Plain, address: 0xa0 };
    assert_eq!(job.changes(), [freed, allocated(Device::Gpu(0), 0xa0)]);
}

#[test]
fn a_failed_free_frees_nothing() {
    let mut job = Job::default();
    let free = job.enter(1, "cudaFree", [0xa0, 0], 0);
    job.leave(free, 1, 0);
    assert!(matches!(job.events[..], [EventKind::Call { status: 1, .. }]));
}

#[test]
fn a_call_whose_return_was_missed_does_not_swallow_later_ones() {
    let mut job = Job::default();
    job.enter(1, "cudaMalloc", [1, 64], 50);
    let next = job.enter(1, "cuMemAlloc_v2", [1, 64], 10);
    job.leave(next, 0, 0xb0);
    assert_eq!(job.changes(), [allocated(Device::Gpu(0), 0xb0)]);
}

#[test]
fn after_a_late_attach_set_device_reveals_a_contexts_device() {
    let mut job = Job::default();
    job.decoder.library_probed(Library::CudaDriver, true);
    let allocate = |job: &mut Job, address| {
        job.hit(2, "cuCtxSetCurrent", [0xc0; 6]);
        let entry = job.enter(2, "cuMemAlloc_v2", [1, 64], 0);
        job.leave(entry, 0, address);
    };
    allocate(&mut job, 0xa0);
    let set_device = job.enter(1, "cudaSetDevice", [3, 0], 0);
    job.hit(1, "cuCtxSetCurrent", [0xc0; 6]);
    job.leave(set_device, 0, 0);
    allocate(&mut job, 0xb0);
    assert_eq!(
        job.changes(),
        [allocated(Device::UnknownGpu, 0xa0), allocated(Device::Gpu(3), 0xb0)]
    );
}

#[test]
fn a_runtime_call_and_the_driver_call_inside_it_are_one_allocation() {
    let mut job = Job::default();
    let outer = job.enter(1, "cudaMalloc", [1, 64], 0);
    let retain = job.enter(1, "cuDevicePrimaryCtxRetain", [1, 0], 10);
    job.leave(retain, 0, 0xc0);
    let inner = job.enter(1, "cuMemAlloc_v2", [1, 64], 10);
    job.leave(inner, 0, 0xa0);
    job.leave(outer, 0, 0xa0);
    let device = Device::Gpu(0);
    assert_eq!(job.changes(), [DriverChange::ContextOpened { device }, allocated(device, 0xa0)]);
    assert_eq!(job.events.iter().filter(|kind| matches!(kind, EventKind::Call { .. })).count(), 1);
}

#[test]
fn set_device_affects_only_its_own_thread() {
    let mut job = Job::default();
    let set_device = job.enter(1, "cudaSetDevice", [3, 0], 0);
    job.leave(set_device, 0, 0);
    for (thread, address) in [(1, 0xa0), (2, 0xb0)] {
        let entry = job.enter(thread, "cudaMalloc", [1, 64], 0);
        job.leave(entry, 0, address);
    }
    assert_eq!(job.changes(), [allocated(Device::Gpu(3), 0xa0), allocated(Device::Gpu(0), 0xb0)]);
}

#[test]
fn a_primary_context_closes_at_its_last_release() {
    let mut job = Job::default();
    for _ in 0..2 {
        let retain = job.enter(1, "cuDevicePrimaryCtxRetain", [1, 2], 0);
        job.leave(retain, 0, 0xc0);
    }
    let device = Device::Gpu(2);
    let changes = [
        DriverChange::ContextOpened { device },
        DriverChange::ContextClosed { device, context: 0 },
    ];
    for count in [1, 2] {
        let release = job.enter(1, "cuDevicePrimaryCtxRelease_v2", [2, 0], 0);
        job.leave(release, 0, 0);
        assert_eq!(job.changes(), changes[..count]);
    }
}

#[test]
fn xlas_preallocation_is_a_note_and_its_other_allocations_count() {
    let take_and_free = |job: &mut Job, thread, address| {
        let entry = job.enter(thread, "cuMemAllocFromPoolAsync", [1, 6 << 20], 0);
        job.leave(entry, 0, address);
        let entry = job.enter(thread, "cuMemFreeAsync", [address, 0], 0);
        job.leave(entry, 0, 0);
    };
    for preallocates in [true, false] {
        let mut job = Job::default();
        job.hook(1, Hook::PreallocationEnter);
        take_and_free(&mut job, 2, 0xb0);
        if preallocates {
            take_and_free(&mut job, 1, 0xa0);
        }
        job.hook(1, Hook::PreallocationLeave);
        take_and_free(&mut job, 1, 0xa0);

        assert_eq!(job.changes().len(), 4);
        let notes = format!("{:?}", job.events).matches("XLA preallocated 6 MiB").count();
        assert_eq!(notes, usize::from(preallocates));
    }
}

#[test]
fn the_context_probe_is_needed_unless_there_is_only_one_context_to_choose() {
    let needs_probe = |list: Option<&str>, files: &[u32], last_call: (&str, u64)| {
        let (mut job, mut visibility) = (Job::default(), Visibility::unrestricted(Vendor::Nvidia));
        visibility.variables.extend(list.map(|it| ("CUDA_VISIBLE_DEVICES".into(), it.into())));
        visibility.device_files = Some(files.to_vec());
        job.decoder.on_visibility(&visibility);
        assert!(job.decoder.needs_context_probe());
        (0..1000).for_each(|_| job.hook(1, Hook::SetContext));
        job.enter(1, last_call.0, [1, last_call.1], 0);
        job.decoder.needs_context_probe()
    };
    let retain = |ordinal| ("cuDevicePrimaryCtxRetain", ordinal);
    assert!(!needs_probe(Some("3"), &[0, 3], retain(0)));
    assert!(!needs_probe(None, &[3], retain(0)));
    assert!(needs_probe(None, &[0, 3], retain(0)));
    assert!(needs_probe(Some("0,1"), &[0, 3], retain(0)));
    assert!(needs_probe(Some("3"), &[0, 3], retain(1)));
    assert!(needs_probe(Some("3"), &[3], ("cuCtxCreate_v2", 0)));
}

#[test]
fn a_pitched_allocation_takes_its_pitch_times_its_height() {
    let mut job = Job::default();
    let entry = job.hit(1, "cuMemAllocPitch_v2", [1, 2, 100, 30, 4, 1000]);
    job.feed(Record::Return(Return { entry, time: 2, status: 0, result: 0xa0, extra: 512 }));
    assert!(matches!(job.changes()[..], [DriverChange::Allocated { size: 15_360, .. }]));
}

#[test]
fn physical_memory_is_on_the_device_that_its_properties_name() {
    for (location, device) in [(5 << 32 | 1, Device::Gpu(5)), (5 << 32 | 3, Device::Cpu)] {
        let mut job = Job::default();
        let entry = job.enter(1, "cuMemCreate", [1, 64], 0);
        job.feed(Record::Return(Return { entry, time: 2, status: 0, result: 7, extra: location }));
        assert_eq!(job.changes(), [DriverChange::Created { device, handle: 7, size: 64 }]);
    }
}

#[test]
fn where_bfcs_hook_is_inlined_a_request_and_its_grant_make_an_allocation() {
    let mut job = Job::default();
    let request = job.hit(1, "AllocationAttributesE", [0xf0, 64, 1000, 0, 0, 0]);
    let mut name = Name { header: request.header, object: 0xf0, ..bytemuck::Zeroable::zeroed() };
    name.behind_first_word[..9].copy_from_slice(b"GPU_2_bfc");
    job.feed(Record::Name(Box::new(name)));
    job.hit(1, "*PKv", [0xf0, 0, 0, 0xa0, 0, 0]);
    assert_eq!(
        job.events,
        [EventKind::Alloc { device: Device::Gpu(2), address: 0xa0, size: 1024, totals: None }]
    );
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    /// The job controls the registers.
    #[test]
    fn no_record_makes_it_panic(records in prop::collection::vec((0..PROBES.len(), 0..3_u32, any::<[u64; 8]>(), any::<bool>()), 0..300)) {
        let mut job = Job::default();
        for (row, thread, [a, b, c, d, e, f, result, extra], returns) in records {
            let entry = job.hit_row(thread, row, [a, b, c, d, e, f]);
            if returns {
                job.feed(Record::Return(Return { entry, time: 0, status: 0, result, extra }));
            }
        }
    }
}

#[test]
fn emptying_one_private_pool_is_not_a_call_of_empty_cache() {
    let mut job = Job::default();
    job.hit(1, "emptyCacheESt4pairIyyE", [0xf0, 0, 3, 0, 0, 0]);
    assert_eq!(job.events, []);
    job.hit(1, "emptyCacheESt4pairIyyE", [0xf0, 0, 0, 9, 9, 9]);
    job.hit(1, "emptyCacheEv", [0xf0, 9, 9, 9, 9, 9]);
    assert_eq!(job.events, vec![Fact::from(Extension::EmptyCache).into(); 2]);
}
