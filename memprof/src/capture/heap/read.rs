//! Reads one process's block tables, and then walks its heap.

use std::thread;
use std::time::{Duration, Instant};

use crate::capture::pools::AllocatorFinder;
use crate::cpython::Runtime;
use crate::heap::{self, Interpreter, Limits};
use crate::host::ProcessMemory;
use crate::model::{Event, Extension, Fact, HeapWalk, ProcessId, ReadFailure, WalkFailure};

const TABLE_TIMEOUT: Duration = Duration::from_millis(200);
const DUMP_LIMITS: Limits = Limits { time: Duration::from_secs(10), objects: 8_000_000 };
/// Each walk takes tens of megabytes.
const MAX_PARALLEL_WALKS: usize = 4;

pub fn read_heap(id: ProcessId, limits: Limits) -> Result<HeapWalk, WalkFailure> {
    let mut finder = AllocatorFinder::new(id).map_err(|obstacle| match obstacle.cause {
        None => WalkFailure::NoPermission,
        Some(ReadFailure::Exited) => WalkFailure::Exited,
        Some(cause) => WalkFailure::Unreadable(cause),
    })?;
    finder.update(Instant::now());
    let (runtime, memory) = (finder.python, &finder.memory);
    let no_python = finder.python_failure.map_or(WalkFailure::NoPython, WalkFailure::Unreadable);
    let walk = runtime.ok_or(no_python).and_then(|runtime| {
        let tables = finder.block_tables(Instant::now() + TABLE_TIMEOUT);
        heap::walk(memory, &interpreter(runtime, memory), &tables, limits)
    });
    // Teardown empties the modules. A walk that is cut has read the user's variables first.
    let is_in_teardown = finder.is_finalizing() && !walk.as_ref().is_ok_and(|walk| walk.is_cut);
    if is_in_teardown || !memory.is_current() { Err(WalkFailure::Exited) } else { walk }
}

pub fn interpreter(runtime: Runtime, memory: &ProcessMemory) -> Interpreter {
    Interpreter {
        layout: runtime.build.layout,
        state: runtime.main_interpreter(memory).unwrap_or(0),
        threads: runtime.threads(memory).iter().map(|thread| thread.state).collect(),
    }
}

pub fn as_fact(outcome: Result<HeapWalk, WalkFailure>) -> Fact {
    outcome.map(Box::new).map_or_else(Extension::HeapUnreadable, Extension::Heap).into()
}

/// Adds a walk of each process to the events of a snapshot.
pub fn read_heaps(snapshot: &mut Vec<Event>) {
    let is_process = |event: &&Event| matches!(event.as_fact(), Some(Fact::Process { .. }));
    let processes: Vec<_> = snapshot.iter().filter(is_process).map(|event| event.process).collect();
    let read = |id| Event::fact(0, id, as_fact(read_heap(id, DUMP_LIMITS)));
    let closed = snapshot.pop();
    for group in processes.chunks(MAX_PARALLEL_WALKS) {
        thread::scope(|scope| {
            let walks: Vec<_> = group.iter().map(|&id| scope.spawn(move || read(id))).collect();
            snapshot.extend(walks.into_iter().filter_map(|walk| walk.join().ok()));
        });
    }
    snapshot.extend(closed);
}
