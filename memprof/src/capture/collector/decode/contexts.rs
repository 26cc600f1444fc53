//! Tracks which device a call is for. That is no argument, but the calling thread's state.

use memprof_common::{Header, Return};
use rustc_hash::FxHashMap;

use crate::capture::collector::probes::Call;
use crate::model::{Device, DriverChange};

const MAX_CONTEXT_DEPTH: usize = 64;

/// A device, and a context on it; 0 is the primary one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DeviceContext {
    pub device: Device,
    pub context: u64,
}

impl DeviceContext {
    fn primary(device: Device) -> Self {
        Self { device, context: 0 }
    }

    fn closed(self) -> DriverChange {
        DriverChange::ContextClosed { device: self.device, context: self.context }
    }
}

#[derive(Debug, Default)]
pub(super) struct Contexts {
    /// Threads may have chosen their devices before tracing began.
    pub missed_start: bool,
    /// The runtime holds primary contexts in ways that the probes may not see.
    pub uses_runtime: bool,
    threads: FxHashMap<u32, ThreadContexts>,
    owners: FxHashMap<u64, DeviceContext>,
    primary_references: FxHashMap<Device, u64>,
    pool_devices: FxHashMap<u64, Device>,
}

#[derive(Debug, Default)]
struct ThreadContexts {
    /// The device that the thread chose through the runtime API.
    device: Option<Device>,
    /// The driver's stack of contexts, and when its top was set.
    stack: Vec<u64>,
    changed: u64,
}

pub(super) fn ordinal(argument: u64) -> Device {
    u8::try_from(argument as u32).map_or(Device::UnknownGpu, Device::Gpu)
}

/// A `CUmemLocation` is `type` and `id`, 32 bits each (cuda.h). The type is 1 for
/// `CU_MEM_LOCATION_TYPE_DEVICE`, and 2 to 4 for `_HOST`, `_HOST_NUMA` and `_HOST_NUMA_CURRENT`.
pub(super) fn location(word: u64) -> Option<Device> {
    match word as u32 {
        1 => Some(ordinal(word >> 32)),
        2..=4 => Some(Device::Cpu),
        _ => None,
    }
}

impl Contexts {
    pub fn current(&self, thread: u32) -> DeviceContext {
        let default = if self.missed_start { Device::UnknownGpu } else { Device::Gpu(0) };
        let Some(thread) = self.threads.get(&thread) else {
            return DeviceContext::primary(default);
        };
        let known = thread.stack.last().and_then(|context| self.owners.get(context));
        known.copied().unwrap_or(DeviceContext::primary(thread.device.unwrap_or(default)))
    }

    pub fn pool_device(&self, pool: u64) -> Option<Device> {
        self.pool_devices.get(&pool).copied()
    }

    pub fn set_current(&mut self, header: &Header, context: u64) {
        self.pop(header);
        if context != 0 {
            self.push(header, context);
        }
    }

    pub fn push(&mut self, header: &Header, context: u64) {
        let thread = self.threads.entry(header.thread).or_default();
        if thread.stack.len() == MAX_CONTEXT_DEPTH {
            thread.stack.remove(0);
        }
        thread.stack.push(context);
        thread.changed = header.time;
    }

    pub fn pop(&mut self, header: &Header) {
        if let Some(thread) = self.threads.get_mut(&header.thread) {
            thread.stack.pop();
        }
    }

    pub fn forget_thread(&mut self, thread: u32) {
        self.threads.remove(&thread);
    }

    /// Applies a call that succeeded.
    pub fn apply(&mut self, call: Call, record: &Return) -> Option<DriverChange> {
        let (header, arguments) = (&record.entry.header, record.entry.arguments);
        match call {
            Call::SetDevice => self.set_device(header, ordinal(arguments[0])),
            Call::CreatePool | Call::LocationPool => self
                .pool_devices
                .extend(location(record.extra).map(|device| (record.result, device))),
            Call::DevicePool => {
                self.pool_devices.insert(record.result, ordinal(arguments[1]));
            }
            Call::RetainPrimaryContext => {
                let device = ordinal(arguments[1]);
                self.owners.insert(record.result, DeviceContext::primary(device));
                let references = self.primary_references.entry(device).or_default();
                *references += 1;
                return (*references == 1).then_some(DriverChange::ContextOpened { device });
            }
            Call::ReleasePrimaryContext => {
                let device = ordinal(arguments[0]);
                let references = self.primary_references.get_mut(&device)?;
                *references = references.checked_sub(1)?;
                let was_last = *references == 0 && !self.missed_start && !self.uses_runtime;
                return was_last.then_some(DeviceContext::primary(device).closed());
            }
            Call::CreateContext { device_argument } => {
                let device = ordinal(arguments[device_argument]);
                self.owners.insert(record.result, DeviceContext { device, context: record.result });
                self.push(header, record.result);
                return Some(DriverChange::ContextOpened { device });
            }
            Call::DestroyContext => {
                if let Some(thread) = self.threads.get_mut(&header.thread) {
                    thread.stack.pop_if(|context| *context == arguments[0]);
                }
                return self.owners.remove(&arguments[0]).map(DeviceContext::closed);
            }
            Call::ResetPrimaryContext => {
                return Some(DeviceContext::primary(ordinal(arguments[0])).closed());
            }
            Call::ResetDevice => {
                return Some(DeviceContext::primary(self.current(header.thread).device).closed());
            }
            _ => {}
        }
        None
    }

    fn set_device(&mut self, call: &Header, device: Device) {
        let thread = self.threads.entry(call.thread).or_default();
        thread.device = Some(device);
        if thread.changed < call.time {
            thread.stack.pop();
        } else if let Some(&context) = thread.stack.last() {
            // The runtime made this context current during the call, so it is this device's.
            self.owners.entry(context).or_insert(DeviceContext::primary(device));
        }
    }
}
