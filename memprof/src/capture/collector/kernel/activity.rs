//! What the thread that attaches probes and the one that holds the job know of each other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Clones share their state.
#[derive(Clone, Default)]
pub struct AttachActivity {
    last_attach: Arc<Mutex<Option<Instant>>>,
    is_overdue: Arc<AtomicBool>,
}

impl AttachActivity {
    pub fn mark(&self) {
        self.set(Some(Instant::now()));
    }

    pub fn clear(&self) {
        self.set(None);
    }

    pub fn is_within(&self, window: Duration) -> bool {
        self.last_attach.lock().is_ok_and(|last| last.is_some_and(|last| last.elapsed() < window))
    }

    /// Whether the job was resumed without waiting for its probes.
    pub fn is_overdue(&self) -> bool {
        self.is_overdue.load(Ordering::SeqCst)
    }

    pub fn set_overdue(&self, is_overdue: bool) {
        self.is_overdue.store(is_overdue, Ordering::SeqCst);
    }

    fn set(&self, time: Option<Instant>) {
        if let Ok(mut last) = self.last_attach.lock() {
            *last = time;
        }
    }
}
