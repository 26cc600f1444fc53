//! The floor of a quantity over a run of any length, in a few points.

use crate::model::Nanos;

const MOST_POINTS: usize = 64;

/// Where in a run a value was seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// The work done so far: allocations on the device where they are counted, and otherwise time.
    pub clock: u64,
    pub time: Nanos,
    pub step: u32,
    /// See [`Training::passes`](super::Training::passes).
    pub passes: u32,
}

/// The lowest of a stretch of values.
#[derive(Clone, Copy, Debug)]
pub struct TrendPoint {
    pub floor: u64,
    pub at: Progress,
    /// How many values came before it.
    pub index: u64,
    /// The most that was reached in the stretch.
    pub high: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Trend {
    points: Vec<TrendPoint>,
    count: u64,
    /// A stretch is two to this power values long.
    halvings: u32,
}

impl Trend {
    pub fn points(&self) -> &[TrendPoint] {
        &self.points
    }

    pub fn record(&mut self, at: Progress, floor: u64, high: u64) {
        self.push(TrendPoint { floor, at, index: self.count, high });
        self.count += 1;
        if self.points.len() > MOST_POINTS {
            self.halvings += 1;
            std::mem::take(&mut self.points).into_iter().for_each(|point| self.push(point));
        }
    }

    fn push(&mut self, point: TrendPoint) {
        match self.points.last_mut() {
            Some(last) if last.index >> self.halvings == point.index >> self.halvings => {
                let high = last.high.max(point.high);
                *last = TrendPoint { high, ..if point.floor < last.floor { point } else { *last } };
            }
            _ => self.points.push(point),
        }
    }
}
