//! Whether a floor keeps rising. Warm-up, a cache that levels off and a cycle that returns do not.

use super::{Finding, Severity};
use crate::analysis::device_view::DeviceView;
use crate::analysis::seconds;
use crate::ledger::{TimeSeries, TrendPoint};
use crate::model::words::{counted, duration, size};

const FEWEST_RISES: usize = 5;
/// Growth that fills the device within this many repetitions, or this long, is a threat.
const THREATENING_REPETITIONS: f64 = 200_000.0;
const THREATENING_SECONDS: f64 = 86_400.0;
const THREATENING_SHARE: f64 = 0.01;

#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub from: TrendPoint,
    pub to: TrendPoint,
    pub rises: usize,
    /// From the start of one step to the start of another, since a step can add many blocks.
    per_step: Option<f64>,
}

/// The longest steady rise that lasts until `end`, the clock's last value.
pub fn find(points: &[TrendPoint], end: u64) -> Option<Growth> {
    // A job often lets go of everything as it finishes.
    let top = (0..points.len()).rev().max_by_key(|&index| points[index].floor)?;
    let has_let_go = |it: &Growth| points[points.len() - 1].floor <= it.to.floor - it.bytes() / 2;
    steady_rise(points, end).or_else(|| steady_rise(&points[..=top], end).filter(has_let_go))
}

fn steady_rise(points: &[TrendPoint], end: u64) -> Option<Growth> {
    // The points that nothing later falls below.
    let mut lowest = u64::MAX;
    let mut floor: Vec<(usize, TrendPoint)> = Vec::new();
    for (index, &point) in points.iter().enumerate().rev() {
        if point.floor <= lowest {
            floor.pop_if(|_| point.floor == lowest);
            floor.push((index, point));
            lowest = point.floor;
        }
    }
    floor.reverse();
    let (first_clock, to) = (points[0].at.clock, floor.last()?.1);
    let level_at = |clock: u64| {
        floor.iter().rev().find(|it| it.1.at.clock <= clock).map_or(lowest, |it| it.1.floor) as f64
    };

    (0..floor.len().checked_sub(FEWEST_RISES)?).find_map(|start| {
        let ((index, from), rises) = (floor[start], floor.len() - 1 - start);
        let (gain, span) =
            ((to.floor - from.floor) as f64, to.at.clock.checked_sub(from.at.clock)?);
        let gap = span / rises as u64;
        let length = span.max(end.saturating_sub(from.at.clock).saturating_sub(gap));
        let level = |third: u64| level_at(from.at.clock + length / 3 * third);
        // The very last points have nothing after them to correct their noise.
        let late_gain = level_at(from.at.clock + (length - length / 20)) - level(2);
        let top = surely_reached(&points[index..]).min(level(2) + 1.3 * late_gain);
        let thirds = [level(1) - from.floor as f64, level(2) - level(1), top - level(2)];
        let is_steady = thirds[0] > 0.0 && thirds[1].min(thirds[2]) >= 0.22 * gain;
        let goes_on = end.saturating_sub(to.at.clock) <= gap.saturating_mul(3).max(span / 10);

        // A late start must come after a calm, and is not the tail of a curve that flattens.
        let skipped = from.at.clock.saturating_sub(first_clock);
        let is_from_the_start = skipped <= span / 3;
        let earlier_gain = from.floor as f64 - level_at(from.at.clock.saturating_sub(span));
        let earlier_high = points[..=index].iter().map(|point| point.high).max().unwrap_or(0);
        let calm = points[..=index]
            .iter()
            .filter(|it| it.at.clock >= from.at.clock.saturating_sub(span / 2));
        let calm_high = calm.map(|point| point.high).fold(points[index + 1].high, u64::min);
        let is_no_cycle = gain > 1.5 * earlier_high.saturating_sub(calm_high) as f64;
        let is_new = is_from_the_start || (earlier_gain <= 0.7 * gain && is_no_cycle);
        let first_from = |step: u32| floor.iter().map(|it| it.1).find(|it| it.at.step >= step);
        let edges = first_from(from.at.step.saturating_add(1)).zip(first_from(to.at.step));
        let per_step =
            edges.filter(|(first, last)| first.at.step < last.at.step).map(|(first, last)| {
                last.floor.saturating_sub(first.floor) as f64
                    / f64::from(last.at.step - first.at.step)
            });
        (is_steady && goes_on && is_new).then_some(Growth { from, to, rises, per_step })
    })
}

/// The last point, less the noise that the others have. Where each step has a
/// spike, the troughs between them are far steadier than the points at large.
fn surely_reached(points: &[TrendPoint]) -> f64 {
    let troughs = points.array_windows().filter(|[before, point]| point.floor < before.floor);
    let troughs: Vec<_> = troughs.map(|[_, point]| point.floor).collect();
    let by_all = less_noise(&points.iter().map(|point| point.floor).collect::<Vec<_>>(), 2.0);
    let rises = troughs.array_windows().filter(|[before, trough]| trough > before).count();
    if rises < FEWEST_RISES { by_all } else { by_all.max(less_noise(&troughs, 4.0)) }
}

/// The last value, less so many times what a value on average lies above a later one.
fn less_noise(values: &[u64], times: f64) -> f64 {
    let excesses = values.iter().rev().scan(u64::MAX, |lowest, &value| {
        *lowest = value.min(*lowest);
        Some((value - *lowest) as f64)
    });
    values[values.len() - 1] as f64 - times * excesses.sum::<f64>() / values.len() as f64
}

/// How fast, in the best unit that is known.
#[derive(Clone, Copy)]
pub struct Pace {
    pub per_repetition: Option<(f64, [&'static str; 2])>,
    pub per_second: f64,
}

impl Growth {
    pub fn bytes(&self) -> u64 {
        self.to.floor - self.from.floor
    }

    pub fn passes(&self) -> u32 {
        self.to.at.passes.saturating_sub(self.from.at.passes)
    }

    /// The same without its passes. A line outside the model is better timed by its own runs, as
    /// equal layers in a row count as several passes.
    pub fn without_passes(mut self) -> Self {
        self.to.at.passes = self.from.at.passes;
        self
    }

    /// `has_repetitions` says that the trend has a value for each allocation of one line.
    pub fn pace(&self, has_repetitions: bool) -> Pace {
        let (from, to, bytes) = (self.from, self.to, self.bytes() as f64);
        let units = [
            (u64::from(to.at.step.saturating_sub(from.at.step)), ["step", "steps"]),
            (u64::from(self.passes()), ["pass", "passes"]),
            (
                if has_repetitions { to.index - from.index } else { 0 },
                ["allocation", "allocations"],
            ),
        ];
        let unit = units.into_iter().find(|&(count, _)| count >= FEWEST_RISES as u64);
        Pace {
            per_repetition: unit.map(|(count, name)| {
                (self.per_step.filter(|_| name[0] == "step").unwrap_or(bytes / count as f64), name)
            }),
            per_second: bytes / seconds(to.at.time.saturating_sub(from.at.time).max(1)),
        }
    }
}

impl Pace {
    /// Such as `2.0 MiB a step`.
    pub fn words(&self) -> String {
        match self.per_repetition {
            Some((bytes, ["allocation", _])) => format!("{} each time it runs", size(bytes as u64)),
            Some((bytes, [unit, _])) => format!("{} a {unit}", size(bytes as u64)),
            None => format!("{} a minute", size((self.per_second * 60.0) as u64)),
        }
    }

    /// Adds the pace to `finding`, with how long the device lasts and how bad that is. `others` is
    /// how many times faster the device fills than this one pace says.
    pub fn forecast(&self, mut finding: Finding, row: &DeviceView, others: f64) -> Finding {
        let room =
            row.headroom().map(|room| room.saturating_sub(passing_need(row)) as f64 / others);
        let seconds_left = room.map(|room| room / self.per_second);
        let left = room.zip(self.per_repetition).map(|(room, (bytes, unit))| (room / bytes, unit));
        let grown = (finding.wasted_bytes as f64 * others) as u64;
        let is_threat = match left {
            Some((left, _)) => left <= THREATENING_REPETITIONS,
            None => {
                seconds_left.is_some_and(|left| left <= THREATENING_SECONDS && grown >= 16 << 20)
            }
        };
        finding.severity = match row.headroom() {
            Some(room) if room < grown => Severity::Critical,
            _ => Severity::warning_if(is_threat || row.share(grown) >= THREATENING_SHARE),
        };
        if let Some(time) = seconds_left.map(duration) {
            let when = left.map_or(time.clone(), |(left, [one, many])| {
                format!("{} ({time})", counted(left as u64, one, many))
            });
            finding.summary += &format!(" At that rate {} is full in about {when}.", row.name);
        }
        finding
            .with("bytes_per_step", self.per_repetition.map(|(bytes, _)| bytes as u64))
            .with("step_unit", self.per_repetition.map(|(_, [unit, _])| unit))
            .with("bytes_per_minute", (self.per_second * 60.0) as u64)
            .with("steps_until_full", left.map(|(left, _)| left as u64))
            .with("seconds_until_full", seconds_left)
    }
}

/// What a step takes for a moment, above where the job ended. It fails when that no longer fits.
fn passing_need(row: &DeviceView) -> u64 {
    let end = row.ledger.end_of(row.process);
    let lately = end - (end - row.process.first_seen) / 10;
    let above = |gauge: &TimeSeries| gauge.highest_since(lately)?.checked_sub(gauge.current()?);
    row.allocated_bytes().series().and_then(above).unwrap_or(0)
}
