//! Memory step by step, in a bounded number of rows.

use crate::model::Nanos;

const MOST_ROWS: usize = 1024;

/// One step or, in a long run, several in a row.
#[derive(Clone, Copy, Debug)]
pub struct StepRow {
    pub first: u32,
    pub last: u32,
    pub began: Nanos,
    pub allocated: u64,
    pub peak: u64,
    /// The total at its end.
    pub end: u64,
}

#[derive(Debug, Default)]
pub(super) struct Steps {
    pub rows: Vec<StepRow>,
    /// How often the rows have been merged in pairs.
    halvings: u32,
}

impl Steps {
    pub fn record(&mut self, step: u32, time: Nanos, allocated: u64, total: u64) {
        self.push(StepRow {
            first: step,
            last: step,
            began: time,
            allocated,
            peak: total,
            end: total,
        });
        while self.rows.len() > MOST_ROWS {
            self.halvings += 1;
            std::mem::take(&mut self.rows).into_iter().for_each(|row| self.push(row));
        }
    }

    fn push(&mut self, row: StepRow) {
        // Setup keeps a row of its own.
        let group = |step: u32| step.checked_sub(1).map(|index| index >> self.halvings);
        match self.rows.last_mut() {
            Some(latest) if group(latest.first) == group(row.first) => {
                (latest.last, latest.end, latest.peak) =
                    (row.last, row.end, latest.peak.max(row.peak));
                latest.allocated = latest.allocated.saturating_add(row.allocated);
            }
            _ => self.rows.push(row),
        }
    }
}
