//! Random events for property tests.

use proptest::prelude::*;

use super::DriverChange::*;
use super::*;

/// A number that is mostly small, so that addresses and handles repeat, and sometimes extreme.
fn number() -> impl Strategy<Value = u64> {
    prop_oneof![8 => 0..12_u64, 1 => any::<u64>(), 1 => Just(u64::MAX - 1)]
}

fn kind() -> impl Strategy<Value = EventKind> {
    let device = prop::sample::select(
        &[Device::Cpu, Device::UnknownGpu, Device::Gpu(0), Device::Gpu(255)][..],
    );
    let memory = prop::sample::select(
        &[MemoryKind::Plain, MemoryKind::Managed, MemoryKind::StreamOrdered, MemoryKind::Pinned][..],
    );
    (0..34, device, memory, [number(), number(), number()], any::<bool>()).prop_map(
        |(choice, device, kind, [address, size, other], flag)| {
            let totals = flag.then_some(PoolTotals { allocated: other, reserved: address });
            let (handle, context, maybe) = (other, other, flag.then_some(other));
            let fact = |fact| EventKind::Fact(Box::new(fact));
            match choice {
                0 => EventKind::Alloc { device, address, size, totals },
                1 => EventKind::Free { device, address, size, totals },
                2 => EventKind::OutOfMemory { device, size, totals },
                3 => EventKind::Call {
                    function: address as u16,
                    device,
                    size,
                    status: other as u32,
                    latency: other,
                },
                4 => EventKind::Sample(Sample::Gpu { gpu: address as u16, used: maybe }),
                5 => {
                    EventKind::Sample(Sample::Host { resident: size, private: maybe, peak: maybe })
                }
                6 => fact(Fact::Ending(if flag {
                    Ending::Finalizing
                } else {
                    Ending::UncaughtException
                })),
                7 => fact(if flag { Fact::Exec } else { Fact::Exited }),
                8 => fact(Fact::Library {
                    library: if flag { Library::Torch } else { Library::Hip },
                    path: format!("é{size}"),
                    late: other == 0,
                }),
                9 => fact(Fact::Lost { reason: LossReason::RingFull, count: size }),
                10 => fact(Fact::Process {
                    parent: Some(other as u32),
                    command: vec![format!("\0'{size}")],
                }),
                22 => EventKind::Mark(if flag {
                    Mark::RangeEntered(other as u32)
                } else {
                    Mark::RangeLeft
                }),
                23 => EventKind::Mark(if flag { Mark::BackwardBegan } else { Mark::BackwardEnded }),
                24 => fact(Fact::Range {
                    id: other as u32,
                    name: if flag { "Optimizer.step#" } else { "mine" }.into(),
                }),
                25 => fact(Fact::Stack {
                    id: other as u32,
                    stack: Stack {
                        frames: vec![address as u32, size as u32],
                        is_cut: flag,
                        in_backward: size == 0,
                    },
                }),
                26 | 27 => {
                    let (function, library) =
                        (Some(format!("f{size}")), flag.then(|| "libc10_cuda.so".into()));
                    fact(Fact::Frame {
                        id: other as u32,
                        frame: Frame {
                            function,
                            library,
                            file: Some("a.py".into()),
                            ..Frame::default()
                        },
                    })
                }
                28 => EventKind::Polled(Polled::Bytes {
                    device,
                    allocated: PeakStat { current: size, peak: address },
                    reserved: flag.then_some(PeakStat { current: other, peak: size }),
                }),
                29 => EventKind::Polled(Polled::Counts {
                    device,
                    counts: Counts {
                        allocations: size,
                        frees: maybe,
                        out_of_memory: maybe,
                        retries: maybe,
                    },
                }),
                30 => fact(Fact::Allocator {
                    framework: Some(Library::Torch),
                    obstacle: flag.then_some(PoolReadError::NotFound),
                    may_be_copy: size == 0,
                }),
                31 => fact(Fact::EarlierPeaks { device, allocated: size, reserved: maybe }),
                32 => fact(Fact::Card(GpuSnapshot {
                    gpu: address as u16,
                    used: maybe,
                    reserved: Some(size),
                    tenants: vec![GpuProcess { pid: size as u32, title: "a".into(), used: maybe }],
                })),
                33 => {
                    let states = [BlockState::ActiveAllocated, BlockState::Inactive];
                    let segment = Segment {
                        address,
                        stream: other,
                        is_small: false,
                        private_pool: None,
                        reservation: maybe.map(|size| [address, size]),
                        blocks: states.map(|state| Block { size, requested: other, state }).into(),
                    };
                    let purpose = [TableReason::Attach, TableReason::Loss, TableReason::Look]
                        [other as usize % 3];
                    fact(Fact::Blocks {
                        device,
                        purpose,
                        table: BlockTable { segments: vec![segment] },
                    })
                }
                _ => EventKind::Driver(match choice {
                    11 => Allocated { device, context, kind, address, size },
                    12 => Freed { kind, address },
                    13 => Created { device, handle, size },
                    14 => Retained { handle, address },
                    15 => Released { handle },
                    16 => Mapped { handle, address, size },
                    17 => Unmapped { address, size },
                    18 => RangeReserved { address, size },
                    19 => RangeFreed { address },
                    20 => ContextOpened { device },
                    _ => ContextClosed { device, context },
                }),
            }
        },
    )
}

pub fn events(max_len: usize) -> impl Strategy<Value = Vec<Event>> {
    let event = (number(), 0..3_u64, 0..3_u32, 0..12_u32, kind()).prop_map(
        |(time, process, thread, stack, kind)| Event {
            time,
            process: ProcessId(process),
            thread,
            stack: if kind.has_stack() { stack } else { 0 },
            kind,
        },
    );
    prop::collection::vec(event, 1..max_len)
}
