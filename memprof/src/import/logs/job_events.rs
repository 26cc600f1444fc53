//! Turns PyTorch's messages into the events that a trace at level `counters` would have had.

use std::collections::BTreeMap;

use super::job_log::{JobLog, Reading, Writer};
use super::memory_summary::MemorySummary;
use super::oom_message::OomMessage;
use crate::import::session::{self, UNTIMED_INTERVAL_NS};
use crate::import::stacks::StackTable;
use crate::model::words::{counted, size};
use crate::model::{
    Counts, Device, Event, EventKind, Extension, Fact, Frame, GpuProcess, GpuSnapshot,
    ImportedFile, Level, Library, Nanos, PeakStat, Polled, PoolTotals, ProcessId, Provenance,
    Sample,
};

/// A trace for each process, since nothing says which of them shared a node.
pub fn traces(log: JobLog) -> Vec<Vec<Event>> {
    let has_messages = log.processes.values().flatten().any(|it| matches!(it.1, Reading::Oom(..)));
    let trace = |(writer, readings): (Writer, Vec<(usize, Reading)>)| {
        let process = session::process_id(writer.pid.unwrap_or(0), writer.rank.unwrap_or(0).into());
        let (time, table, events, capacities, peaks, notes) = Default::default();
        let mut builder =
            Builder { process, has_messages, time, table, events, capacities, peaks, notes };
        builder.emit(Fact::Process { parent: None, command: vec!["imported".into()] });
        builder.emit(session::rank_identity(writer.rank));
        builder.emit(Fact::Allocator {
            framework: Some(Library::Torch),
            obstacle: None,
            may_be_copy: false,
        });
        for (number, (_, reading)) in (0..).zip(readings) {
            builder.time = number * UNTIMED_INTERVAL_NS;
            match reading {
                Reading::Oom(message, stack) => builder.add_oom(message, stack),
                Reading::Summary(summary) => builder.add_summary(summary),
            }
        }
        if log.has_bare_oom && !has_messages {
            builder.add_bare_oom();
        }
        if log.is_cut {
            builder.notes.insert(
                "cut",
                "The log has more messages than are read, so its end is missing.".into(),
            );
        }
        builder.finish()
    };
    log.processes.into_iter().map(trace).collect()
}

struct Builder {
    process: ProcessId,
    has_messages: bool,
    time: Nanos,
    table: StackTable,
    events: Vec<Event>,
    capacities: BTreeMap<u8, Option<u64>>,
    /// Each GPU's peaks of allocated and reserved, as of its last summary.
    peaks: BTreeMap<u8, [u64; 2]>,
    /// The latest note on each subject.
    notes: BTreeMap<&'static str, String>,
}

impl Builder {
    fn emit(&mut self, kind: impl Into<EventKind>) {
        self.events.push(Event::new(self.time, self.process, kind));
    }

    fn add_oom(&mut self, mut message: OomMessage, frames: Vec<Frame>) {
        self.find_own_process(&mut message);
        self.leave_out_unmapped(&mut message);
        if message.idle_in_private_pools > 0 {
            let idle = size(message.idle_in_private_pools);
            self.notes.insert("private", format!("{idle} of the cache is in private pools, as of CUDA graphs, and serves nothing else."));
        }
        let OomMessage {
            gpu,
            requested,
            capacity,
            free,
            allocated,
            reserved,
            limit,
            used,
            idle_in_private_pools,
            ..
        } = message;
        let device = Device::Gpu(gpu);
        let known = self.capacities.entry(gpu).or_default();
        *known = capacity.or(*known);
        if message.has_expandable_segments {
            let conf = "expandable_segments:True".into();
            self.emit(Fact::from(Extension::AllocatorSettings { conf, at_run_time: false }));
        }
        limit
            .into_iter()
            .for_each(|bytes| self.emit(Fact::from(Extension::MemoryLimit { device, bytes })));
        let steady = |current| PeakStat { current, peak: current };
        self.emit(EventKind::Polled(Polled::Bytes {
            device,
            allocated: steady(allocated),
            reserved: reserved.map(steady),
        }));
        if used.is_some() {
            self.emit(EventKind::Sample(Sample::Gpu { gpu: gpu.into(), used }));
        }
        let own = used.map(|it| (self.process.pid(), it));
        let tenant = |(pid, used)| GpuProcess { pid, title: String::new(), used: Some(used) };
        let tenants = message.others.into_iter().chain(own).map(tenant).collect();
        let (gpu, used) =
            (gpu.into(), capacity.zip(free).map(|(all, free)| all.saturating_sub(free)));
        self.events.push(Event::sample(self.time, ProcessId::NODE, Sample::Gpu { gpu, used }));
        let snapshot = GpuSnapshot { gpu, used, reserved: None, tenants };
        self.events.push(Event::fact(self.time, ProcessId::NODE, Fact::Card(snapshot)));
        self.emit(Fact::from(Extension::PoolExhausted { device, free, idle_in_private_pools }));

        let frames = frames.into_iter().map(|it| self.table.frame(it)).collect();
        let totals = reserved.map(|reserved| PoolTotals { allocated, reserved });
        let oom = Event::new(
            self.time,
            self.process,
            EventKind::OutOfMemory { device, size: requested, totals },
        );
        self.events.push(Event { stack: self.table.stack(frames, false), ..oom });
    }

    /// In a container the job does not know its PID on the host. It is then the listed process that
    /// is nearest above its own pool.
    fn find_own_process(&mut self, message: &mut OomMessage) {
        let pool = message.reserved.unwrap_or(message.allocated);
        let listed = || message.others.iter().enumerate().filter(|_| message.is_among_others);
        let nearest = listed().filter(|it| it.1.1 >= pool - pool / 100).min_by_key(|it| it.1.1);
        let Some((position, _)) = nearest.or(listed().max_by_key(|it| it.1.1)) else { return };
        let (pid, used) = message.others.remove(position);
        message.used = Some(used);
        if !message.others.is_empty() {
            let text = format!(
                "The message does not say which process is the job. By its size, it is taken to be {pid}."
            );
            self.notes.insert("own", text);
        }
    }

    /// The summaries are all that describes an OOM with no figures, unless they have counted it.
    fn add_bare_oom(&mut self) {
        let is_counted = |it: &Event| matches!(it.kind, EventKind::Polled(Polled::Counts { counts, .. }) if counts.out_of_memory > Some(0));
        let fullest = self.peaks.iter().max_by_key(|it| it.1).map(|it| Device::Gpu(*it.0));
        if let Some(device) = fullest.filter(|_| !self.events.iter().any(is_counted)) {
            self.emit(EventKind::OutOfMemory { device, size: 0, totals: None });
            let text = "The log's OOM has no figures, so these are the last summary's, and its cause is a guess.";
            self.notes.insert("bare", text.into());
        }
    }

    fn leave_out_unmapped(&mut self, message: &mut OomMessage) {
        let in_use = message.capacity.map(|it| it.saturating_sub(message.free.unwrap_or(0)));
        let Some(charged) = message.used.or(in_use).filter(|&it| message.allocated > it + it / 100)
        else {
            return;
        };
        let text = format!(
            "PyTorch counts {} of tensors, but only what the GPU charges is shown. The rest is asleep, as \
             under vLLM's sleep mode, or in the host's memory, as on Windows.",
            size(message.allocated)
        );
        self.notes.insert("unmapped", text);
        let idle = message.reserved.map_or(0, |it| it - message.allocated);
        (message.allocated, message.reserved) = (charged.saturating_sub(idle), Some(charged));
    }

    fn add_summary(&mut self, summary: MemorySummary) {
        let MemorySummary {
            gpu,
            ooms,
            retries,
            allocated: Some(allocated),
            reserved,
            non_releasable,
            allocations,
        } = summary
        else {
            return;
        };
        let device = Device::Gpu(gpu);
        self.capacities.entry(gpu).or_default();
        // A table's peaks are since the job's start, and a poll's since the last one.
        let peaks = [Some(allocated), reserved].map(|it| it.map_or(0, |it| it.peak));
        let before = self.peaks.insert(gpu, peaks).unwrap_or_default();
        let since = |it: PeakStat, before| {
            if it.peak == before { PeakStat { peak: it.current, ..it } } else { it }
        };
        let (idle, reserved) = (
            reserved.map(|it| it.current.saturating_sub(allocated.current)),
            reserved.map(|it| since(it, before[1])),
        );
        self.emit(EventKind::Polled(Polled::Bytes {
            device,
            allocated: since(allocated, before[0]),
            reserved,
        }));
        // The messages have reported the same OOMs, with more figures.
        let out_of_memory = ooms.filter(|_| !self.has_messages);
        let counts =
            Counts { allocations: allocations.unwrap_or(0), frees: None, out_of_memory, retries };
        self.emit(EventKind::Polled(Polled::Counts { device, counts }));

        if let Some((idle, stuck)) = idle.zip(non_releasable).filter(|it| it.0 > 0) {
            let retried = retries.filter(|&it| it > 0).map(|it| {
                format!(
                    " The allocator has made {}, emptying its cache for each, which slows the job.",
                    counted(it, "retry", "retries")
                )
            });
            let text = format!(
                "In the last summary, {} of the pool is idle. Of that, {} shares segments with live tensors, so empty_cache() cannot release it.{}",
                size(idle),
                size(stuck.min(idle)),
                retried.unwrap_or_default()
            );
            self.notes.insert("summary", text);
        }
    }

    fn finish(self) -> Vec<Event> {
        let count = self.capacities.last_key_value().map_or(0, |it| it.0 + 1);
        let gpus =
            (0..count).map(|gpu| session::gpu(None, self.capacities.get(&gpu).copied().flatten()));
        let file = ImportedFile::JobLog;
        let info = session::session(file.name(), 0, Level::Counters, gpus.collect());
        let notes = Vec::from_iter(self.notes.into_values());
        let mut events = session::opening(info, Provenance { file, has_times: false }, &notes);
        events.extend(self.table.definitions().chain(self.events));
        events.push(Event::fact(self.time, ProcessId::NODE, Fact::Closed));
        events
    }
}
