//! What a job asked PyTorch's allocator for, which a replay needs besides the block that it got.
//!
//! [`EventKind`] was released as an exhaustive enum, and requests are too frequent to be facts. So
//! a request travels just before its allocation, as a call of a function that no probe has.

use rustc_hash::FxHashSet;

use super::device::Device;
use super::event::{Event, EventKind};
use super::fact::FunctionId;
use super::process::ProcessId;

const REQUEST_FUNCTION: FunctionId = FunctionId::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The bytes that were asked for, before any rounding.
    pub size: u64,
    /// The stream's handle, which is 0 for the default stream.
    pub stream: u64,
}

impl Request {
    /// The commonest request. After a process's first request, it needs no event.
    pub(crate) fn implied_by(block_size: u64) -> Self {
        Self { size: block_size, stream: 0 }
    }

    /// The event that precedes an allocation. `None` says that its request could not be read.
    pub(crate) fn encode(request: Option<Self>, device: Device) -> EventKind {
        let Self { size, stream } = request.unwrap_or(Self { size: 0, stream: 0 });
        EventKind::Call { function: REQUEST_FUNCTION, device, size, status: 0, latency: stream }
    }

    pub(crate) fn is_encoded_in(kind: &EventKind) -> bool {
        matches!(kind, EventKind::Call { function: REQUEST_FUNCTION, .. })
    }
}

/// Pairs each allocation on a GPU with its request.
#[derive(Debug, Default)]
pub struct RequestReader {
    /// The request in the last event, if that was one.
    pending: Option<(ProcessId, Option<Request>)>,
    /// The processes whose requests are recorded.
    recorded: FxHashSet<ProcessId>,
}

impl RequestReader {
    /// Takes every event in order. For an allocation, it returns the request if that is known.
    pub fn read(&mut self, event: &Event) -> Option<Request> {
        let pending = self.pending.take().filter(|&(process, _)| process == event.process);
        match event.kind {
            EventKind::Call { function: REQUEST_FUNCTION, size, latency: stream, .. } => {
                self.recorded.insert(event.process);
                self.pending =
                    Some((event.process, (size > 0).then_some(Request { size, stream })));
                None
            }
            EventKind::Alloc { size, totals: Some(_), .. } => match pending {
                Some((_, request)) => request,
                None => self.recorded.contains(&event.process).then(|| Request::implied_by(size)),
            },
            _ => None,
        }
    }
}
