//! Detaches probes in the background: it is too slow for the thread that reads events.

use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use aya::programs::uprobe::UProbeLink;

/// Processes tend to start in bursts, as a data loader's workers do.
const CLOSE_DELAY: Duration = Duration::from_millis(250);
const MAX_CLOSING_THREADS: usize = 64;

/// Keeps probes attached until it is dropped.
#[expect(dead_code, reason = "a link is only held")]
pub enum Link {
    Multi(OwnedFd),
    Perf(UProbeLink),
}

pub struct LinkCloser {
    links: Sender<Link>,
    /// When probes were last attached; `None` once no more will be.
    last_attach: Arc<Mutex<Option<Instant>>>,
    thread: JoinHandle<()>,
}

impl LinkCloser {
    pub fn start() -> std::io::Result<Self> {
        let (links, queue) = mpsc::channel();
        let last_attach = Arc::new(Mutex::new(None::<Instant>));
        let attached = Arc::clone(&last_attach);
        let is_busy = move || {
            attached.lock().is_ok_and(|time| time.is_some_and(|time| time.elapsed() < CLOSE_DELAY))
        };
        let thread = thread::Builder::new().name("closer".into()).spawn(move || {
            while let Ok(first) = queue.recv() {
                // Perf links close one at a time, under a lock that attaching needs.
                if let Link::Perf(_) = first {
                    while is_busy() {
                        thread::sleep(CLOSE_DELAY);
                    }
                    continue;
                }
                // Multi links that close together share one wait for the kernel.
                thread::scope(|scope| {
                    for link in
                        [first].into_iter().chain(queue.try_iter().take(MAX_CLOSING_THREADS))
                    {
                        let _ = thread::Builder::new().spawn_scoped(scope, move || drop(link));
                    }
                });
            }
        })?;
        Ok(Self { links, last_attach, thread })
    }

    pub fn close(&self, links: Vec<Link>) {
        // If the thread has exited, the failed send drops the link here.
        links.into_iter().for_each(|link| drop(self.links.send(link)));
    }

    /// Delays the closing of links, so that an attach that is about to happen is not blocked.
    pub fn defer_for_attach(&self) {
        self.set_last_attach(Some(Instant::now()));
    }

    pub fn finish(self) {
        self.set_last_attach(None);
        drop(self.links);
        let _ = self.thread.join();
    }

    fn set_last_attach(&self, time: Option<Instant>) {
        if let Ok(mut last_attach) = self.last_attach.lock() {
            *last_attach = time;
        }
    }
}
