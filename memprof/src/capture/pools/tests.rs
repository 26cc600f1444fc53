use super::*;
use crate::model::{Counts, Polled};

fn totals(current: u64, peak: u64, reserved: Option<u64>, allocations: u64) -> Totals {
    Totals {
        device: Device::Gpu(0),
        allocated: PeakStat { current, peak },
        reserved: reserved.map(|bytes| PeakStat { current: bytes, peak: bytes }),
        counts: Counts { allocations, ..Counts::default() },
    }
}

fn reading(supports_table: bool) -> PoolReading {
    PoolReading { totals: totals(10, 10, None, 1), table: None, lacks_table: false, supports_table }
}

/// A monitor of no process, to which the tests hand readings.
fn monitor(level: Level, prior: PriorActivity) -> PoolMonitor {
    PoolMonitor::new(ProcessId::new(0, 1), level, prior)
}

/// Records `reading` as a poll would.
fn record(monitor: &mut PoolMonitor, reading: PoolReading) -> Vec<EventKind> {
    let mut events = Vec::new();
    monitor.record(vec![reading], monitor.requested_table, &mut events);
    events
}

fn has_totals(events: &[EventKind]) -> bool {
    events.iter().any(|kind| matches!(kind, EventKind::Polled(Polled::Bytes { .. })))
}

fn table_reason(events: &[EventKind]) -> Option<TableReason> {
    events.iter().find_map(|kind| match kind {
        EventKind::Fact(fact) => match **fact {
            Fact::Blocks { purpose, .. } => Some(purpose),
            _ => None,
        },
        _ => None,
    })
}

#[test]
fn totals_are_recorded_only_where_probes_do_not_give_them() {
    for (level, is_polled) in
        [(Level::Counters, true), (Level::Driver, true), (Level::Tensor, false)]
    {
        let events = record(&mut monitor(level, PriorActivity::Traced), reading(true));
        assert_eq!(has_totals(&events), is_polled, "{level}");
    }
}

#[test]
fn after_lost_events_only_a_pool_with_no_block_table_stays_polled() {
    for supports_table in [true, false] {
        let monitor = &mut monitor(Level::Tensor, PriorActivity::Traced);
        monitor.on_events_lost();
        let table = supports_table.then(BlockTable::default);
        let repair = record(monitor, PoolReading { table, ..reading(supports_table) });
        assert!(has_totals(&repair));
        assert_eq!(table_reason(&repair), supports_table.then_some(TableReason::Loss));

        let later = PoolReading { totals: totals(20, 20, None, 2), ..reading(supports_table) };
        assert_eq!(has_totals(&record(monitor, later)), !supports_table);
    }
}

#[test]
fn the_table_for_a_late_attach_is_retried_until_it_is_read() {
    let monitor = &mut monitor(Level::Tensor, PriorActivity::Untraced);
    record(monitor, PoolReading { lacks_table: true, ..reading(true) });
    monitor.on_events_lost();
    let events =
        record(monitor, PoolReading { table: Some(BlockTable::default()), ..reading(true) });
    assert_eq!((table_reason(&events), monitor.requested_table), (Some(TableReason::Attach), None));
}

#[test]
fn two_pools_on_a_device_add_up_but_their_peaks_do_not() {
    let mut sum = PoolReading { totals: totals(10, 70, Some(100), 3), ..reading(false) };
    sum.add(totals(20, 50, Some(200), 4));
    assert_eq!(sum.totals, totals(30, 70, Some(300), 7));
    sum.add(totals(60, 60, None, 1));
    assert_eq!(sum.totals, totals(90, 90, None, 8));
}

#[test]
fn only_limits_that_are_new_changed_or_lifted_are_reported() {
    let limits = |pairs: [(u8, u64); 3]| pairs.map(|(gpu, bytes)| (Device::Gpu(gpu), bytes)).into();
    let (old, new) = (limits([(0, 10), (1, 10), (2, 10)]), limits([(1, 10), (2, 20), (3, 0)]));
    let expected = [(0, Extension::NO_LIMIT), (2, 20), (3, 0)]
        .map(|(gpu, bytes)| Extension::MemoryLimit { device: Device::Gpu(gpu), bytes });
    assert_eq!(Vec::from_iter(limit_changes(&old, &new)), expected);
}
