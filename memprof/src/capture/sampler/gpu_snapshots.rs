//! Records every process on each GPU, so that a report can account for all of its memory.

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
            // A process has freed memory, exited, or taken a lot between the two readings.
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

    /// Adds `snapshot` to `events`, unless it is unchanged or the last one was too recent.
    pub fn record(
        &mut self,
        snapshot: GpuSnapshot,
        is_urgent: bool,
        now: Instant,
        events: &mut Vec<Event>,
    ) {
        let event =
            |snapshot: &GpuSnapshot| Event::fact(0, ProcessId::NODE, Fact::Card(snapshot.clone()));
        let pids = |snapshot: &GpuSnapshot| {
            snapshot.tenants.iter().map(|entry| entry.pid).collect::<Vec<_>>()
        };
        let mut latest = LatestSnapshot { snapshot, is_sent: false, last_sent: now };
        let mut is_due = true;
        if let Some(old) = self.latest.remove(&latest.snapshot.gpu) {
            if pids(&old.snapshot) == pids(&latest.snapshot) {
                is_due = is_urgent || now - old.last_sent >= MIN_SNAPSHOT_INTERVAL;
                latest.is_sent = old.is_sent && old.snapshot == latest.snapshot && !is_urgent;
                latest.last_sent = old.last_sent;
            } else if !old.is_sent {
                // This is the last snapshot with a process that has left.
                events.insert(0, event(&old.snapshot));
            }
        }
        if is_due && !latest.is_sent {
            events.push(event(&latest.snapshot));
            (latest.is_sent, latest.last_sent) = (true, now);
        }
        self.latest.insert(latest.snapshot.gpu, latest);
    }
}

pub fn read_gpu_snapshots(gpus: &mut Gpus, notes: &mut Vec<Event>) -> Vec<GpuSnapshot> {
    let mut snapshots = BTreeMap::new();
    // A torn snapshot is left out, and so read again.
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Records a snapshot for each (milliseconds, PID, bytes, urgency), and returns the bytes of
    /// those that each call emitted.
    fn emitted<const N: usize>(readings: [(u64, u32, u64, bool); N]) -> [Vec<u64>; N] {
        let (mut snapshotter, start) = (GpuSnapshotter::default(), Instant::now());
        readings.map(|(millis, pid, bytes, is_urgent)| {
            let (used, mut events) = (Some(bytes), Vec::new());
            let tenants = vec![GpuProcess { pid, title: String::new(), used }];
            let snapshot = GpuSnapshot { gpu: 0, used, reserved: None, tenants };
            let now = start + Duration::from_millis(millis);
            snapshotter.record(snapshot, is_urgent, now, &mut events);
            let used = |event: &Event| match event.as_fact() {
                Some(Fact::Card(snapshot)) => snapshot.used.unwrap(),
                other => panic!("{other:?}"),
            };
            events.iter().map(used).collect()
        })
    }

    #[test]
    fn a_change_is_emitted_at_most_once_a_second_and_no_change_never() {
        let readings = [(0, 10), (999, 20), (1000, 20), (5000, 20)];
        assert_eq!(
            emitted(readings.map(|(millis, bytes)| (millis, 7, bytes, false))),
            [vec![10], vec![], vec![20], vec![]]
        );
    }

    #[test]
    fn an_urgent_snapshot_is_emitted_even_if_unchanged() {
        assert_eq!(emitted([(0, 7, 10, false), (1, 7, 10, true)]), [vec![10], vec![10]]);
    }

    #[test]
    fn a_process_that_leaves_has_its_last_reading_emitted_first() {
        assert_eq!(
            emitted([(0, 7, 10, false), (1, 7, 20, false), (2, 8, 30, false)]),
            [vec![10], vec![], vec![20, 30]]
        );
    }
}
