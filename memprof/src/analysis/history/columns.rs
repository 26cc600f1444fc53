//! Lists of numbers in the forms that compress best.

use serde::{Serialize, Serializer};

/// Stores each number as its difference from the one before.
#[derive(Default)]
pub(super) struct Deltas {
    steps: Vec<i64>,
    last: i64,
}

/// Bytes that were added under a key, or taken away if negative, in order of row.
#[derive(Default, Serialize)]
pub(super) struct Changes {
    pub rows: Deltas,
    pub keys: Vec<usize>,
    pub bytes: Vec<i64>,
}

/// Like [`Changes`], for blocks that have addresses.
#[derive(Default, Serialize)]
pub(super) struct Placements {
    #[serde(flatten)]
    pub changes: Changes,
    pub addresses: Deltas,
}

impl Deltas {
    #[inline]
    pub fn push(&mut self, value: i64) {
        self.steps.push(value.wrapping_sub(std::mem::replace(&mut self.last, value)));
    }

    pub fn values(&self) -> impl Iterator<Item = i64> {
        self.steps.iter().scan(0_i64, |sum, &step| {
            *sum = sum.wrapping_add(step);
            Some(*sum)
        })
    }
}

impl Serialize for Deltas {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.steps.serialize(serializer)
    }
}

impl Changes {
    pub fn push(&mut self, row: usize, key: usize, bytes: i64) {
        self.rows.push(row as i64);
        self.keys.push(key);
        self.bytes.push(bytes);
    }
}

impl Placements {
    pub fn push(&mut self, row: usize, key: usize, address: u64, bytes: i64) {
        self.changes.push(row, key, bytes);
        self.addresses.push(signed(address));
    }
}

pub(super) fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
