//! A checkpoint and the rest of a trace must leave the same holdings as the whole trace.

use std::collections::BTreeSet;

use super::*;
use crate::model::{
    Block, BlockState, BlockTable, Counts, Gap, Library, Sample, Segment, StackId, TableReason,
};
use crate::testing::{GIB, NCCL, TORCH_POOL, Trace};

/// Allocations start at multiples of this, and each such slot belongs to one GPU.
const SLOT: u64 = 1000;

/// What each running process holds, down to each block and its stack.
fn holdings(ledger: &Ledger) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for process in ledger.processes().iter().filter(|it| it.exited.is_none()) {
        let (pid, samples) = (process.id.pid(), Vec::from_iter(process.usage.last_samples()));
        let flags = (process.has_torn_down(), &process.libraries, process.framework);
        lines.insert(format!("{pid}: {flags:?} {samples:?}"));
        for (device, account) in process.accounts() {
            let Account { pool, driver, stream_ordered, managed, unattributed, .. } = account;
            let blocks = |set: &Attribution, by_address: bool| {
                let describe = |(key, size)| (by_address.then_some(key), size, set.stack_of(key));
                let mut blocks: Vec<_> = set.blocks().map(describe).collect();
                blocks.sort_unstable();
                blocks
            };
            let totals = [pool.allocated.bytes.current(), pool.reserved.current()];
            let calls = [driver, stream_ordered].map(|it| it.bytes.current().unwrap_or(0));
            let is_shown = pool.is_known() || pool.totals_source().is_reconciled();
            let state = (is_shown, pool.totals_source(), pool.counts, account.opened_by);
            lines.extend([
                format!(
                    "{pid} {device:?}: {totals:?} {calls:?} {managed} {unattributed} {state:?}"
                ),
                format!("{pid} {device:?} tensors: {:?}", blocks(&pool.tensors, true)),
                format!("{pid} {device:?} pool: {:?}", blocks(&account.framework_calls, false)),
                format!("{pid} {device:?} libraries: {:?}", blocks(&account.library_calls, false)),
            ]);
        }
    }
    lines
}

fn resume(before: &[Event], rest: &[Event]) -> Ledger {
    let earlier = Ledger::from_iter(before);
    Ledger::from_iter(earlier.checkpoint(earlier.duration).iter().chain(rest))
}

/// Any event in any order, as after losses. Few addresses and handles exist, so that they recur.
fn event_kind(is_reported: bool) -> impl Strategy<Value = EventKind> {
    use DriverChange::*;
    let kinds = [MemoryKind::Plain, MemoryKind::Managed, MemoryKind::StreamOrdered];
    (0..26, 1..5_u64, 0..3_u64, 1..900_u64).prop_map(move |(choice, slot, small, bytes)| {
        let (device, start) = (Device::Gpu(slot as u8 % 2), slot * SLOT);
        let (address, handle, context) = (start + small * 100, small, small % 2);
        // Two of the slots are for the virtual-memory calls, and two for plain allocations.
        let (plain, mapped) = (start % (2 * SLOT) + 2 * SLOT, address % (2 * SLOT) + 4 * SLOT);
        let range = mapped / SLOT * SLOT;
        let block = if slot < 3 { plain + small * 100 } else { mapped };
        let totals = is_reported.then_some(PoolTotals { allocated: bytes, reserved: 2 * bytes });
        let kind = kinds[small as usize];
        let steady = |current| PeakStat { current, peak: current };
        EventKind::Driver(match choice {
            0..=2 => {
                return EventKind::Alloc { device, address: block, size: bytes % 99 + 1, totals };
            }
            3 | 4 => return EventKind::Free { device, address: block, size: 1, totals },
            5 | 6 => Allocated { device, context, kind, address: plain, size: 300 + bytes % 600 },
            // Only a pool that reports totals knows its device better than the driver call.
            7 if is_reported => {
                let guessed = Device::Gpu(1 - slot as u8 % 2);
                Allocated { device: guessed, context, kind, address: plain, size: 300 }
            }
            8 => Allocated {
                device,
                context,
                kind: MemoryKind::Pinned,
                address: 9000 + slot,
                size: 1,
            },
            9 => Freed { kind, address: plain },
            10 | 11 => Created { device, handle, size: bytes },
            12 => Retained { handle: bytes % 3, address: mapped },
            13 | 14 => Released { handle },
            15 | 16 => Mapped { handle: bytes % 3, address: mapped, size: 100 },
            17 => Unmapped { address: mapped, size: 100 * (1 + bytes % 2) },
            18 if small == 0 => RangeFreed { address: range },
            18 => RangeReserved { address: range, size: SLOT },
            19 if small == 0 => ContextOpened { device },
            19 => ContextClosed { device, context },
            20 => {
                return EventKind::Sample(Sample::Gpu {
                    gpu: slot as u16 % 2,
                    used: Some(9 * bytes),
                });
            }
            21 if small == 0 => {
                let (allocated, reserved) = (steady(bytes), Some(steady(2 * bytes)));
                return EventKind::Polled(Polled::Bytes { device, allocated, reserved });
            }
            21 => {
                let counts = Counts { allocations: bytes, ..Counts::default() };
                return EventKind::Polled(Polled::Counts { device, counts });
            }
            22 if is_reported => {
                let block = |size, state| Block { size, requested: 0, state };
                let blocks =
                    [block(50, BlockState::ActiveAllocated), block(250, BlockState::Inactive)];
                let segment = Segment {
                    address: if slot < 3 { plain } else { range },
                    stream: 0,
                    is_small: false,
                    private_pool: None,
                    reservation: (slot >= 3).then_some([range, SLOT]),
                    blocks: blocks.into(),
                };
                let table = BlockTable { segments: vec![segment] };
                return Fact::Blocks { device, purpose: TableReason::Attach, table }.into();
            }
            23 if small == 0 => return Fact::Ending(Ending::Finalizing).into(),
            23 if small == 1 => return Fact::Ending(Ending::UncaughtException).into(),
            24 if bytes < 200 => return Fact::Exec.into(),
            _ => {
                return Fact::Library { library: Library::Torch, path: "a".into(), late: false }
                    .into();
            }
        })
    })
}

/// Stack 1 is the pool's, and stack 2 a library's.
fn any_trace() -> impl Strategy<Value = Vec<Event>> {
    let steps =
        |is_reported| prop::collection::vec((event_kind(is_reported), 1..3_u32, 0..3_u32), 1..120);
    any::<bool>().prop_flat_map(steps).prop_map(|steps| {
        let mut events = Trace::new(Level::Tensor, 2, GIB).events();
        for (id, path) in [(1, TORCH_POOL), (2, NCCL)] {
            let frame = Frame { library: Some(path.into()), ..Frame::default() };
            let stack = Stack { frames: vec![id], ..Stack::default() };
            let facts = [Fact::Frame { id, frame }, Fact::Stack { id, stack }];
            events.extend(facts.map(|fact| Event::fact(0, ProcessId::NODE, fact)));
        }
        events.extend((0..).zip(steps).map(|(time, (kind, thread, stack))| {
            let stack = if kind.has_stack() { stack } else { 0 };
            let thread = match kind {
                EventKind::Sample(_) | EventKind::Polled(_) => 0,
                // Only the main thread ends the interpreter.
                EventKind::Fact(_) => 1,
                _ => thread,
            };
            Event { time, process: ProcessId::new(7, 1), thread, stack, kind }
        }));
        events
    })
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn folding_a_checkpoint_and_the_rest_equals_folding_everything(events in any_trace(), cut in any::<prop::sample::Index>()) {
        let (before, rest) = events.split_at(cut.index(events.len()) + 1);
        for (resumed, whole) in [(resume(before, &[]), before), (resume(before, rest), &events)] {
            let (resumed, whole) = (holdings(&resumed), holdings(&Ledger::from_iter(whole)));
            prop_assert_eq!(&resumed - &whole, &whole - &resumed);
        }
    }

    #[test]
    fn a_checkpoint_of_any_events_can_be_folded(events in crate::model::arbitrary::events(100)) {
        prop_assert!(resume(&events, &[]).resumed.is_some());
    }
}

fn driver_bytes_after_checkpoint(changes: impl IntoIterator<Item = DriverChange>) -> Option<u64> {
    let ledger = fold_kinds(changes.into_iter().map(EventKind::Driver));
    account(&Ledger::from_iter(&ledger.checkpoint(0))).driver.bytes.current()
}

#[test]
fn memory_that_is_mapped_stays_held_after_its_handle_is_released() {
    use DriverChange::{Created, Mapped, Released};
    let changes = (0..4).flat_map(|index| {
        let (handle, address, size) = (1, index * GIB, GIB);
        [
            Created { device: GPU, handle, size },
            Mapped { handle, address, size },
            Released { handle },
        ]
    });
    assert_eq!(driver_bytes_after_checkpoint(changes), Some(4 * GIB));
}

#[test]
fn stream_ordered_memory_stays_held_after_a_context_reset() {
    let (device, context, kind) = (GPU, 0, MemoryKind::StreamOrdered);
    let allocated = DriverChange::Allocated { device, context, kind, address: 1, size: GIB };
    let reset = DriverChange::ContextClosed { device, context };
    assert_eq!(driver_bytes_after_checkpoint([allocated, reset]), Some(GIB));
}

#[test]
fn a_checkpoint_keeps_an_idle_cache_but_no_old_peak() {
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(7, "job").load_torch().temporary(2 * GIB);
    let resumed = resume(&trace.events(), &[]);
    let pool = &account(&resumed).pool;
    assert!(pool.is_known());
    assert_eq!([pool.allocated.bytes.peak(), pool.reserved.current()], [Some(0), Some(2 * GIB)]);
}

#[test]
fn a_checkpoint_keeps_the_folded_blocks() {
    Attribution::set_max_live_blocks(16);
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    let first = trace.spawn(7, "job").load_torch().at(&[("a.py", 1, "f")]).alloc(512);
    (1..100).for_each(|_| _ = trace.alloc(512));
    let before = trace.events();
    let resumed = resume(&before, &trace.free(first).events()[before.len()..]);
    let tensors = &account(&resumed).pool.tensors;
    let sites = Vec::from_iter(tensors.live_sites().into_iter().map(|(_, bytes)| bytes));
    assert_eq!((tensors.block_count(), sites), (99, vec![99 * 512]));
}

#[test]
fn a_gap_passes_into_checkpoints_until_the_processes_that_saw_it_exit() {
    let mut trace = Trace::new(Level::Driver, 1, GIB);
    let gaps = |trace: &Trace| Vec::from_iter(resume(&trace.events(), &[]).gaps());
    trace.spawn(7, "old").node_event(Gap::CollectorDied.note("."));
    assert_eq!(gaps(&trace), [Gap::CollectorDied, Gap::Inherited]);
    trace.node_event(Fact::from(Extension::CollectorRecovered)).spawn(8, "new");
    assert_eq!(gaps(&trace), [Gap::Inherited]);

    let exit = Event::fact(0, ProcessId::new(7, 1), Fact::Exited);
    let next = resume(&trace.events(), &[exit]).checkpoint(0);
    assert_eq!(Ledger::from_iter(&next).gaps().count(), 0);
}

#[test]
fn a_retired_stack_is_forgotten_with_the_last_process_that_used_it() {
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    for (pid, line) in [(7, 1), (8, 2)] {
        trace.spawn(pid, "job").on(Device::Cpu).at(&[("a.py", line, "f")]).alloc(1);
    }
    let retired = Extension::Retired { stacks: vec![1, 2], frames: vec![1, 2] };
    let mut ledger = trace.select(7).exit().node_event(Fact::from(retired)).ledger();
    let defined = |ledger: &Ledger| -> Vec<StackId> {
        let resumed = Ledger::from_iter(&ledger.checkpoint(0));
        (1..=2).filter(|&id| resumed.stacks.frames(id).count() == 1).collect()
    };
    ledger.forget_exited(0);
    assert_eq!(defined(&ledger), [1, 2]);
    ledger.forget_exited(1);
    assert_eq!(defined(&ledger), [2]);
    ledger.apply(&Event::fact(0, ProcessId::new(8, 1), Fact::Exited));
    ledger.forget_exited(1);
    assert_eq!((defined(&ledger), ledger.stacks.definitions().count()), (vec![], 0));
}

#[test]
fn a_stored_stack_of_any_length_is_cut_to_the_limit() {
    let stack = Stack { frames: vec![1; 100_000], ..Stack::default() };
    let ledger =
        Ledger::from_iter(&[Event::fact(0, ProcessId::NODE, Fact::Stack { id: 1, stack })]);
    let known = &ledger.stacks.stack(1).stack;
    assert_eq!((known.frames.len(), known.is_cut), (1024, true));
}
