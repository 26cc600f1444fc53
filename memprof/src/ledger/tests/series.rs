//! What each user of the downsampler keeps when its points merge.

use super::*;
use crate::testing::{GIB, MILLISECOND, SECOND, Trace};

fn series(values: &[(Nanos, Option<u64>)]) -> TimeSeries {
    let mut series = TimeSeries::default();
    values.iter().for_each(|&(seconds, value)| series.set(seconds * SECOND, value));
    series
}

#[test]
fn the_average_is_weighted_by_time_and_leaves_out_the_unknown() {
    let series = series(&[(0, Some(100)), (3, None), (50, Some(500))]);
    assert_eq!(series.average(51 * SECOND), Some((3 * 100 + 500) / 4));
}

#[test]
fn a_history_carries_a_value_forward_and_shows_gaps() {
    let series = series(&[(15, Some(7)), (16, Some(3)), (35, None)]);
    assert_eq!(series.history(0, 50 * SECOND, 5), [None, Some(7), Some(3), Some(3), None]);
    assert_eq!([10, 20, 40].map(|at| series.highest_since(at * SECOND)), [Some(7), Some(3), None]);
}

#[test]
fn a_peak_has_its_first_time_unless_it_was_before_the_trace() {
    let mut series = series(&[(1, Some(9)), (2, Some(4)), (3, Some(9))]);
    assert_eq!((series.peak(), series.peak_time()), (Some(9), Some(SECOND)));
    series.record_earlier_peak(Some(10));
    assert_eq!(
        (series.peak(), series.traced_peak(), series.peak_time()),
        (Some(10), Some(9), None)
    );
}

#[test]
fn a_trend_keeps_each_buckets_minimum_and_maximum() {
    let mut trend = Trend::default();
    // The floor rises by 1 in each four values, of which the third is the lowest.
    for clock in 0..256 {
        let value = clock / 4 + [30, 90, 0, 10][clock as usize % 4];
        trend.record(Progress { clock, ..Progress::default() }, value, value);
    }
    let points = trend.points().iter().map(|point| (point.at.clock, point.floor, point.high));
    let expected = (0..64).map(|bucket| (4 * bucket + 2, bucket, bucket + 90));
    assert_eq!(Vec::from_iter(points), Vec::from_iter(expected));
}

#[test]
fn a_long_site_timeline_is_bounded_and_keeps_its_one_spike() {
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    trace.spawn(7, "python").load_torch().at(&[("train.py", 1, "main")]).alloc(5);
    for turn in 0..3000 {
        trace.advance(MILLISECOND).at(&[("train.py", 2, "main")]);
        trace.temporary(if turn == 1234 { 900 } else { 10 });
    }
    let ledger = trace.ledger();
    let timeline = account(&ledger).pool.tensors.site_timeline(3 * SECOND);
    assert!(timeline.len() <= 512 + 2, "{} snapshots", timeline.len());
    let highest = timeline.iter().max_by_key(|snapshot| snapshot.total).unwrap();
    assert_eq!((highest.time, highest.total), (1235 * MILLISECOND, 905));
    assert_eq!(Vec::from_iter(highest.sites.iter().map(|&(_, bytes)| bytes)), [900, 5]);
}
