//! The ledger on hand-made events. [`fold`] is for those that `testing::Trace` cannot make.

mod allocator_config;
mod checkpoint;
mod evaluation;
mod oom_events;
mod recovery;
mod series;
mod sleep;
mod teardown;
mod totals;
mod training;
mod virtual_memory;

use std::collections::HashMap;

use proptest::prelude::*;

use super::*;
use crate::model::{
    Device, DriverChange, Ending, Frame, MemoryKind, PeakStat, Polled, PoolTotals, Stack,
};

const GPU: Device = Device::Gpu(0);

/// Each step is a thread and what it did.
fn fold(steps: impl IntoIterator<Item = (u32, EventKind)>) -> Ledger {
    let mut ledger = Ledger::default();
    for (time, (thread, kind)) in (0..).zip(steps) {
        ledger.apply(&Event { time, process: ProcessId::new(7, 1), thread, stack: 0, kind });
    }
    ledger
}

/// Folds events of one thread.
fn fold_kinds(kinds: impl IntoIterator<Item = EventKind>) -> Ledger {
    fold(kinds.into_iter().map(|kind| (1, kind)))
}

fn process(ledger: &Ledger) -> &Process {
    &ledger.processes()[0]
}

fn account(ledger: &Ledger) -> &Account {
    &process(ledger).accounts()[&GPU]
}

fn alloc(address: u64, size: u64) -> EventKind {
    EventKind::Alloc { device: GPU, address, size, totals: None }
}

fn free(address: u64) -> EventKind {
    EventKind::Free { device: GPU, address, size: 0, totals: None }
}

/// An allocation with the framework's own allocated and reserved totals.
fn reported_alloc(address: u64, size: u64, [allocated, reserved]: [u64; 2]) -> EventKind {
    EventKind::Alloc {
        device: GPU,
        address,
        size,
        totals: Some(PoolTotals { allocated, reserved }),
    }
}

fn poll(current: u64, peak: u64) -> EventKind {
    let reserved = Some(PeakStat { current: 1000, peak: 1000 });
    EventKind::Polled(Polled::Bytes {
        device: GPU,
        allocated: PeakStat { current, peak },
        reserved,
    })
}

fn segment(device: Device, address: u64, size: u64) -> EventKind {
    EventKind::Driver(DriverChange::Allocated {
        device,
        context: 0,
        kind: MemoryKind::Plain,
        address,
        size,
    })
}

fn finalizing() -> EventKind {
    EventKind::Fact(Box::new(Fact::Ending(Ending::Finalizing)))
}

#[test]
fn a_block_in_a_segment_counts_once_in_each_layer() {
    let released =
        EventKind::Driver(DriverChange::Freed { kind: MemoryKind::Plain, address: 5000 });
    let steps = [
        segment(GPU, 1000, 500),
        segment(GPU, 3000, 70),
        segment(GPU, 5000, 200),
        alloc(1100, 10),
        alloc(1200, 20),
        alloc(5000, 1),
        free(5000),
        released,
    ];
    let ledger = fold_kinds(steps);
    let Account { pool, driver, .. } = account(&ledger);
    assert_eq!(
        [&pool.allocated.bytes, &pool.reserved, &driver.bytes].map(TimeSeries::current),
        [30, 500, 570].map(Some)
    );
    assert_eq!(pool.reserved.peak(), Some(700));
}

#[test]
fn a_block_shows_which_gpu_its_segment_is_on() {
    let totals = Some(PoolTotals { allocated: 110, reserved: 900 });
    let ledger = fold([
        (1, segment(Device::UnknownGpu, 1000, 500)),
        (1, EventKind::Alloc { device: GPU, address: 1000, size: 10, totals }),
    ]);
    assert_eq!(account(&ledger).driver.bytes.current(), Some(500));
    assert_eq!(account(&ledger).pool.reserved.current(), Some(900));
    assert!(!ledger.processes()[0].accounts()[&Device::UnknownGpu].driver.is_used());
}

#[test]
fn the_end_waits_for_threads_that_still_work() {
    let steps = [
        (1, alloc(1, 1)),
        (1, finalizing()),
        (2, free(1)),
        (2, alloc(2, 20)),
        (2, alloc(3, 300)),
        (2, free(2)),
        (1, free(3)),
        (2, free(9)),
    ];
    let ledger = fold(steps);
    let allocated = &account(&ledger).pool.allocated;
    assert_eq!(
        (allocated.bytes.current(), allocated.allocations, allocated.frees),
        (Some(300), 3, 2)
    );
    assert_eq!(ledger.processes()[0].end(), Some(6));
}

proptest! {
    #![proptest_config(crate::seeded(128))]

    #[test]
    fn a_pool_agrees_with_a_plain_map(steps in prop::collection::vec((0..40_u64, 1..1000_u64), 1..400), torn_down in any::<bool>()) {
        let (mut live, mut peak, mut kinds) = (HashMap::new(), 0, Vec::new());
        for (address, size) in steps {
            kinds.push(if live.remove(&address).is_some() { free(address) } else { alloc(address, *live.entry(address).or_insert(size)) });
            peak = peak.max(live.values().sum());
        }
        let count = kinds.len() as u64;
        if torn_down {
            kinds.extend([finalizing()].into_iter().chain(live.keys().map(|&address| free(address))));
        }

        let ledger = fold_kinds(kinds);
        let pool = &account(&ledger).pool;
        prop_assert_eq!((pool.allocated.bytes.current(), pool.allocated.bytes.peak()), (Some(live.values().sum()), Some(peak)));
        prop_assert_eq!((pool.allocated.allocations + pool.allocated.frees, pool.tensors.blocks().collect::<HashMap<_, _>>()), (count, live));
    }

    #[test]
    fn sites_agree_with_a_recount(steps in prop::collection::vec((0..30_u64, 1..1000_u64, 1..5_u32), 1..300)) {
        let define = |id| [Fact::Frame { id, frame: Frame { line: Some(id), ..Frame::default() } }, Fact::Stack { id, stack: Stack { frames: vec![id], ..Stack::default() } }];
        let mut events: Vec<_> = (1..5).flat_map(define).map(|fact| Event::fact(0, ProcessId::NODE, fact)).collect();
        let (mut live, mut own_peaks, mut at_peak) = (HashMap::new(), [0; 5], [0; 5]);
        let mut held = [0_u64; 5];
        for (address, size, stack) in steps {
            let (kind, stack) = match live.remove(&address) {
                Some((size, stack)) => { held[stack as usize] -= size; (free(address), 0) }
                None => { live.insert(address, (size, stack)); held[stack as usize] += size; (alloc(address, size), stack) }
            };
            events.push(Event { stack, ..Event::new(0, ProcessId(7), kind) });
            own_peaks = std::array::from_fn(|site| held[site].max(own_peaks[site]));
            if held.iter().sum::<u64>() > at_peak.iter().sum() {
                at_peak = held;
            }
        }
        for (site, stats) in account(&Ledger::from_iter(&events)).pool.tensors.sites() {
            let site = site.frame.unwrap() as usize;
            prop_assert_eq!((stats.live, stats.peak, stats.at_peak), (held[site], own_peaks[site], at_peak[site]));
        }
    }

    #[test]
    fn virtual_memory_is_held_while_a_handle_or_a_mapping_is(order in Just((0..12_u64).collect::<Vec<_>>()).prop_shuffle(), done in 0..=12_usize) {
        use DriverChange::*;
        let made = (0..6).flat_map(|handle| [Created { device: GPU, handle, size: 1 << handle }, Mapped { handle, address: handle * 64, size: 1 << handle }]);
        let undone = &order[..done];
        let undoing = undone.iter().map(|&step| if step < 6 { Released { handle: step } } else { Unmapped { address: (step - 6) * 64, size: 64 } });
        let ledger = fold(made.chain(undoing).map(|change| (1, EventKind::Driver(change))));

        let held = (0..6).filter(|handle| !undone.contains(handle) || !undone.contains(&(handle + 6))).map(|handle| 1 << handle).sum();
        prop_assert_eq!(account(&ledger).driver.bytes.current(), Some(held));
    }

    #[test]
    fn downsampling_never_drops_a_peak(values in prop::collection::vec((0..1_u64 << 26, any::<u32>()), 1..3000), parts in 1..100_usize) {
        let (mut series, mut time) = (TimeSeries::default(), 0);
        for &(pause, value) in &values {
            time += pause;
            series.set(time, Some(value.into()));
        }
        let highest = values.iter().map(|&(_, value)| u64::from(value)).max();
        let history = series.history(0, time, parts);
        prop_assert_eq!((history.len(), history.iter().copied().flatten().max(), series.peak()), (parts, highest, highest));
        prop_assert!(history[parts - 1] >= series.current());
    }
}
