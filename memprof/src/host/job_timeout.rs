//! Keeps one job from hanging a thread that serves all jobs.
//!
//! A read of a job's files can wait forever on a network file system, and a read of its memory
//! waits for a lock that the job may hold meanwhile. Such calls run on a worker thread, which is
//! abandoned if one takes too long.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, thread};

/// A wait is counted in slices, so that the time for which memprof was stopped does not count.
const WAIT_SLICE: Duration = Duration::from_millis(10);

/// What a call reads. Once one has timed out, the job's calls of that kind fail until it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum JobResource {
    /// Its memory, its `/proc` files and its libraries.
    Process,
    SourceFiles,
    Symbols,
}

impl JobResource {
    pub fn timeout(self) -> Duration {
        Duration::from_secs(match self {
            Self::Process => 5,
            Self::SourceFiles => 2,
            Self::Symbols => 9,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOut;

impl fmt::Display for TimedOut {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a read timed out")
    }
}

impl std::error::Error for TimedOut {}

type Task = Box<dyn FnOnce() + Send>;

struct Caller {
    worker: Option<Sender<Task>>,
    while_waiting: Box<dyn FnMut()>,
    /// Each abandoned call's token, which is dropped when that call returns.
    abandoned: BTreeMap<(u32, JobResource), Weak<()>>,
    unreported: Vec<(u32, JobResource)>,
}

thread_local! {
    static CALLER: RefCell<Option<Caller>> = const { RefCell::new(None) };
}

/// Gives this thread's calls a timeout. On any other thread, [`call`] runs its function in place.
pub fn enable(while_waiting: impl FnMut() + 'static) {
    let (worker, abandoned, unreported) = Default::default();
    let while_waiting = Box::new(while_waiting);
    CALLER.set(Some(Caller { worker, while_waiting, abandoned, unreported }));
}

pub fn call<T: Send + 'static>(
    pid: u32,
    resource: JobResource,
    read: impl FnOnce() -> T + Send + 'static,
) -> Result<T, TimedOut> {
    let Some(mut caller) = CALLER.take() else { return Ok(read()) };
    let outcome = caller.call((pid, resource), resource.timeout(), read);
    CALLER.set(Some(caller));
    outcome
}

/// Whether a call that timed out has yet to return.
pub fn is_hung(pid: u32, resource: JobResource) -> bool {
    CALLER.with_borrow(|caller| caller.as_ref().is_some_and(|it| it.is_hung((pid, resource))))
}

/// The calls that have timed out on this thread since the last time.
pub fn take_timeouts() -> Vec<(u32, JobResource)> {
    CALLER
        .with_borrow_mut(|it| it.as_mut().map(|it| it.unreported.split_off(0)).unwrap_or_default())
}

impl Caller {
    fn is_hung(&self, key: (u32, JobResource)) -> bool {
        self.abandoned.get(&key).is_some_and(|token| token.strong_count() > 0)
    }

    fn call<T: Send + 'static>(
        &mut self,
        key: (u32, JobResource),
        timeout: Duration,
        read: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, TimedOut> {
        if self.is_hung(key) {
            return Err(TimedOut);
        }
        let Some(worker) = self.worker.take().or_else(start_worker) else { return Ok(read()) };
        let ((reply, replies), token) = (mpsc::channel(), Arc::new(()));
        let is_running = Arc::downgrade(&token);
        let _ = worker.send(Box::new(move || drop((reply.send(read()), token))));
        for _ in 0..timeout.as_millis() / WAIT_SLICE.as_millis() {
            match replies.recv_timeout(WAIT_SLICE) {
                Ok(result) => {
                    self.worker = Some(worker);
                    return Ok(result);
                }
                Err(RecvTimeoutError::Timeout) => (self.while_waiting)(),
                Err(RecvTimeoutError::Disconnected) => {
                    panic!("a read of process {} panicked", key.0)
                }
            }
        }
        log::debug!("process {}: a read of {:?} took more than {timeout:?}", key.0, key.1);
        self.abandoned.retain(|_, token| token.strong_count() > 0);
        self.abandoned.insert(key, is_running);
        self.unreported.push(key);
        Err(TimedOut)
    }
}

fn start_worker() -> Option<Sender<Task>> {
    let (worker, tasks) = mpsc::channel::<Task>();
    let serve = move || tasks.into_iter().for_each(|task| task());
    thread::Builder::new().name("job-reader".into()).spawn(serve).ok().map(|_| worker)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::JobResource::*;
    use super::*;

    #[test]
    fn a_hung_call_fails_only_its_own_kind_and_only_until_it_returns() {
        let waits = Rc::new(Cell::new(0));
        let counter = Rc::clone(&waits);
        enable(move || counter.set(counter.get() + 1));
        let (unblock, blocked) = mpsc::channel::<()>();

        assert_eq!(call(7, SourceFiles, move || blocked.recv().is_ok()), Err(TimedOut));
        assert_eq!((waits.get(), take_timeouts()), (200, vec![(7, SourceFiles)]));
        let outcomes = [(7, SourceFiles), (7, Process), (8, SourceFiles)]
            .map(|(pid, resource)| call(pid, resource, move || pid));
        assert_eq!((outcomes, take_timeouts()), ([Err(TimedOut), Ok(7), Ok(8)], vec![]));

        drop(unblock);
        while is_hung(7, SourceFiles) {
            thread::yield_now();
        }
        assert_eq!(call(7, SourceFiles, || 1), Ok(1));
    }

    #[test]
    fn a_call_runs_in_place_unless_timeouts_are_enabled() {
        let here = thread::current().id();
        assert_eq!(call(7, Process, || thread::current().id()), Ok(here));
        enable(|| {});
        assert_ne!(call(7, Process, || thread::current().id()), Ok(here));
    }
}
