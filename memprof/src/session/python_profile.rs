//! Turns the snapshots and results of the Python package's profilers into a recording's events.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::model::{
    Device, Event, EventKind, Fact, Gpu, Level, PeakStat, Polled, ProcessId, Region, SessionInfo,
    Vendor,
};

const MAX_GPUS: u8 = 128;

#[derive(Deserialize)]
pub struct Profile {
    samples: Vec<Sample>,
    calls: Vec<Call>,
}

#[derive(Deserialize)]
struct Sample {
    /// Nanoseconds since 1970.
    time: u64,
    /// `None` is the host.
    gpu: Option<u8>,
    allocated: u64,
    reserved: Option<u64>,
}

/// One call of a profiled function.
#[derive(Deserialize)]
struct Call {
    name: String,
    nanos: u64,
    allocated: u64,
    freed: u64,
    peak: u64,
}

impl Profile {
    /// The events of a trace at level `counters`. A program may build its records by hand, so the
    /// trace names no process and no node.
    pub fn into_events(self) -> Result<Vec<Event>> {
        let Self { mut samples, calls } = self;
        samples.sort_by_key(|sample| sample.time);
        let started = samples.first().map_or(0, |it| it.time);
        let end = samples.last().map_or(0, |it| it.time - started);
        let device_of = |sample: &Sample| sample.gpu.map_or(Device::Cpu, Device::Gpu);
        let last_gpu = samples.iter().map(|it| it.gpu).max().unwrap_or(Some(0));
        ensure!(last_gpu < Some(MAX_GPUS), "a device_id is out of range");

        let process = ProcessId::new(0, 1);
        let mut events = vec![Event::fact(0, ProcessId::NODE, session(started, last_gpu))];
        if !samples.is_empty() {
            let command = vec!["imported".into()];
            events.push(Event::fact(0, process, Fact::Process { parent: None, command }));
            events.push(Event::fact(0, process, Fact::Identity(<_>::default())));
        }
        let (mut last, steady) = (BTreeMap::new(), |current| PeakStat { current, peak: current });
        for sample @ &Sample { time, allocated, reserved, .. } in &samples {
            let device = device_of(sample);
            // A counter's reading holds until the next one.
            if last.insert(device, (allocated, reserved)) != Some((allocated, reserved)) {
                let (allocated, reserved) = (steady(allocated), reserved.map(steady));
                let polled = EventKind::Polled(Polled::Bytes { device, allocated, reserved });
                events.push(Event::new(time - started, process, polled));
            }
        }
        let device = samples.first().map_or(Device::Gpu(0), device_of);
        events.extend(calls.into_iter().map(|Call { name, nanos, allocated, freed, peak }| {
            let region = Region { name, device, duration: nanos, allocated, freed, peak };
            Event::fact(end, process, Fact::Region(region))
        }));
        events.push(Event::fact(end, ProcessId::NODE, Fact::Closed));
        Ok(events)
    }
}

fn session(started: u64, last_gpu: Option<u8>) -> Fact {
    let (name, uuid, pci_address, minor, total_bytes) = Default::default();
    let gpu = Gpu { vendor: Vendor::Nvidia, name, uuid, pci_address, minor, total_bytes };
    Fact::Session(SessionInfo {
        started,
        level: Level::Counters,
        memprof_version: env!("CARGO_PKG_VERSION").into(),
        hostname: None,
        kernel: None,
        host_total_bytes: None,
        gpus: vec![gpu; last_gpu.map_or(0, |it| usize::from(it) + 1)],
        imported_from: Some("a gpumemprof profile".into()),
        clock_error: None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::analysis::{Detail, Report};
    use crate::ledger::Ledger;

    fn report(events: &[Event]) -> Value {
        json!(Report::of(None, &Ledger::from_iter(events), Detail::default()))
    }

    #[test]
    fn a_profile_gives_the_same_report_as_its_exported_file() {
        for (gpu, device_id, count) in [(Some(1), 1, 40), (None, -1, 40), (Some(0), 0, 0)] {
            let points = || (0..count).rev().map(|it: u64| (1000 + it, (it / 2) << 26));
            let samples = points().map(|(time, bytes)| {
                json!({ "time": time * 1_000_000_000, "gpu": gpu, "allocated": bytes, "reserved": 2 * bytes })
            });
            let snapshots = points().map(|(time, bytes)| {
                json!({ "timestamp": time, "device_id": device_id, "allocated_memory": bytes, "reserved_memory": 2 * bytes })
            });
            let call = json!({ "name": "step", "nanos": 500_000_000, "allocated": 7, "freed": 2, "peak": 9 });
            let result = json!({ "function_name": "step", "execution_time": 0.5, "memory_allocated": 7, "memory_freed": 2, "peak_memory": 9 });
            let profile = json!({ "samples": Value::from_iter(samples), "calls": [call] });
            let exported = json!({ "snapshots": Value::from_iter(snapshots), "results": [result] });
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join("profile.json");
            std::fs::write(&path, exported.to_string()).unwrap();

            let events = serde_json::from_value::<Profile>(profile).unwrap().into_events().unwrap();
            assert_eq!(report(&events), report(&crate::import::read(&path).unwrap()[0]));
        }
    }
}
