//! Detects a process's OOMs, and passes on the later readings that describe them.

use super::state::Process;
use crate::ledger::node_context::NodeContext;
use crate::ledger::oom_events::{OomKind, OomRequest};
use crate::model::{Device, DriverChange, Event, EventKind, OUT_OF_MEMORY, Owner, Sample};

impl Process {
    pub(super) fn track_ooms(&mut self, event: &Event, context: NodeContext) {
        match event.kind {
            EventKind::OutOfMemory { device, size, .. } => {
                let asked_driver = self.incidents.has_pool_failed(event.thread);
                self.record_oom(
                    event,
                    device,
                    Some(size).filter(|&it| it > 0),
                    OomKind::Framework { asked_driver },
                    context,
                );
            }
            EventKind::Call { function, device, size, status: OUT_OF_MEMORY, .. } => {
                let is_pool_call = match &context.stacks.stack(event.stack).site.owner {
                    Some(owner) => *owner == Owner::Pool,
                    None => self.libraries.iter().any(|probed| probed.library.is_framework()),
                };
                let kind = if is_pool_call {
                    OomKind::PoolCall(function)
                } else {
                    OomKind::Call(function)
                };
                self.record_oom(event, device, Some(size).filter(|&size| size > 0), kind, context);
            }
            EventKind::Driver(change) => {
                self.incidents.on_driver_change();
                if let DriverChange::Allocated { size, .. } | DriverChange::Created { size, .. } =
                    change
                {
                    self.incidents.on_driver_allocation(event.thread, size);
                }
            }
            EventKind::Sample(Sample::Gpu { .. }) => self.apply_used(event.time, context.gpus),
            _ => {}
        }
    }

    pub(super) fn record_oom(
        &mut self,
        event: &Event,
        device: Device,
        size: Option<u64>,
        kind: OomKind,
        context: NodeContext,
    ) {
        let Event { time, thread, stack, .. } = *event;
        let request = OomRequest {
            time,
            device: self.resolve_device(device, context.gpus),
            thread,
            size,
            stack,
            failure: kind,
        };
        self.memory.pool(request.device);
        self.incidents.record(request, &self.memory, &context.gpu_snapshots.latest);
    }
}
