//! Decodes CUDA and HIP calls. Of nested calls, such as the driver's under the runtime's, only the
//! outermost counts.

use memprof_common::{Cookie, Hit, Return};
use rustc_hash::FxHashMap;

use super::contexts::{Contexts, location};
use crate::capture::collector::probes::Call;
use crate::model::{Device, DriverChange, EventKind, MemoryKind};

#[derive(Debug, Default)]
pub(super) struct Calls {
    /// Each thread's open calls, outermost first.
    stacks: FxHashMap<u32, Vec<OpenCall>>,
    /// What each thread's outermost open call will free; `None` once that has been sent.
    open_frees: FxHashMap<u32, Option<DriverChange>>,
}

#[derive(Debug)]
struct OpenCall {
    cookie: Cookie,
    stack_pointer: u64,
}

impl Calls {
    pub fn enter(&mut self, call: Call, entry: &Hit) {
        let (header, stack_pointer) = (entry.header, entry.arguments[5]);
        let stack = self.stacks.entry(header.thread).or_default();
        // If a call's stack frame is gone, its return was missed.
        let ended = stack
            .iter()
            .position(|open| open.stack_pointer < stack_pointer || open.cookie == header.cookie);
        stack.truncate(ended.unwrap_or(stack.len()));
        if stack.is_empty() {
            self.open_frees.remove(&header.thread);
            self.open_frees
                .extend(release(call, entry).map(|change| (header.thread, Some(change))));
        }
        stack.push(OpenCall { cookie: header.cookie, stack_pointer });
    }

    pub fn leave(
        &mut self,
        call: Call,
        record: &Return,
        contexts: &mut Contexts,
        emit: &mut impl FnMut(EventKind),
    ) {
        let header = record.entry.header;
        let stack = self.stacks.entry(header.thread).or_default();
        stack.truncate(
            stack.iter().position(|open| open.cookie == header.cookie).unwrap_or(stack.len()),
        );

        let succeeded = record.status == 0;
        let context_change = succeeded.then(|| contexts.apply(call, record)).flatten();
        if !stack.is_empty() {
            // The runtime opens its contexts inside other calls.
            let opened = context_change
                .filter(|change| matches!(change, DriverChange::ContextOpened { .. }));
            return opened.map(EventKind::Driver).into_iter().for_each(emit);
        }

        let freed =
            self.open_frees.remove(&header.thread).unwrap_or_else(|| release(call, &record.entry));
        let (device, size, acquired) = acquisition(call, record, contexts);
        if succeeded {
            if acquired.is_some() {
                // This may be the memory that another thread is just freeing: keep the order.
                self.open_frees
                    .values_mut()
                    .filter_map(Option::take)
                    .for_each(|change| emit(EventKind::Driver(change)));
            }
            acquired
                .or(freed)
                .or(context_change)
                .map(EventKind::Driver)
                .into_iter()
                .for_each(&mut *emit);
        }
        let (function, latency) =
            (header.cookie.probe().into(), record.time.saturating_sub(header.time));
        emit(EventKind::Call { function, device, size, status: record.status as u32, latency });
    }

    pub fn forget_thread(&mut self, thread: u32) {
        self.stacks.remove(&thread);
        self.open_frees.remove(&thread);
    }
}

/// What a call frees. That is known from its arguments alone.
fn release(call: Call, entry: &Hit) -> Option<DriverChange> {
    let [first, second, ..] = entry.arguments;
    match call {
        _ if first == 0 => None,
        Call::Free(kind) => Some(DriverChange::Freed { kind, address: first }),
        Call::Release => Some(DriverChange::Released { handle: first }),
        Call::Unmap => Some(DriverChange::Unmapped { address: first, size: second }),
        Call::FreeRange => Some(DriverChange::RangeFreed { address: first }),
        _ => None,
    }
}

/// The device and the bytes that a call asked for, and what it got if it succeeded.
fn acquisition(
    call: Call,
    record: &Return,
    contexts: &Contexts,
) -> (Device, u64, Option<DriverChange>) {
    let owner = contexts.current(record.entry.header.thread);
    let [first, second, third, fourth, ..] = record.entry.arguments;
    let allocation = |device, kind, address, size| {
        let allocated =
            DriverChange::Allocated { device, context: owner.context, kind, address, size };
        (device, size, (address != 0 && size != 0).then_some(allocated))
    };
    // A failed call has no pitch, and then the width stands in.
    let pitch = |width: u64| record.extra.max(width);
    let other = |size, change| (owner.device, size, Some(change));
    match call {
        Call::Alloc(kind) => allocation(owner.device, kind, record.result, second),
        Call::AllocPitched => allocation(
            owner.device,
            MemoryKind::Plain,
            record.result,
            pitch(third).saturating_mul(fourth),
        ),
        Call::Alloc3d => allocation(
            owner.device,
            MemoryKind::Plain,
            record.result,
            pitch(second).saturating_mul(third).saturating_mul(fourth),
        ),
        Call::AllocFromPool => {
            let device = contexts.pool_device(third).unwrap_or(owner.device);
            allocation(device, MemoryKind::StreamOrdered, record.result, second)
        }
        Call::Register => allocation(owner.device, MemoryKind::Pinned, first, second),
        Call::Create => {
            let device = location(record.extra).unwrap_or(owner.device);
            (
                device,
                second,
                Some(DriverChange::Created { device, handle: record.result, size: second }),
            )
        }
        Call::Retain => other(0, DriverChange::Retained { handle: record.result, address: second }),
        Call::Map => {
            other(second, DriverChange::Mapped { handle: fourth, address: first, size: second })
        }
        Call::ReserveRange => {
            other(second, DriverChange::RangeReserved { address: record.result, size: second })
        }
        _ => (owner.device, 0, None),
    }
}
