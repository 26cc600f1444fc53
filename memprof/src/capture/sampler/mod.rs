//! Polls the counters that need no eBPF, on a thread of its own: NVML's calls share a lock, and can
//! hang.

mod gpu_poller;
mod gpu_snapshots;
mod gpu_usage;
mod lifecycle;
mod orphan;
mod process_set;
mod sampled_process;
mod usage;

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use self::gpu_poller::{GpuPoller, Urgency};
use self::gpu_snapshots::GpuSnapshotter;
pub use self::gpu_snapshots::read_gpu_snapshots;
use self::gpu_usage::SampleReason;
pub use self::lifecycle::Lifecycle;
use self::process_set::ProcessSet;
use self::sampled_process::PRIVATE_BYTES_BACKOFF;
pub use self::usage::read_node;
use self::usage::{keep_answers, listed_gpus, read_host};
use super::clock::Clock;
use super::provisional::SharedUnclaimed;
use super::target::Target;
use super::timeouts::timeout_note;
use crate::host::{Gpus, job_timeout};
use crate::model::{Event, Extension, GpuIndex, GpuSnapshot, Nanos, ProcessId, Sample};

/// Polling NVML much faster holds the driver's lock against the job.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(50);
/// How long a held process may wait for its last sample.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_QUEUED_COMMANDS: usize = 4096;

/// One pass over the counters.
pub struct Reading {
    pub started: Nanos,
    /// The time to give the events, so that nothing they include comes later.
    pub finished: Nanos,
    pub is_periodic: bool,
    pub events: Vec<Event>,
}

enum SamplerCommand {
    AddProcess(ProcessId, Option<u32>, Vec<String>),
    SampleSoon,
    ReadPools(bool),
    SetHooked(ProcessId, bool),
    SampleNow(ProcessId, SampleReason, Sender<()>),
    Stop,
}

#[derive(Clone)]
pub struct Sampler {
    commands: SyncSender<SamplerCommand>,
    pub unclaimed: SharedUnclaimed,
}

impl Sampler {
    /// Starts the thread. With `reads_pools` it also polls the allocators, as no collector does.
    pub fn start(
        target: Target,
        gpus: Gpus,
        interval: Duration,
        clock: Clock,
        reads_pools: bool,
        output: tokio::sync::mpsc::Sender<Reading>,
    ) -> Result<Self> {
        let (sender, commands) = mpsc::sync_channel(MAX_QUEUED_COMMANDS);
        // On a whole node, all processes share one budget for reading private bytes. A longer
        // interval makes it smaller.
        let node_backoff = (interval.as_millis().min(10_000) as u32).max(PRIVATE_BYTES_BACKOFF);
        let unclaimed = SharedUnclaimed::default();
        let mut poller = Poller {
            node_backoff: matches!(target, Target::Node).then_some(node_backoff),
            least_urgency: match target {
                Target::Node => Urgency::Searching,
                _ => Urgency::Routine,
            },
            processes: ProcessSet::new(target, unclaimed.clone()),
            gpu_poller: GpuPoller::default(),
            gpus,
            clock,
            output,
            reads_pools,
            snapshots: GpuSnapshotter::default(),
            node: BTreeMap::new(),
            sent_notes: Vec::new(),
        };
        thread::Builder::new()
            .name("sampler".into())
            .spawn(move || poller.run(interval, &commands))?;
        Ok(Self { commands: sender, unclaimed })
    }

    /// Samples a process that the probes found.
    pub fn add_process(&self, process: ProcessId, parent: Option<u32>, command: Vec<String>) {
        self.send(SamplerCommand::AddProcess(process, parent, command));
    }

    /// Brings the next sample forward, because a driver call has changed memory use.
    pub fn sample_soon(&self) {
        self.send(SamplerCommand::SampleSoon);
    }

    /// Starts or stops polling the allocators, which is otherwise the collector's work.
    pub fn read_pools(&self, is_on: bool) {
        self.send(SamplerCommand::ReadPools(is_on));
    }

    /// A collector without eBPF polls the allocators of only the processes that are hooked.
    pub fn set_hooked(&self, process: ProcessId, is_hooked: bool) {
        self.send(SamplerCommand::SetHooked(process, is_hooked));
    }

    /// Samples a process at an OOM or its exit, and waits for that.
    pub fn sample_now(&self, process: ProcessId, is_exiting: bool) {
        self.wait_for(process, if is_exiting { SampleReason::Exit } else { SampleReason::Ending });
    }

    /// Takes a routine sample of a process, and waits for that.
    pub fn refresh(&self, process: ProcessId) {
        self.wait_for(process, SampleReason::Periodic);
    }

    fn wait_for(&self, process: ProcessId, reason: SampleReason) {
        let (done, wait) = mpsc::channel();
        self.send(SamplerCommand::SampleNow(process, reason, done));
        let _ = wait.recv_timeout(SAMPLE_TIMEOUT);
    }

    /// Takes a last sample, and closes the output.
    pub fn stop(&self) {
        self.send(SamplerCommand::Stop);
    }

    fn send(&self, command: SamplerCommand) {
        // A sampler that has stopped, or is this far behind, has no use for commands.
        let _ = self.commands.try_send(command);
    }
}

struct Poller {
    processes: ProcessSet,
    gpus: Gpus,
    gpu_poller: GpuPoller,
    /// On a whole node, a process may start on any GPU at any time.
    least_urgency: Urgency,
    clock: Clock,
    output: tokio::sync::mpsc::Sender<Reading>,
    reads_pools: bool,
    node_backoff: Option<u32>,
    snapshots: GpuSnapshotter,
    /// The last sample of each GPU and, as `None`, of the host.
    node: BTreeMap<Option<GpuIndex>, Sample>,
    sent_notes: Vec<Event>,
}

impl Poller {
    fn run(&mut self, interval: Duration, commands: &Receiver<SamplerCommand>) {
        job_timeout::enable(|| {});
        let mut urgency = self.least_urgency;
        loop {
            self.poll(None, false, std::mem::replace(&mut urgency, self.least_urgency));
            let last = Instant::now();
            let mut due = last + interval;
            while let Some(wait) = due.checked_duration_since(Instant::now()) {
                match commands.recv_timeout(wait) {
                    Ok(SamplerCommand::AddProcess(process, parent, command)) => {
                        self.processes.add_reported(process, command).lifecycle.traced_parent =
                            parent;
                        urgency = Urgency::Searching;
                        due = due.min(last + MIN_SAMPLE_INTERVAL);
                    }
                    Ok(SamplerCommand::SampleSoon) => {
                        urgency = Urgency::Searching;
                        due = due.min(last + MIN_SAMPLE_INTERVAL);
                    }
                    Ok(SamplerCommand::ReadPools(is_on)) => {
                        self.reads_pools = is_on;
                        self.processes.iter_mut().for_each(|it| it.hand_over_pools());
                        due = due.min(last + MIN_SAMPLE_INTERVAL);
                    }
                    Ok(SamplerCommand::SetHooked(process, is_hooked)) => {
                        self.processes.add_reported(process, Vec::new()).set_hooked(is_hooked)
                    }
                    Ok(SamplerCommand::SampleNow(process, reason, _done)) => {
                        let is_urgent = reason != SampleReason::Periodic;
                        self.poll(Some((process, reason)), is_urgent, Urgency::Awaited)
                    }
                    Ok(SamplerCommand::Stop) | Err(RecvTimeoutError::Disconnected) => {
                        return self.poll(None, true, Urgency::Awaited);
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                }
            }
        }
    }

    /// Sends what has changed, for one process or for all.
    fn poll(&mut self, only: Option<(ProcessId, SampleReason)>, is_urgent: bool, urgency: Urgency) {
        let (started, mut events) = (self.clock.now(), Vec::new());
        let snapshots = self.poll_gpus(urgency, &mut events);
        if only.is_none() {
            self.poll_node(&mut events);
            self.processes.update(&self.gpu_poller.usage, &mut events);
        }
        let usage = &self.gpu_poller.usage;
        let count = self.processes.iter_mut().count() as u32;
        let backoff = self
            .node_backoff
            .map_or(PRIVATE_BYTES_BACKOFF, |backoff| backoff.saturating_mul(count));
        for sampled in self.processes.iter_mut() {
            match only {
                None => sampled.sample(usage, SampleReason::Periodic, backoff, &mut events),
                Some((process, reason)) if process == sampled.id => {
                    sampled.sample(usage, reason, backoff, &mut events)
                }
                Some(_) => {}
            }
            if self.reads_pools && !sampled.is_hooked {
                sampled.poll_pools(self.clock, is_urgent, &mut events);
            }
        }
        for snapshot in snapshots {
            self.snapshots.record(snapshot, is_urgent, Instant::now(), &mut events);
        }
        for (pid, resource) in job_timeout::take_timeouts() {
            let sampled = self.processes.iter_mut().find(|it| it.id.pid() == pid);
            events.extend(sampled.map(|it| Event::fact(0, it.id, timeout_note(resource))));
        }
        let finished = self.clock.now();
        let _ = self.output.blocking_send(Reading {
            started,
            finished,
            is_periodic: !is_urgent,
            events,
        });
    }

    /// Returns a snapshot of each GPU whose processes were listed anew.
    fn poll_gpus(&mut self, urgency: Urgency, events: &mut Vec<Event>) -> Vec<GpuSnapshot> {
        let has_started = self.gpus.adopt_late_nvml();
        if has_started {
            log::info!("NVML has started.");
        }
        if has_started || self.gpus.follow_partitions() {
            let gpus = Extension::Gpus(self.gpus.list.clone());
            events.push(Event::fact(0, ProcessId::NODE, gpus.into()));
        }
        let (started, node) = (Instant::now(), listed_gpus(&self.gpus));
        let is_sampled = |pid| self.processes.contains(pid);
        let lists = self.gpu_poller.poll(&mut self.gpus, node, is_sampled, urgency, started);
        if !lists.is_empty() {
            self.gpu_poller.back_off(started.elapsed(), Instant::now());
        }
        let mut notes = Vec::new();
        let usage = keep_answers(&self.gpus, lists, &mut notes);
        notes.retain(|note| !self.sent_notes.contains(note));
        self.sent_notes.extend(notes.iter().cloned());
        events.extend(notes);
        self.snapshots.read(&mut self.gpus, &usage)
    }

    fn poll_node(&mut self, events: &mut Vec<Event>) {
        let on_gpus = self.gpu_poller.used().map(|(gpu, used)| Sample::Gpu { gpu, used });
        for sample in on_gpus.chain(read_host()) {
            let device = if let Sample::Gpu { gpu, .. } = sample { Some(gpu) } else { None };
            // The host's sample is always sent, so that time advances in an idle trace.
            if self.node.insert(device, sample) != Some(sample) || device.is_none() {
                events.push(Event::sample(0, ProcessId::NODE, sample));
            }
        }
    }
}
