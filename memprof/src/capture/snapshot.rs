//! Reads the current state of processes, with no probe and no pause.

use std::collections::BTreeSet;
use std::thread;
use std::time::SystemTime;

use super::pools::{PoolMonitor, PriorActivity};
use super::sampler::{self, Lifecycle};
use super::session_info::describe_session;
use super::stacks::{Catalog, PythonStacks, SourceCache};
use crate::host::{Gpus, process};
use crate::model::{Event, EventKind, Fact, Level, ProcessId, Sample};

const MAX_READER_THREADS: usize = 32;
const MAX_ANCESTORS: usize = 64;

/// The events of a trace of one instant. It covers `processes` and, with `descendants`, their
/// descendants that use a GPU. If `processes` is empty, it covers every process on a GPU.
pub fn snapshot(processes: &[ProcessId], descendants: bool) -> (Vec<Event>, Gpus) {
    let started = SystemTime::now();
    // NVML can take longer to start than all the rest.
    let (mut gpus, early) = thread::scope(|scope| {
        let early = scope.spawn(|| read_all(processes));
        (Gpus::discover(), early.join().unwrap_or_default())
    });
    let mut events = Vec::new();
    let snapshots = sampler::read_gpu_snapshots(&mut gpus, &mut events);
    let is_named = |pid| processes.iter().any(|named| named.pid() == pid);
    let is_wanted = |entry: &process::ProcessStat| {
        let parent = |it: &process::ProcessStat| process::stat(it.parent);
        let mut ancestors = std::iter::successors(parent(entry), parent).take(MAX_ANCESTORS);
        processes.is_empty() || descendants && ancestors.any(|it| is_named(it.id.pid()))
    };
    let gpu_pids = BTreeSet::from_iter(
        snapshots.iter().flat_map(|snapshot| &snapshot.tenants).map(|it| it.pid),
    );
    let others = gpu_pids.into_iter().filter(|&pid| !is_named(pid)).filter_map(process::stat);
    let others: Vec<_> = others.filter(is_wanted).map(|it| it.id).collect();
    let found = early.into_iter().chain(read_all(&others));

    let session = describe_session(Level::Counters, started, &gpus);
    events.insert(0, Event::fact(0, ProcessId::NODE, Fact::Session(session)));
    let mut catalog = Catalog::default();
    for (id, monitor, pools) in found {
        let (pid, threads) = (id.pid(), threads(id, &monitor, &mut catalog));
        let (stat, mut lifecycle) = (process::stat(pid), Lifecycle::default());
        let parent = stat.map(|stat| stat.parent);
        events.extend(catalog.definitions.drain(..).map(|it| Event::fact(0, ProcessId::NODE, it)));
        events.push(Event::fact(0, id, Fact::Process { parent, command: process::command(pid) }));
        let facts = [lifecycle.identify(id, true), stat.and_then(|stat| lifecycle.observe(&stat))];
        events.extend(facts.into_iter().flatten().map(|fact| Event::fact(0, id, fact)));
        let on_gpus = snapshots.iter().filter_map(|snapshot| {
            let entry = snapshot.tenants.iter().find(|entry| entry.pid == pid)?;
            Some(Sample::Gpu { gpu: snapshot.gpu, used: entry.used })
        });
        let on_host = process::resident_bytes(pid).map(|(resident, peak)| Sample::Host {
            resident,
            private: None,
            peak: Some(peak),
        });
        events.extend(on_gpus.chain(on_host).map(|sample| Event::sample(0, id, sample)));
        events.extend(pools.into_iter().chain(threads).map(|kind| Event::new(0, id, kind)));
    }
    let node = sampler::read_node(&gpus).into_iter().map(EventKind::Sample);
    let facts = snapshots.into_iter().map(Fact::Card).chain([Fact::Closed]).map(EventKind::from);
    events.extend(node.chain(facts).map(|kind| Event::new(0, ProcessId::NODE, kind)));
    (events, gpus)
}

fn read_all(processes: &[ProcessId]) -> Vec<(ProcessId, PoolMonitor, Vec<EventKind>)> {
    let read = |&id: &ProcessId| {
        let mut monitor = PoolMonitor::new(id, Level::Counters, PriorActivity::UntracedWithCounts);
        let events = monitor.poll();
        (id, monitor, events)
    };
    let read_together = |group: &[ProcessId]| {
        thread::scope(|scope| {
            let readers: Vec<_> = group.iter().map(|id| scope.spawn(move || read(id))).collect();
            readers.into_iter().filter_map(|reader| reader.join().ok()).collect::<Vec<_>>()
        })
    };
    processes.chunks(MAX_READER_THREADS).flat_map(read_together).collect()
}

fn threads(id: ProcessId, monitor: &PoolMonitor, catalog: &mut Catalog) -> Vec<EventKind> {
    let Some((runtime, memory)) = monitor.interpreter() else { return Vec::new() };
    let mut stacks = PythonStacks::new(id.pid(), runtime.build, runtime.load_address);
    let (mut sources, known) = (SourceCache::new(id), process::threads(id.pid()));
    let describe = |thread: crate::cpython::ThreadState| {
        let stack = stacks.read_thread(memory, thread.state, &mut sources, catalog);
        let (id, name) = thread.kernel_id.and_then(|own| known.get(&own).cloned()).unzip();
        (stack != 0).then(|| Fact::Thread { id, name, stack }.into())
    };
    runtime.threads(memory).into_iter().filter_map(describe).collect()
}
