//! Tells other threads that probes are being attached.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// When a probe was last attached. Clones share that time.
#[derive(Clone, Default)]
pub struct AttachActivity(Arc<Mutex<Option<Instant>>>);

impl AttachActivity {
    pub fn mark(&self) {
        self.set(Some(Instant::now()));
    }

    pub fn clear(&self) {
        self.set(None);
    }

    pub fn is_within(&self, window: Duration) -> bool {
        self.0.lock().is_ok_and(|last| last.is_some_and(|last| last.elapsed() < window))
    }

    fn set(&self, time: Option<Instant>) {
        if let Ok(mut last) = self.0.lock() {
            *last = time;
        }
    }
}
