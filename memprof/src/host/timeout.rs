//! Keeps a hung driver from hanging memprof, by calling it on a thread that can be abandoned.

use std::cell::RefCell;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Duration;

use super::counters::{Counters, UsageByPid};
use crate::model::{Gpu, GpuMemory};

/// Without its persistence daemon, NVML takes seconds to start on a node of many GPUs.
const OPEN_TIMEOUT: Duration = Duration::from_secs(8);
const CALL_TIMEOUT: Duration = Duration::from_millis(800);
const TIMEOUT_MESSAGE: &str = "the driver does not answer; check that nvidia-smi works";

type Call<C> = Box<dyn FnOnce(&mut C) + Send>;

/// Counters whose every call has a timeout.
pub(super) struct WithTimeout<C> {
    calls: Sender<Call<C>>,
    gpus: Vec<Gpu>,
    version: Option<String>,
    /// Closes when a call that timed out has returned. Until then no other call is made.
    timed_out_call: RefCell<Option<Receiver<()>>>,
}

impl<C: Counters + 'static> WithTimeout<C> {
    pub fn open(open: fn() -> Result<C, String>) -> Result<Self, String> {
        let ((calls, queue), (opened, outcome)) = (mpsc::channel::<Call<C>>(), mpsc::channel());
        let serve = move || match open() {
            Ok(mut counters) => {
                let _ = opened.send(Ok((counters.gpus(), counters.version())));
                queue.into_iter().for_each(|call| call(&mut counters));
            }
            Err(reason) => drop(opened.send(Err(reason))),
        };
        std::thread::Builder::new()
            .name("driver".into())
            .spawn(serve)
            .map_err(|error| error.to_string())?;
        let (gpus, version) =
            outcome.recv_timeout(OPEN_TIMEOUT).map_err(|_| TIMEOUT_MESSAGE.to_owned())??;
        Ok(Self { calls, gpus, version, timed_out_call: RefCell::new(None) })
    }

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
