//! Processes as they are now, with no probe and no pause.

use std::collections::BTreeSet;
use std::thread;
use std::time::SystemTime;

use super::counters::{self, Life};
use super::pools::{Past, PoolWatch};
use super::stacks::{Catalog, PythonStacks, Sources};
use crate::host::{Gpus, process};
use crate::model::{Event, EventKind, Fact, Level, ProcessId, Sample};

const MOST_AT_ONCE: usize = 32;
const DEEPEST_FAMILY: usize = 64;

/// The events of a trace of one instant. It covers `processes`, and of those on a GPU all or, as
/// when a launcher is named, their `descendants`.
pub fn snapshot(processes: &[ProcessId], descendants: bool) -> (Vec<Event>, Gpus) {
    let started = SystemTime::now();
    // NVML can take longer to start than all the rest.
    let (mut gpus, early) = thread::scope(|scope| {
        let early = scope.spawn(|| read_all(processes));
        (Gpus::discover(), early.join().unwrap_or_default())
    });
    let mut events = Vec::new();
    let cards = counters::read_cards(&mut gpus, &mut events);
    let is_named = |pid| processes.iter().any(|named| named.pid() == pid);
    let is_wanted = |tenant: &process::Identity| {
        let parent = |it: &process::Identity| process::identify(it.parent);
        let mut line = std::iter::successors(parent(tenant), parent).take(DEEPEST_FAMILY);
        processes.is_empty() || descendants && line.any(|it| is_named(it.id.pid()))
    };
    let tenants = BTreeSet::from_iter(cards.iter().flat_map(|card| &card.tenants).map(|it| it.pid));
    let others = tenants.into_iter().filter(|&pid| !is_named(pid)).filter_map(process::identify);
    let others: Vec<_> = others.filter(is_wanted).map(|it| it.id).collect();
    let found = early.into_iter().chain(read_all(&others));

    let session = super::describe_session(Level::Counters, started, &gpus);
    events.insert(0, Event::fact(0, ProcessId::NODE, Fact::Session(session)));
    let mut catalog = Catalog::default();
    for (id, watch, pools) in found {
        let (pid, threads) = (id.pid(), threads(id, &watch, &mut catalog));
        let (now, mut life) = (process::identify(pid), Life::default());
        let parent = now.map(|now| now.parent);
        events.extend(catalog.definitions.drain(..).map(|it| Event::fact(0, ProcessId::NODE, it)));
        events.push(Event::fact(0, id, Fact::Process { parent, command: process::command(pid) }));
        let facts = [life.identify(id, true), now.and_then(|now| life.observe(&now))];
        events.extend(facts.into_iter().flatten().map(|fact| Event::fact(0, id, fact)));
        let on_gpus = cards.iter().filter_map(|card| {
            let tenant = card.tenants.iter().find(|tenant| tenant.pid == pid)?;
            Some(Sample::Gpu { gpu: card.gpu, used: tenant.used })
        });
        let on_host = process::resident_bytes(pid).map(|(resident, peak)| Sample::Host {
            resident,
            private: None,
            peak: Some(peak),
        });
        events.extend(on_gpus.chain(on_host).map(|sample| Event::sample(0, id, sample)));
        events.extend(pools.into_iter().chain(threads).map(|kind| Event::new(0, id, kind)));
    }
    let node = counters::read_node(&gpus).into_iter().map(EventKind::Sample);
    let facts = cards.into_iter().map(Fact::Card).chain([Fact::Closed]).map(EventKind::from);
    events.extend(node.chain(facts).map(|kind| Event::new(0, ProcessId::NODE, kind)));
    (events, gpus)
}

fn read_all(processes: &[ProcessId]) -> Vec<(ProcessId, PoolWatch, Vec<EventKind>)> {
    let read = |&id: &ProcessId| {
        let mut watch = PoolWatch::new(id, Level::Counters, Past::Counted);
        let events = watch.poll();
        (id, watch, events)
    };
    let read_together = |group: &[ProcessId]| {
        thread::scope(|scope| {
            let readers: Vec<_> = group.iter().map(|id| scope.spawn(move || read(id))).collect();
            readers.into_iter().filter_map(|reader| reader.join().ok()).collect::<Vec<_>>()
        })
    };
    processes.chunks(MOST_AT_ONCE).flat_map(read_together).collect()
}

fn threads(id: ProcessId, watch: &PoolWatch, catalog: &mut Catalog) -> Vec<EventKind> {
    let Some((runtime, memory)) = watch.interpreter() else { return Vec::new() };
    let mut stacks = PythonStacks::new(id.pid(), runtime.build, runtime.load_address);
    let (mut sources, known) = (Sources::new(id), process::threads(id.pid()));
    let describe = |thread: crate::cpython::Thread| {
        let stack = stacks.read_thread(memory, thread.state, &mut sources, catalog);
        let (id, name) = thread.kernel_id.and_then(|own| known.get(&own).cloned()).unzip();
        (stack != 0).then(|| Fact::Thread { id, name, stack }.into())
    };
    runtime.threads(memory).into_iter().filter_map(describe).collect()
}
