//! Finds "the end" of a process: the last moment before its interpreter tears down.
//!
//! Teardown frees everything, which must not erase a leak, so the events after its first sign are
//! deferred. The sign can come early: Python waits for its other threads inside `Py_FinalizeEx`,
//! and a prompt survives an exception. Then the deferred events are replayed.

use super::checkpoint_writer::CheckpointWriter;
use super::usage::Usage;
use crate::model::{Ending, Event, EventKind, Fact, GpuIndex, Nanos, Sample};

/// More events than this, beyond one free for each live block, mean that the program still runs.
const MAX_EXTRA_EVENTS: usize = 1 << 18;
/// A pool that still changes this long after the sign belongs to a program that still runs.
const POLL_GRACE_NS: Nanos = 1_000_000_000;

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
    deferred: Vec<Event>,
    max_deferred: usize,
    /// A free invalidates later host samples, and a driver call later GPU samples too.
    has_freed: bool,
    has_called_driver: bool,
    /// The GPUs that have been sampled since teardown began. `None` is the host.
    sampled: Vec<Option<GpuIndex>>,
}

pub(super) enum Disposition {
    Apply,
    Defer,
    /// The teardown was a false alarm: apply these deferred events first, then the current one.
    Replay(Vec<Event>),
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
                let max_deferred = live_blocks + MAX_EXTRA_EVENTS;
                let (deferred, sampled) = (Vec::new(), Vec::new());
                *self = Self::Begun(Begun {
                    time,
                    ending,
                    thread,
                    deferred,
                    max_deferred,
                    has_freed: false,
                    has_called_driver: false,
                    sampled,
                });
            }
        }
    }

    #[inline]
    pub fn classify(&mut self, event: &Event, live_blocks: impl FnOnce() -> usize) -> Disposition {
        if matches!(self, Self::Waiting(thread) if *thread == event.thread) {
            self.begin(event.time, event.thread, Ending::Finalizing, live_blocks());
        }
        let Self::Begun(begun) = self else { return Disposition::Apply };

        // The samples asked for at the end arrive just after it.
        if let EventKind::Sample(sample) = event.kind {
            let device = sampled_device(sample);
            let is_stale = if device.is_some() { begun.has_called_driver } else { begun.has_freed };
            if !is_stale && !begun.sampled.contains(&device) {
                begun.sampled.push(device);
                return Disposition::Apply;
            }
        }
        // A pool is not polled once the interpreter has really begun to free things.
        let is_polled = matches!(event.kind, EventKind::Polled(_));
        if is_polled && event.time <= begun.time.saturating_add(POLL_GRACE_NS) {
            return Disposition::Apply;
        }
        let is_finalizing = begun.ending == Ending::Finalizing;
        let is_still_running = is_polled
            || event.kind.takes_memory() && !(is_finalizing && event.thread == begun.thread);
        if is_still_running || begun.deferred.len() >= begun.max_deferred {
            let deferred = std::mem::take(&mut begun.deferred);
            *self = if is_finalizing { Self::Waiting(begun.thread) } else { Self::NotBegun };
            return Disposition::Replay(deferred);
        }
        begun.has_freed |= matches!(event.kind, EventKind::Free { .. } | EventKind::Driver(_));
        begun.has_called_driver |= matches!(event.kind, EventKind::Driver(_));
        begun.deferred.push(event.clone());
        Disposition::Defer
    }

    pub fn waiting_thread(&self) -> Option<u32> {
        if let Self::Waiting(thread) = *self { Some(thread) } else { None }
    }

    /// `usage` has the samples that were applied since teardown began.
    pub fn checkpoint(&self, usage: &Usage, out: &mut CheckpointWriter) {
        let Self::Begun(begun) = self else { return };
        let ending = Event::fact(begun.time, out.process, Fact::Ending(begun.ending));
        out.push_deferred(&Event { thread: begun.thread, ..ending });
        let applied =
            usage.last_samples().filter(|&it| begun.sampled.contains(&sampled_device(it)));
        applied.for_each(|sample| out.push(EventKind::Sample(sample)));
        begun.deferred.iter().for_each(|event| out.push_deferred(event));
    }

    /// After an exit, the deferred events can never be replayed.
    pub fn on_exit(&mut self) {
        if let Self::Begun(begun) = self {
            begun.deferred = Vec::new();
        }
    }
}

fn sampled_device(sample: Sample) -> Option<GpuIndex> {
    if let Sample::Gpu { gpu, .. } = sample { Some(gpu) } else { None }
}
