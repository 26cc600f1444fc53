//! Where a pool's totals come from, and which source wins.

use super::*;
use crate::model::{Block, BlockState, BlockTable, Segment, TableReason};

/// One segment of 1,000 bytes at 5,000, with live blocks of 10 at its start and 40 at its end.
fn table(purpose: TableReason) -> EventKind {
    let block = |size, state| Block { size, requested: size, state };
    let live = BlockState::ActiveAllocated;
    let segment = Segment {
        address: 5000,
        stream: 0,
        is_small: false,
        private_pool: None,
        reservation: None,
        blocks: vec![block(10, live), block(950, BlockState::Inactive), block(40, live)],
    };
    Fact::Blocks { device: GPU, purpose, table: BlockTable { segments: vec![segment] } }.into()
}

fn totals(ledger: &Ledger) -> [Option<u64>; 2] {
    let pool = &account(ledger).pool;
    [pool.allocated.bytes.current(), pool.reserved.current()]
}

#[test]
fn a_pool_keeps_each_source_that_it_has_gained_in_any_order() {
    use TotalsSource::*;
    let report = || reported_alloc(5000, 10, [10, 1000]);
    for (kinds, source) in [
        (vec![alloc(5000, 10), table(TableReason::Look)], Summed),
        (vec![poll(10, 10), alloc(5000, 10)], Polled),
        (vec![alloc(6000, 10), report()], Reported { also_polled: false }),
        (vec![poll(10, 10), report()], Reported { also_polled: true }),
        (vec![report(), poll(10, 10)], Reported { also_polled: true }),
        (vec![table(TableReason::Attach), report()], Reconciled { also_polled: false }),
        (vec![poll(10, 10), table(TableReason::Loss)], Reconciled { also_polled: true }),
        (vec![table(TableReason::Loss), poll(10, 10)], Reconciled { also_polled: true }),
    ] {
        assert_eq!(account(&fold_kinds(kinds.clone())).pool.totals_source(), source, "{kinds:?}");
    }
}

#[test]
fn a_summed_pool_ignores_unknown_frees_and_survives_a_lost_one() {
    let ledger = fold_kinds([alloc(100, 10), alloc(200, 20), free(999), alloc(100, 5)]);
    assert_eq!(totals(&ledger), [Some(25), None]);
    assert_eq!(account(&ledger).pool.allocated.bytes.peak(), Some(30));
}

#[test]
fn reported_totals_include_blocks_older_than_the_trace() {
    let after = Some(PoolTotals { allocated: 100, reserved: 1000 });
    let ledger = fold_kinds([
        EventKind::Free { device: GPU, address: 100, size: 30, totals: after },
        reported_alloc(200, 5, [105, 1000]),
    ]);
    assert_eq!(totals(&ledger), [Some(105), Some(1000)]);
    let pool = &account(&ledger).pool;
    assert_eq!((pool.allocated.bytes.peak(), pool.tensors.live()), (Some(130), 5));
}

#[test]
fn a_polled_pool_counts_events_but_takes_its_bytes_from_the_polls() {
    let ledger = fold_kinds([poll(50, 70), segment(GPU, 100, 500), alloc(100, 300), free(999)]);
    assert_eq!(totals(&ledger), [Some(50), Some(1000)]);
    let allocated = &account(&ledger).pool.allocated;
    assert_eq!((allocated.bytes.peak(), allocated.allocations, allocated.frees), (Some(70), 1, 1));
}

#[test]
fn a_block_table_corrects_the_live_blocks_unless_it_is_only_a_look() {
    let blocks = |purpose| {
        let ledger = fold_kinds([alloc(5000, 10), alloc(5100, 7), table(purpose)]);
        let mut blocks = Vec::from_iter(account(&ledger).pool.tensors.blocks());
        blocks.sort_unstable();
        (blocks, totals(&ledger))
    };
    assert_eq!(blocks(TableReason::Loss), (vec![(5000, 10), (5960, 40)], [Some(50), Some(1000)]));
    assert_eq!(blocks(TableReason::Look), (vec![(5000, 10), (5100, 7)], [Some(17), None]));
}

#[test]
fn blocks_found_at_attach_are_attributed_to_before_tracing() {
    let ledger = fold_kinds([alloc(5000, 10), table(TableReason::Attach)]);
    let sites = account(&ledger).pool.tensors.live_sites().into_iter();
    let sites = sites.map(|(site, bytes)| (site.is_before_tracing, bytes));
    assert_eq!(Vec::from_iter(sites), [(true, 40), (false, 10)]);
}

#[test]
fn an_unknown_driver_free_makes_reserved_unknown_unless_the_segments_are_known() {
    let reserved = |first, address| {
        let freed = EventKind::Driver(DriverChange::Freed { kind: MemoryKind::Plain, address });
        totals(&fold_kinds([first, freed]))[1]
    };
    assert_eq!(reserved(reported_alloc(5000, 10, [10, 1000]), 9000), None);
    assert_eq!(reserved(table(TableReason::Attach), 9000), Some(1000));
    assert_eq!(reserved(table(TableReason::Attach), 5000), Some(0));
}
