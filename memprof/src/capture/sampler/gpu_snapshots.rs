//! Records everyone on each GPU, so that its memory can be seen to add up.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::usage::{UsageByGpu, read_usage};
use crate::host::{Gpus, process};
use crate::model::{self, Event, Fact, GpuIndex, GpuProcess, GpuSnapshot, ProcessId};

const MIN_SNAPSHOT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct GpuSnapshotter {
    latest: BTreeMap<GpuIndex, LatestSnapshot>,
}

struct LatestSnapshot {
    snapshot: GpuSnapshot,
    is_sent: bool,
    last_sent: Instant,
}

impl GpuSnapshotter {
    pub fn read(&self, gpus: &mut Gpus, usage: &UsageByGpu) -> Vec<GpuSnapshot> {
        let read = |(&gpu, usage): (_, &crate::host::UsageByPid)| {
            let known = self.latest.get(&gpu).map_or(&[][..], |latest| &latest.snapshot.tenants);
            let entry = |(&pid, &used)| {
                let known = known.iter().find(|entry| entry.pid == pid && entry.used == used);
                let title = known.map(|entry| entry.title.clone());
                let title = title.unwrap_or_else(|| model::title(&process::command(pid)));
                GpuProcess { pid, title, used }
            };
            let (memory, processes) = (gpus.memory(gpu), usage.iter().map(entry).collect());
            // A process has freed memory, gone, or taken a lot between the two readings.
            let listed = model::total(usage.values().flatten().copied());
            let is_torn = memory.used.is_some_and(|used| {
                used.checked_sub(listed).is_none_or(|unlisted| unlisted > listed / 4)
            }) && gpus.usage_by_pid(gpu).as_ref() != Ok(usage);
            (!is_torn).then_some(GpuSnapshot {
                gpu,
                used: memory.used,
                reserved: memory.reserved,
                tenants: processes,
            })
        };
        usage.iter().filter_map(read).collect()
    }

    /// Adds `card` after the samples in `events`, unless it is no news or too soon.
    pub fn record(&mut self, snapshot: GpuSnapshot, is_urgent: bool, events: &mut Vec<Event>) {
        let event =
            |snapshot: &GpuSnapshot| Event::fact(0, ProcessId::NODE, Fact::Card(snapshot.clone()));
        let pids = |snapshot: &GpuSnapshot| {
            snapshot.tenants.iter().map(|entry| entry.pid).collect::<Vec<_>>()
        };
        let mut latest = LatestSnapshot { snapshot, is_sent: false, last_sent: Instant::now() };
        let mut is_due = true;
        if let Some(old) = self.latest.remove(&latest.snapshot.gpu) {
            if pids(&old.snapshot) == pids(&latest.snapshot) {
                is_due = is_urgent || old.last_sent.elapsed() >= MIN_SNAPSHOT_INTERVAL;
                latest.is_sent = old.is_sent && old.snapshot == latest.snapshot && !is_urgent;
                latest.last_sent = old.last_sent;
            } else if !old.is_sent {
                // The last sight of whoever has left.
                events.insert(0, event(&old.snapshot));
            }
        }
        if is_due && !latest.is_sent {
            events.push(event(&latest.snapshot));
            (latest.is_sent, latest.last_sent) = (true, Instant::now());
        }
        self.latest.insert(latest.snapshot.gpu, latest);
    }
}

pub fn read_gpu_snapshots(gpus: &mut Gpus, notes: &mut Vec<Event>) -> Vec<GpuSnapshot> {
    let mut snapshots = BTreeMap::new();
    // A torn one is left out, and so read again.
    for notes in [notes, &mut Vec::new(), &mut Vec::new()] {
        let usage = read_usage(gpus, notes);
        snapshots.extend(
            GpuSnapshotter::default()
                .read(gpus, &usage)
                .into_iter()
                .map(|snapshot| (snapshot.gpu, snapshot)),
        );
        if snapshots.len() >= usage.len() {
            break;
        }
    }
    snapshots.into_values().collect()
}
