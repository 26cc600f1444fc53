//! What stays exact when a pool has more live blocks than its limit.

use proptest::prelude::*;

use super::Attribution;
use crate::ledger::{Ledger, Pool};
use crate::model::{Device, Ending, Event, EventKind, Fact, Level, TableReason, words};
use crate::testing::{GIB, MIB, MILLISECOND, Trace};

const LIMIT: usize = 16;

fn ledger(events: &[Event], limit: usize) -> Ledger {
    Attribution::set_max_live_blocks(limit);
    Ledger::from_iter(events)
}

fn pool(ledger: &Ledger, device: Device) -> &Pool {
    &ledger.processes()[0].accounts()[&device].pool
}

fn job(device: Device) -> Trace {
    let mut trace = Trace::new(Level::Tensor, 1, 80 * GIB);
    trace.spawn(1, "python").load_torch().on(device);
    trace
}

fn totals(pool: &Pool) -> (Option<u64>, Option<u64>, u64) {
    (pool.allocated.bytes.current(), pool.allocated.bytes.peak(), pool.allocated.frees)
}

fn folding_caveats(trace: &Trace) -> Vec<&'static str> {
    Attribution::set_max_live_blocks(LIMIT);
    let caveats = trace.summary().recordings.remove(0).caveats.into_iter();
    caveats.filter(|it| it.contains("folded")).collect()
}

#[test]
fn a_leak_past_the_limit_has_the_same_sites_roles_and_findings() {
    let mut trace = job(Device::Gpu(0));
    let weights = trace.at(&[("train.py", 1, "build")]).alloc(GIB);
    for step in 0..300 {
        trace.advance(MILLISECOND).at(&[("train.py", 2, "log")]).alloc(MIB / 2);
        trace.at(&[("train.py", 3, "step")]).temporary(if step == 200 { GIB } else { MIB });
        trace.optimizer_step(|_| {});
    }
    let report = |limit| {
        Attribution::set_max_live_blocks(limit);
        let summary = trace.summary();
        assert_eq!(summary.findings[0].site.as_ref().unwrap().line, Some(2));
        serde_json::json!([summary.processes, summary.findings])
    };
    assert_eq!(report(LIMIT), report(usize::MAX));

    let ledger = ledger(&trace.events(), LIMIT);
    let tensors = &pool(&ledger, Device::Gpu(0)).tensors;
    assert!(tensors.blocks().len() <= LIMIT);
    assert_eq!(tensors.block_count(), 301);
    assert_eq!(tensors.size_of(weights), Some(GIB), "a large block is kept, however old");
}

#[test]
fn the_report_says_that_blocks_were_folded_and_when_it_had_to_guess() {
    let mut trace = job(Device::Gpu(0));
    let blocks: Vec<_> = (0..LIMIT).map(|_| trace.alloc(512)).collect();
    assert_eq!(folding_caveats(&trace), [""; 0]);

    trace.alloc(512);
    let [folded] = folding_caveats(&trace)[..] else { panic!("there must be one caveat") };
    assert!(folded.contains(&words::count(Attribution::MAX_LIVE_BLOCKS as u64)), "{folded}");
    assert_eq!(folding_caveats(trace.free(blocks[LIMIT - 1])).len(), 1);
    assert_eq!(folding_caveats(trace.free(blocks[0])).len(), 2);
}

#[test]
fn frees_with_no_size_never_leave_the_total_too_low() {
    let mut trace = job(Device::Cpu);
    let sizes = (0..100).map(|index| 512 << (index % 2));
    let blocks: Vec<_> = sizes.map(|size| trace.alloc(size)).collect();
    for block in blocks {
        let mut events = trace.free(block).events();
        for event in &mut events {
            if let EventKind::Free { size, .. } = &mut event.kind {
                *size = 0;
            }
        }
        let [folded, exact] =
            [LIMIT, usize::MAX].map(|limit| totals(pool(&ledger(&events, limit), Device::Cpu)));
        assert!(folded.0 >= exact.0 && (exact.0 > Some(0) || folded.0 == Some(0)));
        assert_eq!((folded.1, folded.2), (exact.1, exact.2));
    }
}

#[test]
fn a_block_table_replaces_the_folded_blocks_and_an_exec_frees_them() {
    let mut trace = job(Device::Gpu(0));
    for _ in 0..100 {
        trace.alloc(512);
    }
    let mut events = trace.block_table().events();
    if let EventKind::Fact(fact) = &mut events.last_mut().unwrap().kind
        && let Fact::Blocks { purpose, .. } = &mut **fact
    {
        *purpose = TableReason::Loss;
    }
    let live = |events: &[Event]| {
        let ledger = ledger(events, LIMIT);
        let tensors = &pool(&ledger, Device::Gpu(0)).tensors;
        (tensors.block_count(), tensors.live())
    };
    assert_eq!(live(&events), (100, 51_200));
    assert_eq!(live(&trace.event(Fact::Exec).events()), (0, 0));
}

#[test]
fn teardown_does_not_erase_the_folded_blocks() {
    const COUNT: u64 = 300_000;
    let (mut trace, device, size, totals) = (job(Device::Cpu), Device::Cpu, 64, None);
    for address in (1..=COUNT).map(|index| index * size) {
        trace.event(EventKind::Alloc { device, address, size, totals });
    }
    trace.event(Fact::Ending(Ending::Finalizing));
    for address in (1..=COUNT).map(|index| index * size) {
        trace.event(EventKind::Free { device, address, size: 0, totals });
    }
    let ledger = ledger(&trace.exit().events(), LIMIT);
    assert_eq!(pool(&ledger, device).allocated.bytes.current(), Some(COUNT * size));
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    #[test]
    fn totals_and_peaks_are_exact_and_the_sites_add_up_to_them(
        device in prop::sample::select(&[Device::Cpu, Device::Gpu(0)][..]),
        changes in prop::collection::vec((0..3_u32, 1..20_u64, any::<prop::sample::Index>()), 1..200),
        frees_in_five in 1..4_usize,
    ) {
        let (mut trace, mut live) = (job(device), Vec::new());
        for (line, size, index) in changes {
            if index.index(50) % 5 < frees_in_five && !live.is_empty() {
                trace.free(live.swap_remove(index.index(live.len())));
            } else {
                live.push(trace.at(&[("a.py", line, "f")]).alloc(512 * size));
            }
        }
        trace.alloc(512);
        let [folded, exact] = [LIMIT, usize::MAX].map(|limit| ledger(&trace.events(), limit));
        let (folded, exact) = (pool(&folded, device), pool(&exact, device));
        prop_assert_eq!(totals(folded), totals(exact));

        let tensors = &folded.tensors;
        prop_assert!(tensors.blocks().len() <= LIMIT);
        prop_assert_eq!(tensors.block_count(), live.len() + 1);
        let by_site: u64 = tensors.sites().map(|(_, stats)| stats.live).sum();
        let by_block = tensors.blocks().map(|(_, size)| size);
        let by_block: u64 = by_block.chain(tensors.folded_blocks().map(|it| it.2)).sum();
        prop_assert_eq!([by_site, by_block], [tensors.live(); 2]);
        prop_assert!(tensors.has_freed_folded() || tensors.live() == exact.tensors.live());
    }
}
