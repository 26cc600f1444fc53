//! Turns nvidia-smi's rows into the events that a trace at level `counters` would have had.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use super::smi_rounds::{number_gpus, rounds};
use super::smi_table::{GpuLabel, Row, SEVERAL_NODES, SmiLog};
use crate::import::session::{self, UNTIMED_INTERVAL_NS};
use crate::model::words::counted;
use crate::model::{
    Event, Fact, Gpu, GpuIndex, ImportedFile, Level, Nanos, ProcessId, Provenance, Sample,
};

/// The rises of a longer log are all kept, but only one in so many rounds that repeat a value.
const MAX_REPEATED_ROUNDS: usize = 10_000;
/// A GPU is idle while it is this close to its lowest value, and its highest is this many times more.
const MAX_IDLE_NOISE_BYTES: u64 = 64 << 20;
const MIN_BUSY_FACTOR: u64 = 8;
/// A clock is set back now and then. If it goes back more often, several writers share the file.
const MAX_CLOCK_CHANGES: usize = 4;

pub fn events(mut log: SmiLog, mut notes: Vec<String>) -> Result<Vec<Event>> {
    notes.extend(log.skipped.map(|(count, first)| {
        format!(
            "Among the rows, {} could not be read, starting with line {first}.",
            counted(count, "line", "lines")
        )
    }));
    let are_gpus_named =
        log.gpus.iter().any(|it| it.uuid.is_some() || it.bus.is_some() || it.serial.is_some());
    let labels = number_gpus(&mut log, &mut notes)?;
    let goes_back = |[last, next]: &&[Row; 2]| {
        next.time.zip(last.time).is_some_and(|(next, last)| next + UNTIMED_INTERVAL_NS < last)
    };
    ensure!(log.rows.array_windows().filter(goes_back).count() <= MAX_CLOCK_CHANGES, SEVERAL_NODES);
    let started = make_times_relative(&mut log.rows);
    let (of_processes, of_gpus): (Vec<Row>, Vec<Row>) =
        log.rows.iter().partition(|it| it.process.is_some());
    let has_processes = of_processes.iter().any(|it| it.used.is_some());

    let mut events = Vec::new();
    add_gpus(&of_gpus, !has_processes, started.is_some(), &mut events);
    if has_processes {
        add_processes(&log, &of_processes, are_gpus_named, started.is_some(), &mut events);
    }
    events.sort_by_key(|it| it.time);

    let file = if has_processes { ImportedFile::ProcessLog } else { ImportedFile::GpuLog };
    let gpu = |it: GpuLabel| Gpu {
        uuid: it.uuid,
        pci_address: it.bus,
        ..session::gpu(it.name, it.total)
    };
    let info = session::session(
        file.name(),
        started.unwrap_or(0),
        Level::Counters,
        labels.into_iter().map(gpu).collect(),
    );
    let opening = session::opening(info, Provenance { file, has_times: started.is_some() }, &notes);
    let closed = Event::fact(events.last().map_or(0, |it| it.time), ProcessId::NODE, Fact::Closed);
    Ok(opening.into_iter().chain(events).chain([closed]).collect())
}

/// Returns the first time, if all rows have one. They are local, so the clock can go back.
fn make_times_relative(rows: &mut [Row]) -> Option<u64> {
    let started = rows.first()?.time.filter(|_| rows.iter().all(|it| it.time.is_some()))?;
    let (mut last, mut elapsed) = (started, 0_u64);
    for time in rows.iter_mut().filter_map(|it| it.time.as_mut()) {
        elapsed = elapsed.saturating_add(time.saturating_sub(std::mem::replace(&mut last, *time)));
        *time = elapsed;
    }
    Some(started)
}

fn timed<'a>(
    rounds: impl Iterator<Item = &'a [Row]>,
    has_times: bool,
) -> impl Iterator<Item = (Nanos, &'a [Row])> {
    (0..).zip(rounds).map(move |(number, round)| {
        (round[0].time.filter(|_| has_times).unwrap_or(number * UNTIMED_INTERVAL_NS), round)
    })
}

/// With `has_jobs`, each stretch in which a GPU is not idle stands for a job.
fn add_gpus(rows: &[Row], has_jobs: bool, has_times: bool, events: &mut Vec<Event>) {
    let mut ranges: BTreeMap<u32, (u64, u64)> = BTreeMap::new();
    for (gpu, used) in rows.iter().filter_map(|it| Some((it.gpu, it.used?))) {
        let (low, high) = ranges.entry(gpu).or_insert((used, used));
        (*low, *high) = (used.min(*low), used.max(*high));
    }
    let is_idle = |row: &Row| {
        let range = row.used.zip(ranges.get(&row.gpu));
        range.is_some_and(|(used, &(low, high))| {
            used <= low + MAX_IDLE_NOISE_BYTES && used < high / MIN_BUSY_FACTOR
        })
    };
    let (mut jobs, mut count) = (BTreeMap::new(), 0);
    let mut sampler = Sampler::new(rounds(rows, true).count());
    for (time, round) in timed(rounds(rows, true), has_times) {
        for row in round {
            let gpu = row.gpu as GpuIndex;
            events.extend(sampler.sample(time, ProcessId::NODE, gpu, row.used));
            if is_idle(row) || !has_jobs {
                events.extend(jobs.remove(&gpu).map(|id| Event::fact(time, id, Fact::Exited)));
                continue;
            }
            let id =
                *jobs.entry(gpu).or_insert_with(|| start(time, 0, "imported", &mut count, events));
            events.extend(sampler.sample(time, id, gpu, row.used));
        }
        sampler.round += 1;
    }
}

fn start(time: Nanos, pid: u64, name: &str, count: &mut u64, events: &mut Vec<Event>) -> ProcessId {
    *count += 1;
    let id = session::process_id(pid, *count);
    events.push(Event::fact(time, id, Fact::Process { parent: None, command: vec![name.into()] }));
    id
}

struct Running {
    id: ProcessId,
    gpus: BTreeSet<GpuIndex>,
    missing_since: Option<Nanos>,
}

/// A process has ended once two rounds lack it, as a new one's row can split a round. A later one
/// with its PID is another.
fn add_processes(
    log: &SmiLog,
    rows: &[Row],
    are_gpus_named: bool,
    has_times: bool,
    events: &mut Vec<Event>,
) {
    let (mut running, mut count) = (BTreeMap::new(), 0);
    let mut sampler = Sampler::new(rounds(rows, are_gpus_named).count());
    let exit = |it: Running| Some(Event::fact(it.missing_since?, it.id, Fact::Exited));
    for (time, round) in timed(rounds(rows, are_gpus_named), has_times) {
        let mut listed: BTreeMap<u64, BTreeMap<GpuIndex, Option<u64>>> = BTreeMap::new();
        for row in round {
            let (pid, name) = &log.processes[row.process.unwrap_or(0) as usize];
            running.entry(*pid).or_insert_with(|| Running {
                id: start(time, *pid, name, &mut count, events),
                gpus: BTreeSet::new(),
                missing_since: None,
            });
            let sum = listed.entry(*pid).or_default().entry(row.gpu as GpuIndex).or_insert(Some(0));
            *sum = sum.zip(row.used).map(|(sum, used)| sum.saturating_add(used));
        }
        let ended = running
            .extract_if(.., |pid, it| it.missing_since.is_some() && !listed.contains_key(pid));
        events.extend(ended.filter_map(|it| exit(it.1)));
        for (pid, process) in &mut running {
            process.missing_since = (!listed.contains_key(pid)).then_some(time);
            let Some(used) = listed.get(pid) else { continue };
            process.gpus.extend(used.keys());
            let sample = |gpu: &GpuIndex| {
                sampler.sample(time, process.id, *gpu, used.get(gpu).copied().unwrap_or(Some(0)))
            };
            events.extend(process.gpus.iter().filter_map(sample));
        }
        sampler.round += 1;
    }
    events.extend(running.into_values().filter_map(exit));
}

/// Leaves out most repeats of a long log's values, which would take far more memory than its rows.
struct Sampler {
    round: usize,
    rounds: usize,
    last: BTreeMap<(ProcessId, GpuIndex), Option<u64>>,
}

impl Sampler {
    fn new(rounds: usize) -> Self {
        Self { round: 0, rounds, last: BTreeMap::new() }
    }

    fn sample(
        &mut self,
        time: Nanos,
        id: ProcessId,
        gpu: GpuIndex,
        used: Option<u64>,
    ) -> Option<Event> {
        let has_changed = self.last.insert((id, gpu), used) != Some(used);
        let is_due = (self.rounds - 1 - self.round)
            .is_multiple_of(self.rounds.div_ceil(MAX_REPEATED_ROUNDS));
        (has_changed || is_due).then(|| Event::sample(time, id, Sample::Gpu { gpu, used }))
    }
}
