//! Tells other threads, and a job that is held, that probes are being attached.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

/// Clones share their state.
#[derive(Clone, Default)]
pub struct AttachActivity {
    last_attach: Arc<Mutex<Option<Instant>>>,
    on_mark: Arc<OnceLock<Box<dyn Fn() + Send + Sync>>>,
}

impl AttachActivity {
    pub fn on_mark(&self, notify: impl Fn() + Send + Sync + 'static) {
        self.on_mark.get_or_init(|| Box::new(notify));
    }

    pub fn mark(&self) {
        self.set(Some(Instant::now()));
        self.on_mark.get().inspect(|notify| notify());
    }

    pub fn clear(&self) {
        self.set(None);
    }

    pub fn is_within(&self, window: Duration) -> bool {
        self.last_attach.lock().is_ok_and(|last| last.is_some_and(|last| last.elapsed() < window))
    }

    fn set(&self, time: Option<Instant>) {
        if let Ok(mut last) = self.last_attach.lock() {
            *last = time;
        }
    }
}
