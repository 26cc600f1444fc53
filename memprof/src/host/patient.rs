//! Keeps a driver that hangs from hanging memprof: its calls are made on a thread that can be left behind.

use std::cell::RefCell;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Duration;

use super::gpus::{Counters, UsageByPid};
use crate::model::{Gpu, GpuMemory};

/// Without its persistence daemon, NVML takes seconds to start on a node of many GPUs.
const START_PATIENCE: Duration = Duration::from_secs(8);
const PATIENCE: Duration = Duration::from_millis(800);
const HUNG: &str = "the driver does not answer; check that nvidia-smi works";

type Call<C> = Box<dyn FnOnce(&mut C) + Send>;

pub(super) struct Patient<C> {
    calls: Sender<Call<C>>,
    gpus: Vec<Gpu>,
    version: Option<String>,
    /// Closes when a call that timed out has returned. Until then no other is tried.
    overdue: RefCell<Option<Receiver<()>>>,
}

impl<C: Counters + 'static> Patient<C> {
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
            outcome.recv_timeout(START_PATIENCE).map_err(|_| HUNG.to_owned())??;
        Ok(Self { calls, gpus, version, overdue: RefCell::new(None) })
    }

    fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut C) -> T + Send + 'static,
    ) -> Option<T> {
        let mut overdue = self.overdue.borrow_mut();
        if overdue.as_ref().is_some_and(|done| done.try_recv() == Err(TryRecvError::Empty)) {
            return None;
        }
        let ((answer, answered), (running, done)) = (mpsc::channel(), mpsc::channel());
        self.calls
            .send(Box::new(move |counters| drop((answer.send(call(counters)), running))))
            .ok()?;
        let result = answered.recv_timeout(PATIENCE).ok();
        *overdue = result.is_none().then_some(done);
        result
    }
}

impl<C: Counters + 'static> Counters for Patient<C> {
    fn gpus(&self) -> Vec<Gpu> {
        self.gpus.clone()
    }

    fn version(&self) -> Option<String> {
        self.version.clone()
    }

    fn memory(&self, index: usize) -> GpuMemory {
        self.call(move |counters| counters.memory(index)).unwrap_or_default()
    }

    fn charges(&mut self, index: usize) -> Result<UsageByPid, String> {
        self.call(move |counters| counters.charges(index)).unwrap_or(Err(HUNG.into()))
    }
}
