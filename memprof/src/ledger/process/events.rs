//! Applies a process's frequent events: allocations, driver calls, marks, samples and polls.

use super::state::Process;
use crate::ledger::change_context::ChangeContext;
use crate::ledger::node_context::NodeContext;
use crate::ledger::{Account, OomKind, Phase, Trend};
use crate::model::{Device, DriverChange, Event, EventKind, IN_COLLECTION, Owner, Polled, Sample};

impl Process {
    /// Whether a call with this owner only makes room for a tensor, which has its own event.
    fn is_segment(&self, owner: Option<&Owner>) -> bool {
        let has_pool =
            |(&device, it): (&Device, &Account)| device != Device::Cpu && it.pool.is_known();
        owner == Some(&Owner::Pool) && self.memory.accounts.iter().any(has_pool)
    }

    pub(super) fn apply_frequent(&mut self, event: &Event, context: NodeContext) {
        let NodeContext { gpus: node, stacks, .. } = context;
        self.sequence += 1;
        if self.training.watches_frees() {
            self.track_backward_free(event, context);
        }
        let (time, sequence, stack) = (event.time, self.sequence, event.stack);
        let had_loop = self.training.has_loop;
        let (phase, range_path) = if event.is_before_tracing(context.is_imported) {
            (Phase::BeforeTracing, 0)
        } else if event.kind.takes_memory() {
            let known = stacks.stack(stack);
            let classes = self.training.classify(event.thread, stack, known);
            if !self.is_segment(known.site.owner.as_ref()) {
                self.loops.on_allocation(event.thread, stack, classes.0, stacks);
            }
            classes
        } else {
            (Phase::Other, 0)
        };
        let at = &ChangeContext {
            time,
            sequence,
            stack,
            phase,
            range_path,
            stacks,
            training: &self.training,
            loops: &self.loops,
        };
        match event.kind {
            EventKind::Alloc { device, address, size, totals } => {
                self.memory.allocate(at, self.resolve_device(device, node), address, size, totals);
            }
            EventKind::Free { device, address, size, totals } => {
                self.memory.free(at, self.resolve_device(device, node), address, size, totals);
            }
            EventKind::OutOfMemory { device, size, totals } => {
                self.memory.pool(self.resolve_device(device, node)).record_oom(at, size, totals);
            }
            EventKind::Driver(mut change) => {
                use DriverChange::{Allocated, ContextClosed, Created};
                if let Allocated { device, .. }
                | Created { device, .. }
                | ContextClosed { device, .. } = &mut change
                {
                    *device = self.resolve_device(*device, node);
                }
                self.memory.apply_driver_change(at, change);
            }
            EventKind::Call { function, size, status, latency, .. } => {
                self.calls.entry(function).or_default().record(latency, status, size, stack);
            }
            EventKind::Mark(mark) => {
                self.training.mark(mark, event, sequence, stacks);
                self.loops.mark(mark, event.thread);
            }
            EventKind::Sample(sample) => self.usage.record(time, self.training.step, sample),
            EventKind::Polled(Polled::Bytes { device, allocated, reserved }) => {
                self.memory.pool(device).poll_bytes(at, allocated, reserved);
                self.memory.update_mapped_peaks(device);
            }
            EventKind::Polled(Polled::Counts { device, counts }) => {
                let pool = self.memory.pool(device);
                let known = pool.counts.and_then(|counts| counts.out_of_memory).unwrap_or(0);
                if pool.counts.is_some_and(|last| counts.allocations < last.allocations) {
                    // Another reader has taken over and counts from zero, so the trend's clock does.
                    pool.trend = Trend::default();
                }
                pool.poll_counts(at, counts);
                if context.is_unprobed && counts.out_of_memory > Some(known) {
                    self.apply_used(time, node);
                    self.record_oom(event, device, None, OomKind::Counted, context);
                }
            }
            EventKind::Fact(_) => {}
        }
        self.track_ooms(event, context);
        let starts_work = event.kind.takes_memory()
            || matches!(event.kind, EventKind::Sample(Sample::Gpu { .. }));
        // Imports and the loading of data come before the first allocation, or before the loop.
        if starts_work && !std::mem::replace(&mut self.is_at_work, true)
            || had_loop != self.training.has_loop
        {
            self.usage.private_trend = Trend::default();
        }
    }

    fn track_backward_free(&mut self, event: &Event, context: NodeContext) {
        if let EventKind::Free { device, address, .. } = event.kind
            && event.stack != IN_COLLECTION
            && let Some(account) = self.accounts().get(&self.resolve_device(device, context.gpus))
            && let Some(stack) = account.pool.tensors.stack_of(address)
        {
            self.training.on_backward_free(context.stacks.stack(stack));
        }
    }
}
