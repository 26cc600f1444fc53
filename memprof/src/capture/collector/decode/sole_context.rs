//! Decides when a process can do without the probe on `cuCtxSetCurrent`.
//!
//! XLA and NCCL call that function in every step. It only matters where there is a second context
//! to choose, and creating one takes the driver longer than attaching the probe again takes.

use memprof_common::Hit;

use crate::capture::collector::probes::{Action, Call, Hook};
use crate::model::Visibility;

/// A program that creates contexts of its own mostly does so as it starts, before this many calls.
const MIN_CALLS: u32 = 1000;

#[derive(Debug, Default)]
pub(super) struct SoleContext {
    sees_one_gpu: bool,
    has_others: bool,
    calls: u32,
}

impl SoleContext {
    pub fn on_visibility(&mut self, visibility: &Visibility) {
        let list = visibility.variables.get("CUDA_VISIBLE_DEVICES");
        self.sees_one_gpu = list.is_some_and(|list| !list.contains(','))
            || visibility.device_files.as_ref().is_some_and(|files| files.len() == 1);
    }

    pub fn on_entry(&mut self, action: Action, entry: &Hit) {
        match action {
            Action::Hook(Hook::SetContext) => self.calls = self.calls.saturating_add(1),
            Action::Call(Call::CreateContext { .. }) => self.has_others = true,
            // The variable may have changed since the driver read it.
            Action::Call(Call::RetainPrimaryContext) => {
                self.has_others |= entry.arguments[1] as u32 != 0
            }
            _ => {}
        }
    }

    pub fn needs_probe(&self) -> bool {
        !self.sees_one_gpu || self.has_others || self.calls < MIN_CALLS
    }
}
