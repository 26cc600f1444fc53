//! The states that a history keeps: those asked for, and the first, last, highest and lowest of
//! each interval.

use serde::Serialize;

use super::catalog::MAX_LAYERS;
use super::columns::{Changes, Deltas, signed};
use crate::analysis::devices::Point;
use crate::analysis::units::seconds;
use crate::model::Nanos;

// A row's flags, which `history.js` repeats.
/// Its bytes by source are known.
pub(super) const IS_MOMENT: u8 = 1;
/// Its blocks and segments are known.
pub(super) const HAS_MAP: u8 = 2;
/// No change before the next row was left out.
pub(super) const HOLDS: u8 = 4;
/// It is a peak between two polls, which the job had left by the row's time.
pub(super) const IS_SPIKE: u8 = 8;

/// Allocated, reserved and used.
pub(super) type Totals = [Option<u64>; 3];

#[derive(Clone, Copy, Default)]
pub(super) struct State {
    pub time: Nanos,
    pub turn: u32,
    pub totals: Totals,
    pub layers: [i64; MAX_LAYERS + 1],
    pub is_spike: bool,
}

#[derive(Default, Serialize)]
pub(super) struct Rows {
    pub times: Deltas,
    pub turns: Deltas,
    /// An unknown total is -1.
    pub totals: [Deltas; 3],
    pub flags: Vec<u8>,
    pub layers: Changes,
    #[serde(skip)]
    last_layers: [i64; MAX_LAYERS + 1],
}

/// A state, and how many there have been.
type Numbered = (u64, State);

#[derive(Default)]
pub(super) struct RowWriter {
    pub rows: Rows,
    pub interval_log2: u32,
    current: Numbered,
    /// The interval's first state, and then the lowest and the highest of each total.
    extremes: Option<Box<[Numbered; 7]>>,
    written: u64,
}

impl Rows {
    pub fn push(&mut self, state: &State, flags: u8) {
        self.times.push(signed(state.time));
        self.turns.push(state.turn.into());
        for (column, total) in self.totals.iter_mut().zip(state.totals) {
            column.push(total.map_or(-1, signed));
        }
        for (layer, (&bytes, last)) in state.layers.iter().zip(&mut self.last_layers).enumerate() {
            if bytes != *last {
                self.layers.push(self.flags.len(), layer, bytes.wrapping_sub(*last));
                *last = bytes;
            }
        }
        self.flags.push(flags | if state.is_spike { IS_SPIKE } else { 0 });
    }

    /// The extremes of `count` intervals up to `end`, for an image.
    pub fn points(&self, end: Nanos, count: u64) -> Vec<Point> {
        let first = self.times.values().next().unwrap_or(0) as Nanos;
        let mut writer = RowWriter::new((end.saturating_sub(first) / count).max(1).ilog2());
        self.states().for_each(|state| writer.set(state));
        writer.set(State { time: end.max(writer.current.1.time), ..writer.current.1 });
        writer.keep(0);
        let point = |State {
                         time, totals: [allocated_bytes, reserved_bytes, used_bytes], ..
                     }| {
            Point { seconds: seconds(time), allocated_bytes, reserved_bytes, used_bytes }
        };
        writer.rows.states().map(point).collect()
    }

    /// Only the times and the totals.
    fn states(&self) -> impl Iterator<Item = State> {
        let mut totals = self.totals.each_ref().map(Deltas::values);
        self.times.values().map(move |time| State {
            time: time as Nanos,
            totals: totals.each_mut().map(|it| it.next()?.try_into().ok()),
            ..State::default()
        })
    }
}

impl RowWriter {
    pub fn new(interval_log2: u32) -> Self {
        Self { interval_log2, ..Self::default() }
    }

    /// `None` before the first state.
    pub fn current(&self) -> Option<&State> {
        (self.current.0 > 0).then_some(&self.current.1)
    }

    #[inline]
    pub fn set(&mut self, state: State) {
        if (state.time ^ self.current.1.time) >> self.interval_log2 != 0 {
            self.flush();
        }
        self.current = (self.current.0 + 1, state);
        let extremes = self.extremes.get_or_insert_with(|| Box::new([self.current; 7]));
        for (index, total) in state.totals.into_iter().enumerate() {
            if total < extremes[1 + 2 * index].1.totals[index] {
                extremes[1 + 2 * index] = self.current;
            } else if total > extremes[2 + 2 * index].1.totals[index] {
                extremes[2 + 2 * index] = self.current;
            }
        }
    }

    /// Keeps the current state, of which there must be one, and returns its row.
    pub fn keep(&mut self, flags: u8) -> usize {
        self.flush();
        let row = self.rows.flags.len() - 1;
        self.rows.flags[row] |= flags;
        row
    }

    fn flush(&mut self) {
        let Some(mut extremes) = self.extremes.take() else { return };
        extremes.sort_by_key(|it| it.0);
        for (number, state) in extremes.iter().chain([&self.current]) {
            if *number > self.written {
                if let Some(last) = self.rows.flags.last_mut().filter(|_| self.written > 0) {
                    *last |= if *number == self.written + 1 { HOLDS } else { 0 };
                }
                self.rows.push(state, 0);
                self.written = *number;
            }
        }
    }
}
