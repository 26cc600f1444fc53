//! Finds "the end" of a process: the last moment before its interpreter tears down.
//!
//! Teardown frees everything, which must not erase a leak, so events after the sign of it are
//! held back. The sign can come early: Python waits for its other threads inside
//! `Py_FinalizeEx`, and a prompt survives an exception. Then what was held back counts after all.

use crate::model::{Ending, Event, EventKind, GpuIndex, Nanos, Sample};

/// Beyond one free for each live block, this many events are no teardown but a program at work.
const MOST_OTHER_EVENTS: usize = 1 << 18;
/// A pool that still changes this long after the sign, and before any teardown, is at work.
const LAST_POLL: Nanos = 1_000_000_000;

#[derive(Debug, Default)]
pub(super) enum Teardown {
    #[default]
    NotBegun,
    Begun(Begun),
    /// This thread is finalizing, but waits for others that still work.
    Waiting(u32),
}

#[derive(Debug)]
pub(super) struct Begun {
    time: Nanos,
    ending: Ending,
    thread: u32,
    held_back: Vec<Event>,
    room: usize,
    /// Host memory may have shrunk since; and if the driver has been called, a GPU's too.
    has_freed: bool,
    has_called_driver: bool,
    /// The GPUs, and as `None` the host, that have been sampled since.
    sampled: Vec<Option<GpuIndex>>,
}

pub(super) enum Verdict {
    Count,
    HoldBack,
    /// Count these first, then the event.
    Resume(Vec<Event>),
}

impl Teardown {
    pub fn since(&self) -> Option<Nanos> {
        match self {
            Self::Begun(begun) => Some(begun.time),
            _ => None,
        }
    }

    pub fn begin(&mut self, time: Nanos, thread: u32, ending: Ending, live_blocks: usize) {
        match self {
            Self::Begun(begun) if ending == Ending::Finalizing => {
                (begun.ending, begun.thread) = (ending, thread)
            }
            Self::Begun(_) => {}
            _ => {
                let room = live_blocks + MOST_OTHER_EVENTS;
                let (held_back, sampled) = (Vec::new(), Vec::new());
                *self = Self::Begun(Begun {
                    time,
                    ending,
                    thread,
                    held_back,
                    room,
                    has_freed: false,
                    has_called_driver: false,
                    sampled,
                });
            }
        }
    }

    pub fn judge(&mut self, event: &Event, live_blocks: impl FnOnce() -> usize) -> Verdict {
        if matches!(self, Self::Waiting(thread) if *thread == event.thread) {
            self.begin(event.time, event.thread, Ending::Finalizing, live_blocks());
        }
        let Self::Begun(begun) = self else { return Verdict::Count };

        // The samples asked for at the end arrive just after it.
        if let EventKind::Sample(sample) = event.kind {
            let device = if let Sample::Gpu { gpu, .. } = sample { Some(gpu) } else { None };
            let is_spoilt =
                if device.is_some() { begun.has_called_driver } else { begun.has_freed };
            if !is_spoilt && !begun.sampled.contains(&device) {
                begun.sampled.push(device);
                return Verdict::Count;
            }
        }
        // A pool is not polled once the interpreter has really begun to free things.
        let is_polled = matches!(event.kind, EventKind::Polled(_));
        if is_polled && event.time <= begun.time.saturating_add(LAST_POLL) {
            return Verdict::Count;
        }
        let is_finalizing = begun.ending == Ending::Finalizing;
        let works_on = is_polled
            || event.kind.takes_memory() && !(is_finalizing && event.thread == begun.thread);
        if works_on || begun.held_back.len() >= begun.room {
            let held_back = std::mem::take(&mut begun.held_back);
            *self = if is_finalizing { Self::Waiting(begun.thread) } else { Self::NotBegun };
            return Verdict::Resume(held_back);
        }
        begun.has_freed |= matches!(event.kind, EventKind::Free { .. } | EventKind::Driver(_));
        begun.has_called_driver |= matches!(event.kind, EventKind::Driver(_));
        begun.held_back.push(event.clone());
        Verdict::HoldBack
    }

    /// After an exit, nothing can make the held-back events count.
    pub fn settle(&mut self) {
        if let Self::Begun(begun) = self {
            begun.held_back = Vec::new();
        }
    }
}
