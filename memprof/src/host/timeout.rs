//! Keeps a hung driver from hanging memprof, by calling it on a thread that can be abandoned.

use std::cell::RefCell;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Duration;

use super::counters::{Counters, UsageByPid};
use crate::model::{Gpu, GpuMemory};

const CALL_TIMEOUT: Duration = Duration::from_millis(800);
const TIMEOUT_MESSAGE: &str = "the driver does not answer; check that nvidia-smi works";

type Call<C> = Box<dyn FnOnce(&mut C) + Send>;
/// The GPUs, and the driver's version.
type Description = (Vec<Gpu>, Option<String>);

/// Counters whose every call has a timeout.
pub(super) struct WithTimeout<C> {
    calls: Sender<Call<C>>,
    gpus: Vec<Gpu>,
    version: Option<String>,
    /// Closes when a call that timed out has returned. Until then no other call is made.
    timed_out_call: RefCell<Option<Receiver<()>>>,
}

/// Counters that are being opened on their thread.
pub(super) struct Opening<C> {
    calls: Sender<Call<C>>,
    outcome: Receiver<Result<Description, String>>,
}

impl<C: Counters + 'static> Opening<C> {
    pub fn start(open: fn() -> Result<C, String>) -> Self {
        let ((calls, queue), (opened, outcome)) = (mpsc::channel::<Call<C>>(), mpsc::channel());
        let failed = opened.clone();
        let serve = move || match open() {
            Ok(mut counters) => {
                let _ = opened.send(Ok((counters.gpus(), counters.version())));
                queue.into_iter().for_each(|call| call(&mut counters));
            }
            Err(reason) => drop(opened.send(Err(reason))),
        };
        if let Err(error) = std::thread::Builder::new().name("driver".into()).spawn(serve) {
            let _ = failed.send(Err(error.to_string()));
        }
        Self { calls, outcome }
    }

    /// `None` if the counters are still opening after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Result<WithTimeout<C>, String>> {
        let outcome = self.outcome.recv_timeout(timeout).ok()?;
        Some(outcome.map(|(gpus, version)| WithTimeout {
            calls: self.calls.clone(),
            gpus,
            version,
            timed_out_call: RefCell::new(None),
        }))
    }
}

impl<C: Counters + 'static> WithTimeout<C> {
    fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut C) -> T + Send + 'static,
    ) -> Option<T> {
        let mut timed_out = self.timed_out_call.borrow_mut();
        if timed_out.as_ref().is_some_and(|done| done.try_recv() == Err(TryRecvError::Empty)) {
            return None;
        }
        let ((reply, replies), (running, done)) = (mpsc::channel(), mpsc::channel());
        self.calls
            .send(Box::new(move |counters| drop((reply.send(call(counters)), running))))
            .ok()?;
        let result = replies.recv_timeout(CALL_TIMEOUT).ok();
        *timed_out = result.is_none().then_some(done);
        result
    }
}

impl<C: Counters + 'static> Counters for WithTimeout<C> {
    fn gpus(&self) -> Vec<Gpu> {
        self.gpus.clone()
    }

    fn rescan(&mut self) -> Option<Vec<Gpu>> {
        self.call(C::rescan).flatten()
    }

    fn version(&self) -> Option<String> {
        self.version.clone()
    }

    fn memory(&self, index: usize) -> GpuMemory {
        self.call(move |counters| counters.memory(index)).unwrap_or_default()
    }

    fn usage_by_pid(&mut self, index: usize) -> Result<UsageByPid, String> {
        self.call(move |counters| counters.usage_by_pid(index))
            .unwrap_or(Err(TIMEOUT_MESSAGE.into()))
    }
}
