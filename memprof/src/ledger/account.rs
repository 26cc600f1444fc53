//! What one process holds on each device, layer by layer.

use std::collections::BTreeMap;

use super::moment::Moment;
use super::{AllocationCounter, Attribution, Pool};
use crate::model::{Device, Owner, StackId};

pub type Accounts = BTreeMap<Device, Account>;

/// The layers overlap: the pool's segments are among the driver's allocations.
#[derive(Debug, Default)]
pub struct Account {
    pub pool: Pool,
    /// All that the driver gave; on the host, that is pinned memory.
    pub driver: AllocationCounter,
    /// The part of `driver` that came from the driver's own pools.
    pub stream_ordered: AllocationCounter,
    /// The part that is managed memory, which a GPU does not charge.
    pub managed: u64,
    /// The framework's own driver allocations: its segments or, if it keeps no pool, its tensors.
    pub framework_calls: Attribution,
    /// All others.
    pub library_calls: Attribution,
    /// The stack of the call that opened its context.
    pub opened_by: Option<StackId>,
    /// What the GPU charged beyond all these, when it was last asked.
    pub unattributed: u64,
}

impl Account {
    pub(super) fn note_used(&mut self, used: u64) {
        let pool = self.pool.reserved.current().unwrap_or(0).max(self.framework_calls.live());
        self.unattributed = used.saturating_sub(pool).saturating_sub(self.library_calls.live());
    }

    pub(super) fn forget_histories(&mut self) {
        self.pool.trend = super::Trend::default();
        for table in [&mut self.pool.tensors, &mut self.framework_calls, &mut self.library_calls] {
            table.forget_histories();
        }
    }

    /// `key` tells it from the device's other driver allocations.
    pub(super) fn take_from_driver(&mut self, at: &Moment, key: u64, size: u64) {
        self.driver.allocate(at.time, size);
        let is_frameworks = at.stacks.stack(at.stack).site.owner == Some(Owner::Pool);
        if is_frameworks { &mut self.framework_calls } else { &mut self.library_calls }
            .take(at, key, size, None);
    }

    pub(super) fn return_to_driver(&mut self, at: &Moment, key: u64, size: u64) {
        self.driver.free(at.time, size);
        self.framework_calls
            .give_back(at, key, None)
            .or_else(|| self.library_calls.give_back(at, key, None));
    }

    pub(super) fn clear(&mut self, at: &Moment) {
        self.managed = 0;
        self.pool.clear(at);
        self.framework_calls.give_back_all(at);
        self.library_calls.give_back_all(at);
        self.driver.bytes.subtract(at.time, u64::MAX);
        self.stream_ordered.bytes.subtract(at.time, u64::MAX);
    }
}
