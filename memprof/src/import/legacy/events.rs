//! Turns imported samples into the events that a trace at level `counters` would have had.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::layouts::{Contents, ImportedSample};
use crate::import::session;
use crate::model::{
    Device, Event, EventKind, Fact, Identity, Level, PeakStat, Polled, PoolTotals, ProcessId,
    Region, Sample, SessionInfo,
};

/// Returns one list of events for each host.
pub fn from_contents(mut contents: Contents) -> Result<Vec<Vec<Event>>> {
    contents.samples.retain(|sample| sample.allocated.is_some() || sample.is_oom);
    ensure!(
        !contents.samples.is_empty() || !contents.calls.is_empty(),
        "it holds no data. Record again while the job runs"
    );
    contents.samples.sort_by_key(|sample| sample.time);
    let mut hosts: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for sample in &contents.samples {
        hosts.entry(&sample.host).or_default().push(sample);
    }
    if hosts.is_empty() {
        return Ok(vec![host_events(&contents, &[])]);
    }
    Ok(hosts.values().map(|samples| host_events(&contents, samples)).collect())
}

fn host_events(contents: &Contents, samples: &[&ImportedSample]) -> Vec<Event> {
    let started = samples.first().map_or(0, |sample| sample.time);
    let capacity = |gpu| {
        samples.iter().filter(|sample| sample.gpu == gpu).filter_map(|sample| sample.capacity).max()
    };
    let count = samples
        .iter()
        .filter_map(|sample| sample.gpu)
        .max()
        .map_or(u8::from(samples.is_empty()), |last| last + 1);
    let gpus = (0..count).map(|index| session::gpu(None, capacity(Some(index)))).collect();
    let session = SessionInfo {
        hostname: samples.first().and_then(|sample| sample.host.clone()),
        host_total_bytes: capacity(None),
        ..session::session(contents.layout, started, Level::Counters, gpus)
    };
    let mut events = vec![Event::fact(0, ProcessId::NODE, Fact::Session(session))];
    let id_of = |sample: &ImportedSample| {
        ProcessId::new(sample.pid % (1 << 22), 1 + u64::from(sample.rank.unwrap_or(0)))
    };
    let device_of = |sample: &ImportedSample| sample.gpu.map_or(Device::Cpu, Device::Gpu);

    let highest = samples.iter().filter_map(|sample| sample.allocated).max();
    let mut last: BTreeMap<ProcessId, BTreeMap<Device, _>> = BTreeMap::new();
    // No file records an exit. A process whose rows end before another's begin is taken to have
    // ended there, so that the two are not added up.
    let mut rows = BTreeMap::new();
    for (index, sample) in samples.iter().enumerate() {
        rows.entry(id_of(sample)).or_insert((sample.time, index)).1 = index;
    }
    let last_start = rows.values().map(|&(start, _)| start).max();
    for (index, sample) in samples.iter().enumerate() {
        let (id, device) = (id_of(sample), device_of(sample));
        let mut emit = |kind: EventKind| events.push(Event::new(sample.time - started, id, kind));
        let known = last.entry(id).or_insert_with(|| {
            emit(Fact::Process { parent: None, command: vec!["imported".into()] }.into());
            emit(
                Fact::Identity(Box::new(Identity {
                    job: sample.job.clone(),
                    rank: sample.rank,
                    ..Identity::default()
                }))
                .into(),
            );
            BTreeMap::new()
        });
        let steady = |current| PeakStat { current, peak: current };
        // One tick repeats its values on several rows.
        let values = (sample.allocated, sample.reserved, sample.used);
        if let Some(allocated) =
            sample.allocated.filter(|_| known.insert(device, values) != Some(values))
        {
            emit(EventKind::Polled(Polled::Bytes {
                device,
                allocated: PeakStat {
                    current: allocated,
                    peak: contents
                        .peak
                        .filter(|_| sample.allocated == highest)
                        .unwrap_or(0)
                        .max(allocated),
                },
                reserved: sample.reserved.map(steady),
            }));
            if let Some((gpu, used)) = sample.gpu.zip(sample.used) {
                emit(EventKind::Sample(Sample::Gpu { gpu: gpu.into(), used: Some(used) }));
            }
        }
        if sample.is_oom {
            let totals = sample
                .allocated
                .zip(sample.reserved)
                .map(|(allocated, reserved)| PoolTotals { allocated, reserved });
            emit(EventKind::OutOfMemory {
                device,
                size: contents.oom_request_bytes.unwrap_or(0),
                totals,
            });
        }
        if rows[&id].1 == index && Some(sample.time) < last_start {
            emit(Fact::Exited.into());
        }
    }

    let end = samples.last().map_or(0, |sample| sample.time - started);
    let only = ImportedSample { gpu: Some(0), ..ImportedSample::default() };
    let owner = samples.first().copied().unwrap_or(&only);
    events.extend(contents.calls.iter().map(|call| {
        let (name, device, duration) =
            (call.name.clone(), device_of(owner), (call.seconds * 1e9) as u64);
        Event::fact(
            end,
            id_of(owner),
            Fact::Region(Region {
                name,
                device,
                duration,
                allocated: call.allocated,
                freed: call.freed,
                peak: call.peak,
            }),
        )
    }));
    events.push(Event::fact(end, ProcessId::NODE, Fact::Closed));
    events
}
