//! Detaches probes in the background: it is too slow for the thread that reads events.

use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use aya::programs::uprobe::UProbeLink;

use super::activity::AttachActivity;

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
    activity: AttachActivity,
    thread: JoinHandle<()>,
}

impl LinkCloser {
    pub fn start(activity: AttachActivity) -> std::io::Result<Self> {
        let (links, queue) = mpsc::channel();
        let attaching = activity.clone();
        let thread = thread::Builder::new().name("closer".into()).spawn(move || {
            while let Ok(first) = queue.recv() {
                // Perf links close one at a time, under a lock that attaching needs.
                if let Link::Perf(_) = first {
                    while attaching.is_within(CLOSE_DELAY) {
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
        Ok(Self { links, activity, thread })
    }

    pub fn close(&self, links: Vec<Link>) {
        // If the thread has exited, the failed send drops the link here.
        links.into_iter().for_each(|link| drop(self.links.send(link)));
    }

    pub fn finish(self) {
        self.activity.clear();
        drop(self.links);
        let _ = self.thread.join();
    }
}
