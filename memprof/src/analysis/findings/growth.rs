//! Whether a series keeps rising to its end. Warm-up, a plateau and a cycle do not count.

use super::statistics::{TrendTest, trend_test};
use crate::analysis::units::seconds;
use crate::ledger::{Trend, TrendPoint};

/// A sawtooth of two teeth has a tau of 0.5, and more teeth have less.
const MIN_TAU: f64 = 0.6;
/// The last third must rise by itself, at a p of 0.01, unless it has no noise and never falls.
const MIN_RECENT_Z: f64 = 2.33;
/// With fewer points, one spike denies the last third that p. The whole series must then be clearer.
const MIN_RECENT_POINTS: usize = 8;
const MIN_SHORT_TAU: f64 = 0.8;
/// A series that has slowed to less than this share of its slope is levelling off.
const MIN_RECENT_SLOPE_SHARE: f64 = 0.5;
/// A curve that flattens has a low median slope, so its first third is the stricter measure.
const MIN_EARLY_SLOPE_SHARE: f64 = 0.4;
/// With fewer, the median slope may be that of the warm-up.
const MIN_EARLY_POINTS: usize = 4;
/// Turns are counted exactly, so a one-sided p of 0.05 will do, which four rising points reach.
const MIN_TURNS_Z: f64 = 1.645;
/// Samples are noisy, and a live trace tests them again and again. This is a p of 0.001.
const MIN_SAMPLES_Z: f64 = 3.0;
/// A rise has stopped once it has paused this many times as long as usual.
pub const MAX_PAUSE_FACTOR: f64 = 3.0;
/// A pause of less than this share of the rise says nothing.
const MIN_PAUSE_SHARE: f64 = 0.1;
/// Growth may begin late, so the last half and the last quarter are tested too.
const WINDOW_DIVISORS: [usize; 3] = [1, 2, 4];
/// The points that lie below the end by more than this many times the fitted rise are warm-up.
const MAX_RISE_FACTOR: f64 = 1.5;
/// Spikes can hide a rise of up to this many times their height.
const MAX_HIDDEN_RISE_FACTOR: u64 = 3;
/// Growth has begun once this share of it has happened.
const ONSET_SHARE: f64 = 0.05;

#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub from: TrendPoint,
    pub to: TrendPoint,
    /// The level before the growth, and what it has added.
    pub base: u64,
    pub bytes: u64,
    /// The gain from `from` to `to`, by the Theil-Sen slope.
    pub fitted_bytes: f64,
}

/// Growth of what is live at the start of each of a loop's turns.
pub fn of_turns(points: &[TrendPoint]) -> Option<Growth> {
    find(points, |it| it.index, points.last()?.index, MIN_TURNS_Z)
}

/// Growth of a sampled counter that lasts until `end`, its clock's last value.
pub fn of_samples(trend: &Trend, end: u64) -> Option<Growth> {
    // A job often frees everything as it finishes.
    let points = trend.points();
    let top = (0..points.len()).max_by_key(|&index| points[index].floor)?;
    let was_freed = |it: &Growth| points[points.len() - 1].floor <= it.base + it.bytes / 2;
    let test = |points: &[TrendPoint]| find(points, |it| it.at.clock, end, MIN_SAMPLES_Z);
    // Where each step has a spike, the troughs between them show a far smaller rise. They are few,
    // so each must be above the last.
    let troughs = points.array_windows().filter(|[before, it]| it.floor < before.floor);
    let troughs: Vec<_> = troughs.map(|[_, it]| *it).collect();
    let are_steady = troughs.is_sorted_by(|a, b| a.floor < b.floor);
    let of_troughs = || {
        test(&troughs)
            .filter(|it| are_steady && it.bytes / MAX_HIDDEN_RISE_FACTOR < highest_fall(points))
    };
    test(&points[..=top]).filter(was_freed).or_else(|| test(points)).or_else(of_troughs)
}

/// Growth of a counter that has every change of five steps or more. Its points rise and fall within
/// a step, but each fifth has the floor between two. The first fifth is the warm-up.
pub fn of_fifths(trend: &Trend) -> Option<Growth> {
    let fifths = trend.points().rchunks_exact((trend.points().len() / 5).max(1)).take(4).rev();
    let floors = fifths.filter_map(|it| it.iter().min_by_key(|it| it.floor).copied());
    of_turns(&floors.collect::<Vec<_>>())
}

fn highest_fall(points: &[TrendPoint]) -> u64 {
    let falls = points.array_windows().map(|[before, it]| before.floor.saturating_sub(it.floor));
    falls.max().unwrap_or(0)
}

fn find(points: &[TrendPoint], x: fn(&TrendPoint) -> u64, end: u64, min_z: f64) -> Option<Growth> {
    // Most lines end where they began, and need no test.
    points.iter().find(|it| Some(it.floor) < points.last().map(|last| last.floor))?;
    let series: Vec<_> = points.iter().map(|it| (x(it) as f64, it.floor as f64)).collect();
    let (&(last_x, last_y), whole) = (series.last()?, trend_test(&series));
    let early = Some(&series[..series.len() / 3]).filter(|it| it.len() >= MIN_EARLY_POINTS);
    let early_slope = early.map_or(0.0, |it| trend_test(it).slope);
    WINDOW_DIVISORS.into_iter().find_map(|divisor| {
        let start = series.len() - series.len().div_ceil(divisor);
        let (earlier, window) = series.split_at(start);
        let test = if start == 0 { whole } else { trend_test(window) };
        if test.tau < MIN_TAU || test.z < min_z {
            return None;
        }
        let span = last_x - window[0].0;
        let last_third = window.partition_point(|it| it.0 < last_x - span / 3.0);
        let recent = &window[last_third.min(window.len() - 2)..];
        let is_short = start == 0 && recent.len() < MIN_RECENT_POINTS && test.tau >= MIN_SHORT_TAU;
        let recent = trend_test(recent);
        let keeps_pace =
            (recent.z >= MIN_RECENT_Z || is_short || window.is_sorted_by_key(|it| it.1))
                && recent.slope > 0.0
                && (recent.slope >= MIN_EARLY_SLOPE_SHARE * early_slope || is_plain_rise(recent))
                && recent.slope >= MIN_RECENT_SLOPE_SHARE * test.slope.max(whole.slope);
        let rise = test.slope.max(recent.slope) * span;
        let is_new_high = last_y - usual_high(earlier) >= rise / 2.0;
        if !keeps_pace || !is_new_high || has_stopped(window, end as f64) {
            return None;
        }

        let warm = window.iter().position(|it| it.1 >= last_y - MAX_RISE_FACTOR * rise)?;
        let base = window[warm..].iter().map(|it| it.1).fold(last_y, f64::min);
        let onset = window.iter().rposition(|it| it.1 <= base + ONSET_SHARE * (last_y - base))?;
        let fitted_bytes = trend_test(&window[onset..]).slope * (last_x - window[onset].0);
        let bytes = last_y.min(window[onset].1 + fitted_bytes) - base;
        (fitted_bytes > 0.0).then(|| Growth {
            from: points[start + onset],
            to: points[points.len() - 1],
            base: base as u64,
            bytes: bytes.round() as u64,
            fitted_bytes,
        })
    })
}

/// Whether a slow rise after a fast one is beyond doubt, as a leak after a long warm-up is.
fn is_plain_rise(recent: TrendTest) -> bool {
    recent.tau >= MIN_SHORT_TAU && recent.z >= MIN_SAMPLES_Z
}

/// The 90th percentile, which a cycle reaches and a spike does not move.
fn usual_high(series: &[(f64, f64)]) -> f64 {
    let mut values: Vec<_> = series.iter().map(|it| it.1).collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() * 9 / 10).copied().unwrap_or(f64::NEG_INFINITY)
}

fn has_stopped(series: &[(f64, f64)], end: f64) -> bool {
    let rises = series.array_windows().filter(|[before, it]| it.1 > before.1);
    let (count, last) = rises.fold((0.0, 0.0), |(count, _), [_, it]| (count + 1.0, it.0));
    end - last > (last - series[0].0) * MIN_PAUSE_SHARE.max(MAX_PAUSE_FACTOR / count)
}

impl Growth {
    pub fn steps(&self) -> u32 {
        self.to.at.step.saturating_sub(self.from.at.step)
    }

    pub fn turns(&self) -> u64 {
        self.to.index - self.from.index
    }

    pub fn bytes_per_second(&self) -> f64 {
        self.fitted_bytes / seconds(self.to.at.time.saturating_sub(self.from.at.time).max(1))
    }
}
