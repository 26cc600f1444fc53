//! Whether a baseline keeps rising. Warm-up, a cache that levels off and a cycle do not count.

use crate::ledger::TrendPoint;

pub const MIN_RISES: usize = 5;

#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub from: TrendPoint,
    pub to: TrendPoint,
    pub rises: usize,
    /// The gain per step, measured between the starts of steps, since a step can add many blocks.
    pub per_step: Option<f64>,
}

/// The longest steady rise that lasts until `end`, the clock's last value.
pub fn find(points: &[TrendPoint], end: u64) -> Option<Growth> {
    // A job often frees everything as it finishes.
    let top = (0..points.len()).rev().max_by_key(|&index| points[index].floor)?;
    let was_freed = |it: &Growth| points[points.len() - 1].floor <= it.to.floor - it.bytes() / 2;
    steady_rise(points, end).or_else(|| steady_rise(&points[..=top], end).filter(was_freed))
}

fn steady_rise(points: &[TrendPoint], end: u64) -> Option<Growth> {
    // The baseline is the points that nothing later falls below.
    let mut lowest = u64::MAX;
    let mut baseline: Vec<(usize, TrendPoint)> = Vec::new();
    for (index, &point) in points.iter().enumerate().rev() {
        if point.floor <= lowest {
            baseline.pop_if(|_| point.floor == lowest);
            baseline.push((index, point));
            lowest = point.floor;
        }
    }
    baseline.reverse();
    let (first_clock, to) = (points[0].at.clock, baseline.last()?.1);
    let level_at = |clock: u64| {
        baseline.iter().rev().find(|it| it.1.at.clock <= clock).map_or(lowest, |it| it.1.floor)
            as f64
    };

    (0..baseline.len().checked_sub(MIN_RISES)?).find_map(|start| {
        let ((index, from), rises) = (baseline[start], baseline.len() - 1 - start);
        let (gain, span) =
            ((to.floor - from.floor) as f64, to.at.clock.checked_sub(from.at.clock)?);
        let gap = span / rises as u64;
        let length = span.max(end.saturating_sub(from.at.clock).saturating_sub(gap));
        let level = |third: u64| level_at(from.at.clock + length / 3 * third);
        // The very last points have nothing after them to correct their noise.
        let late_gain = level_at(from.at.clock + (length - length / 20)) - level(2);
        let top = confirmed_level(&points[index..]).min(level(2) + 1.3 * late_gain);
        let thirds = [level(1) - from.floor as f64, level(2) - level(1), top - level(2)];
        let is_steady = thirds[0] > 0.0 && thirds[1].min(thirds[2]) >= 0.22 * gain;
        let continues = end.saturating_sub(to.at.clock) <= gap.saturating_mul(3).max(span / 10);

        // A late start must follow a flat stretch, and not be the tail of a curve that flattens.
        let skipped = from.at.clock.saturating_sub(first_clock);
        let is_from_the_start = skipped <= span / 3;
        let earlier_gain = from.floor as f64 - level_at(from.at.clock.saturating_sub(span));
        let earlier_high = points[..=index].iter().map(|point| point.high).max().unwrap_or(0);
        let flat = points[..=index]
            .iter()
            .filter(|it| it.at.clock >= from.at.clock.saturating_sub(span / 2));
        let flat_high = flat.map(|point| point.high).fold(points[index + 1].high, u64::min);
        let exceeds_earlier_cycles = gain > 1.5 * earlier_high.saturating_sub(flat_high) as f64;
        let is_new = is_from_the_start || (earlier_gain <= 0.7 * gain && exceeds_earlier_cycles);
        let first_from = |step: u32| baseline.iter().map(|it| it.1).find(|it| it.at.step >= step);
        let edges = first_from(from.at.step.saturating_add(1)).zip(first_from(to.at.step));
        let per_step =
            edges.filter(|(first, last)| first.at.step < last.at.step).map(|(first, last)| {
                last.floor.saturating_sub(first.floor) as f64
                    / f64::from(last.at.step - first.at.step)
            });
        (is_steady && continues && is_new).then_some(Growth { from, to, rises, per_step })
    })
}

/// The last point, minus the noise that the others have. Where each step has a
/// spike, the troughs between them are far steadier than the points at large.
fn confirmed_level(points: &[TrendPoint]) -> f64 {
    let troughs = points.array_windows().filter(|[before, point]| point.floor < before.floor);
    let troughs: Vec<_> = troughs.map(|[_, point]| point.floor).collect();
    let by_all = minus_noise(&points.iter().map(|point| point.floor).collect::<Vec<_>>(), 2.0);
    let rises = troughs.array_windows().filter(|[before, trough]| trough > before).count();
    if rises < MIN_RISES { by_all } else { by_all.max(minus_noise(&troughs, 4.0)) }
}

/// The last value, minus `factor` times the mean by which a value exceeds the lowest later one.
fn minus_noise(values: &[u64], factor: f64) -> f64 {
    let excesses = values.iter().rev().scan(u64::MAX, |lowest, &value| {
        *lowest = value.min(*lowest);
        Some((value - *lowest) as f64)
    });
    values[values.len() - 1] as f64 - factor * excesses.sum::<f64>() / values.len() as f64
}

impl Growth {
    pub fn bytes(&self) -> u64 {
        self.to.floor - self.from.floor
    }

    pub fn steps(&self) -> u32 {
        self.to.at.step.saturating_sub(self.from.at.step)
    }

    pub fn passes(&self) -> u32 {
        self.to.at.passes.saturating_sub(self.from.at.passes)
    }

    /// How many values the trend got meanwhile. A call site's gets one for each allocation.
    pub fn values(&self) -> u64 {
        self.to.index - self.from.index
    }
}
