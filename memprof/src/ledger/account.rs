//! What one process holds on each device, layer by layer.

use std::collections::BTreeMap;

use super::change_context::ChangeContext;
use super::{AllocationCounter, Attribution, Pool, Trend};
use crate::model::{Device, Owner, StackId};

pub type Accounts = BTreeMap<Device, Account>;

/// The layers overlap: the pool's segments are among the driver's allocations.
#[derive(Debug, Default)]
pub struct Account {
    pub pool: Pool,
    /// All driver allocations. On the host, they are page-locked memory.
    pub driver: AllocationCounter,
    /// The part of `driver` that came from the driver's own pools.
    pub stream_ordered: AllocationCounter,
    /// The part of `driver` that is managed memory, which a GPU does not charge.
    pub managed: u64,
    /// The framework's own driver allocations: its segments or, if it keeps no pool, its tensors.
    pub framework_calls: Attribution,
    /// The driver allocations of all other callers.
    pub library_calls: Attribution,
    /// The stack of the call that created the device's context.
    pub opened_by: Option<StackId>,
    /// What the GPU charged beyond the pool and the libraries, at the last sample.
    pub unattributed: u64,
}

impl Account {
    pub(super) fn apply_used(&mut self, used: u64) {
        let pool = self.pool.reserved.current().unwrap_or(0).max(self.framework_calls.live());
        self.unattributed = used.saturating_sub(pool).saturating_sub(self.library_calls.live());
    }

    pub(super) fn clear_trends(&mut self) {
        self.pool.trend = Trend::default();
        for table in [&mut self.pool.tensors, &mut self.framework_calls, &mut self.library_calls] {
            table.clear_trends();
        }
    }

    /// `key` is unique among the device's driver allocations.
    pub(super) fn driver_allocate(&mut self, at: &ChangeContext, key: u64, size: u64) {
        self.driver.allocate(at.time, size);
        let is_pool_call = at.stacks.stack(at.stack).site.owner == Some(Owner::Pool);
        if is_pool_call { &mut self.framework_calls } else { &mut self.library_calls }
            .allocate(at, key, size, None);
    }

    pub(super) fn driver_free(&mut self, at: &ChangeContext, key: u64, size: u64) {
        self.driver.free(at.time, size);
        self.framework_calls.free(at, key, None).or_else(|| self.library_calls.free(at, key, None));
    }

    /// The stack of the driver allocation with this key.
    pub(super) fn driver_stack(&self, key: u64) -> Option<StackId> {
        self.framework_calls.stack_of(key).or_else(|| self.library_calls.stack_of(key))
    }

    pub(super) fn clear(&mut self, at: &ChangeContext) {
        self.managed = 0;
        self.pool.clear(at);
        self.framework_calls.free_all(at);
        self.library_calls.free_all(at);
        self.driver.bytes.subtract(at.time, u64::MAX);
        self.stream_ordered.bytes.subtract(at.time, u64::MAX);
    }
}
