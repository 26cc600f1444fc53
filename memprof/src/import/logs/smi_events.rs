//! Turns nvidia-smi's rows into the events that a trace at level `counters` would have had.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::smi_rounds::{number_gpus, rounds};
use super::smi_table::{GpuLabel, Row, SmiLog};
use crate::import::session::{self, UNTIMED_INTERVAL_NS};
use crate::model::words::counted;
use crate::model::{
    Event, Fact, Gpu, GpuIndex, ImportedFile, Level, Nanos, ProcessId, Provenance, Sample,
};

/// The rises of a longer log are all kept, but only one in so many rounds that repeat a value.
const MAX_REPEATED_ROUNDS: usize = 10_000;

pub fn events(mut log: SmiLog) -> Result<Vec<Event>> {
    let mut notes = Vec::from_iter(log.skipped.map(|(count, first)| {
        format!(
            "{} among the rows had other columns, and were left out. The first is line {first}.",
            counted(count, "line", "lines")
        )
    }));
    let are_gpus_named =
        log.gpus.iter().any(|it| it.uuid.is_some() || it.bus.is_some() || it.serial.is_some());
    let labels = number_gpus(&mut log, &mut notes)?;
    let started = make_times_relative(&mut log.rows);
    let (of_processes, of_gpus): (Vec<Row>, Vec<Row>) =
        log.rows.iter().partition(|it| it.process.is_some());
    let has_processes = of_processes.iter().any(|it| it.used.is_some());

    let mut events = Vec::new();
    let job = (!has_processes).then(|| session::process_id(0, 0));
    events.extend(job.map(|id| {
        Event::fact(0, id, Fact::Process { parent: None, command: vec!["imported".into()] })
    }));
    let mut sampler = Sampler::new(rounds(&of_gpus, true).count());
    for (time, round) in timed(rounds(&of_gpus, true), started.is_some()) {
        for (row, id) in round
            .iter()
            .flat_map(|row| job.into_iter().chain([ProcessId::NODE]).map(move |id| (row, id)))
        {
            events.extend(sampler.sample(time, id, row.gpu as GpuIndex, row.used));
        }
        sampler.round += 1;
    }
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

/// A process that is missing from a round has ended, and a later one with its PID is another.
fn add_processes(
    log: &SmiLog,
    rows: &[Row],
    are_gpus_named: bool,
    has_times: bool,
    events: &mut Vec<Event>,
) {
    let (mut running, mut count) = (BTreeMap::<u64, (ProcessId, BTreeSet<GpuIndex>)>::new(), 0);
    let mut sampler = Sampler::new(rounds(rows, are_gpus_named).count());
    for (time, round) in timed(rounds(rows, are_gpus_named), has_times) {
        let mut listed: BTreeMap<u64, BTreeMap<GpuIndex, Option<u64>>> = BTreeMap::new();
        for row in round {
            let (pid, name) = &log.processes[row.process.unwrap_or(0) as usize];
            running.entry(*pid).or_insert_with(|| {
                count += 1;
                let (id, command) = (session::process_id(*pid, count), vec![name.clone()]);
                events.push(Event::fact(time, id, Fact::Process { parent: None, command }));
                (id, BTreeSet::new())
            });
            let sum = listed.entry(*pid).or_default().entry(row.gpu as GpuIndex).or_insert(Some(0));
            *sum = sum.zip(row.used).map(|(sum, used)| sum.saturating_add(used));
        }
        let ended = running.extract_if(.., |pid, _| !listed.contains_key(pid));
        events.extend(ended.map(|(_, (id, _))| Event::fact(time, id, Fact::Exited)));
        for ((id, gpus), used) in running.values_mut().zip(listed.values()) {
            gpus.extend(used.keys());
            let samples = gpus.iter().map(|gpu| {
                sampler.sample(time, *id, *gpu, used.get(gpu).copied().unwrap_or(Some(0)))
            });
            events.extend(samples.flatten());
        }
        sampler.round += 1;
    }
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
