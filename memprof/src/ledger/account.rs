//! What one process holds on each device, layer by layer.

use std::collections::BTreeMap;

use super::{Pool, Tally};
use crate::model::{Device, Nanos};

pub type Accounts = BTreeMap<Device, Account>;

/// The layers overlap: the pool's segments are among the driver's allocations.
#[derive(Debug, Default)]
pub struct Account {
    pub pool: Pool,
    /// All that the driver gave; on the host, that is pinned memory.
    pub driver: Tally,
    /// The part of `driver` that came from the driver's own pools.
    pub stream_ordered: Tally,
}

impl Account {
    pub(super) fn clear(&mut self, time: Nanos) {
        self.pool.clear(time);
        self.driver.bytes.subtract(time, u64::MAX);
        self.stream_ordered.bytes.subtract(time, u64::MAX);
    }
}
