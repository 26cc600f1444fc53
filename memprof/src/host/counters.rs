//! The interface that each GPU vendor's driver is read through.

use std::collections::BTreeMap;

use crate::model::{Gpu, GpuMemory};

/// Used bytes by PID. `None` is for a process that the driver lists without a size.
pub type UsageByPid = BTreeMap<u32, Option<u64>>;

/// One vendor's memory counters. `index` is a position in the list that `gpus` returned.
pub(super) trait Counters: Send {
    fn gpus(&self) -> Vec<Gpu>;
    /// The GPUs as they are now, if they can have changed. Each keeps its index.
    fn rescan(&mut self) -> Option<Vec<Gpu>> {
        None
    }

    fn version(&self) -> Option<String>;
    fn memory(&self, index: usize) -> GpuMemory;
    /// The error says why there is no list.
    fn usage_by_pid(&mut self, index: usize) -> Result<UsageByPid, String>;
}
