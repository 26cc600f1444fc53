//! Turns a profiler's trace into the events that a trace at level `tensor` would have had.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;

use anyhow::{Context as _, Result};
use rustc_hash::FxHashSet;

use super::python_stacks::PythonStacks;
use super::trace_file::{self, Change, Span, SpanKind, Thread, TraceFile};
use crate::import::session::{self, MAX_GPUS};
use crate::import::stacks::{MAX_FRAMES, StackTable};
use crate::model::{
    BEFORE_TRACING, Device, Event, EventKind, Extension, Fact, FrameId, Gpu, ImportedFile, Level,
    Library, Mark, PoolTotals, ProcessId, Provenance, SessionInfo, total,
};

/// No block is here, so this address stands for all the older blocks that are never freed.
const OLDER_BLOCKS_ADDRESS: u64 = 1;

pub fn read_trace(input: impl BufRead) -> Result<Vec<Event>> {
    let mut file = trace_file::read(input)?;
    file.changes.sort_by_key(|it| it.time);
    file.spans.sort_by_key(|it| (it.start, std::cmp::Reverse(it.end)));
    let first = file.changes.first().context(
        "it is a Chrome trace, but has no memory events. Profile with torch.profiler.profile(profile_memory=True)",
    )?;
    let started = file.spans.first().map_or(first.time, |it| it.start.min(first.time));

    let is_python = |it: &&Span| matches!(it.kind, SpanKind::Python { .. });
    let has_lines =
        file.spans.iter().any(|it| matches!(it.kind, SpanKind::Python { line: Some(_) }));
    let note = match file.spans.iter().find(is_python) {
        None => Some("The trace has no stacks. Profile with with_stack=True."),
        Some(_) if !has_lines => {
            Some("This profiler records no call's line, so each line is the first of its function.")
        }
        Some(_) => None,
    };
    let (mut table, mut python) =
        (StackTable::default(), PythonStacks::new(&file.names, has_lines));
    let (mut checkpoint, mut changes) = (Vec::new(), Vec::new());
    let mut processes: BTreeMap<u64, (Vec<Span>, Vec<Change>)> = BTreeMap::new();
    file.changes.iter().for_each(|&it| processes.entry(it.thread.pid).or_default().1.push(it));
    for &span in &file.spans {
        processes.entry(span.thread.pid).and_modify(|it| it.0.push(span));
    }
    for (pid, (spans, own)) in processes {
        let process = session::process_id(pid, 0);
        let facts = [
            Fact::Process { parent: None, command: vec!["imported".into()] },
            session::rank_identity(file.rank),
            Fact::Allocator { framework: Some(Library::Torch), obstacle: None, may_be_copy: false },
        ];
        checkpoint.extend(facts.map(|fact| Event::fact(0, process, fact)));
        checkpoint.extend(older_blocks(process, &own));
        let (threads, backward, events) = Default::default();
        let mut sweep = Sweep {
            process,
            file: &file,
            table: &mut table,
            python: &mut python,
            threads,
            backward,
            events,
        };
        sweep.run(&spans, &own);
        changes.append(&mut sweep.events);
    }
    changes.sort_by_key(|it| it.time);
    // Events of one microsecond get times of their own, so that `--at` can name each.
    let mut next = 0;
    for change in &mut changes {
        change.time = (change.time - started).max(next);
        next = change.time.saturating_add(1);
    }

    let kind = ImportedFile::ProfilerTrace;
    let info = session::session(
        kind.name(),
        file.base_time.saturating_add(started),
        Level::Tensor,
        gpus(&file),
    );
    let info = SessionInfo { hostname: file.hostname.clone(), ..info };
    let notes = Vec::from_iter(note.map(String::from));
    let mut events = session::opening(info, Provenance { file: kind, has_times: true }, &notes);
    events.extend(table.definitions());
    let is_late = checkpoint.iter().any(|it| it.stack == BEFORE_TRACING);
    events.extend(
        checkpoint
            .into_iter()
            .chain(is_late.then(|| Event::fact(0, ProcessId::NODE, Fact::Resumed))),
    );
    let end = changes.last().map_or(0, |it| it.time);
    events.extend(changes.into_iter().chain([Event::fact(end, ProcessId::NODE, Fact::Closed)]));
    Ok(events)
}

fn gpus(file: &TraceFile) -> Vec<Gpu> {
    let ordinal = |it: &Change| {
        if let Device::Gpu(ordinal) = it.device { Some(ordinal.into()) } else { None }
    };
    let ordinals =
        file.changes.iter().filter_map(ordinal).chain(file.gpus.iter().filter_map(|it| it.id));
    let count = ordinals.filter(|&it| it < MAX_GPUS).max().map_or(0, |last| last + 1);
    let gpu = |ordinal| {
        let known = file.gpus.iter().find(|it| it.id == Some(ordinal));
        session::gpu(known.and_then(|it| it.name.clone()), known.and_then(|it| it.total_bytes))
    };
    (0..count).map(gpu).collect()
}

/// The blocks that each GPU had when the profiler started.
fn older_blocks(process: ProcessId, changes: &[Change]) -> Vec<Event> {
    let mut events = Vec::new();
    for device in BTreeSet::from_iter(changes.iter().map(|it| it.device)) {
        let own = || changes.iter().filter(|it| it.device == device);
        let Some((first, PoolTotals { allocated, reserved })) =
            own().next().and_then(|it| Some((it, it.totals?)))
        else {
            continue;
        };
        let before = allocated.saturating_sub_signed(first.address.map_or(0, |_| first.bytes));
        let mut seen = FxHashSet::default();
        let is_first_use =
            own().filter_map(|it| Some((it.address.filter(|&it| seen.insert(it))?, it.bytes)));
        let mut blocks: Vec<_> = is_first_use
            .filter(|it| it.1 < 0)
            .map(|(at, bytes)| (at, bytes.unsigned_abs()))
            .collect();
        blocks.push((
            OLDER_BLOCKS_ADDRESS,
            before.saturating_sub(total(blocks.iter().map(|it| it.1))),
        ));
        let mut allocated = 0_u64;
        for (address, size) in blocks.into_iter().filter(|it| it.1 > 0) {
            allocated = allocated.saturating_add(size).min(before);
            let totals = Some(PoolTotals { allocated, reserved });
            events.push(Event {
                stack: BEFORE_TRACING,
                ..Event::new(0, process, EventKind::Alloc { device, address, size, totals })
            });
        }
    }
    events
}

#[derive(Default)]
struct ThreadState {
    /// The Python calls that may be running, outermost first.
    calls: Vec<Span>,
    /// When the engine's last node on this thread ends.
    engine_until: Option<u64>,
}

struct BackwardPass {
    thread: Thread,
    frames: Vec<FrameId>,
    /// When its last node so far ends.
    until: u64,
}

/// Goes through one process's spans and changes in order of time.
struct Sweep<'a, 'b> {
    process: ProcessId,
    file: &'a TraceFile,
    table: &'a mut StackTable,
    python: &'a mut PythonStacks<'b>,
    threads: BTreeMap<Thread, ThreadState>,
    backward: Option<BackwardPass>,
    /// Not in order of time.
    events: Vec<Event>,
}

impl Sweep<'_, '_> {
    fn run(&mut self, spans: &[Span], changes: &[Change]) {
        let mut spans = spans.iter().peekable();
        for change in changes {
            while let Some(span) = spans.next_if(|it| it.start <= change.time) {
                self.on_span(span);
            }
            self.on_change(change);
        }
        spans.for_each(|span| self.on_span(span));
        self.end_backward(u64::MAX);
    }

    fn emit(&mut self, time: u64, thread: Thread, stack: u32, kind: EventKind) {
        self.events.push(Event { time, process: self.process, thread: thread.tid, stack, kind });
    }

    fn calls(&mut self, thread: Thread, time: u64) -> &mut Vec<Span> {
        let calls = &mut self.threads.entry(thread).or_default().calls;
        while calls.pop_if(|it| it.end < time).is_some() {}
        calls
    }

    fn frames(&mut self, thread: Thread, time: u64) -> Vec<FrameId> {
        self.calls(thread, time);
        self.python.frames(&self.threads[&thread].calls, self.table)
    }

    fn on_span(&mut self, span: &Span) {
        let &Span { start, end, thread, kind, name } = span;
        match kind {
            SpanKind::Python { .. } => {
                // Before PyTorch 2.3 times are whole microseconds, so one call can end as the next starts.
                let calls = self.calls(thread, start);
                while calls.pop_if(|it| it.end < end && it.end <= start + 1).is_some() {}
                calls.extend((calls.len() < MAX_FRAMES).then_some(*span));
            }
            SpanKind::Range => {
                let name = &self.file.names[name as usize];
                if name.starts_with("Optimizer.") {
                    self.end_backward(start);
                }
                let range = self.table.range(name);
                self.emit(start, thread, 0, EventKind::Mark(Mark::RangeEntered(range)));
                self.emit(end, thread, 0, EventKind::Mark(Mark::RangeLeft));
            }
            SpanKind::Engine => {
                let until = &mut self.threads.entry(thread).or_default().engine_until;
                *until = Some(end).max(*until);
                match &mut self.backward {
                    Some(pass) => pass.until = pass.until.max(end),
                    None => self.begin_backward(span),
                }
            }
        }
    }

    /// The pass belongs to the thread that is in `backward()`, where the trace has stacks.
    fn begin_backward(&mut self, node: &Span) {
        let names = &self.file.names;
        let is_waiting = |it: &Span| {
            it.end >= node.start
                && names[it.name as usize].starts_with("torch/autograd/__init__.py")
        };
        let caller = self.threads.iter().find(|(_, it)| it.calls.iter().any(is_waiting));
        let main = Thread { tid: node.thread.pid as u32, ..node.thread };
        let thread = caller.map_or(if main.tid > 0 { main } else { node.thread }, |it| *it.0);
        let frames = self.frames(thread, node.start);
        self.backward = Some(BackwardPass { thread, frames, until: node.end });
        self.emit(node.start, thread, 0, EventKind::Mark(Mark::BackwardBegan));
    }

    /// Other work at `time` shows that the pass has ended, unless a node is still running.
    fn end_backward(&mut self, time: u64) {
        if let Some(pass) = self.backward.take_if(|it| it.until <= time) {
            self.emit(pass.until, pass.thread, 0, EventKind::Mark(Mark::BackwardEnded));
        }
    }

    fn on_change(&mut self, change: &Change) {
        let &Change { time, thread, device, address, bytes, totals } = change;
        let size = bytes.unsigned_abs();
        if let Some(address) = address.filter(|_| bytes < 0) {
            return self.emit(time, thread, 0, EventKind::Free { device, address, size, totals });
        }
        let mut frames = self.frames(thread, time);
        let is_engine = self.threads[&thread].engine_until >= Some(time);
        match &self.backward {
            Some(pass) if is_engine && pass.thread != thread => frames.extend(&pass.frames),
            Some(pass) if !is_engine && pass.thread == thread => self.end_backward(time),
            _ => {}
        }
        let stack = self.table.stack(frames, is_engine);
        if let Some(address) = address {
            return self.emit(
                time,
                thread,
                stack,
                EventKind::Alloc { device, address, size, totals },
            );
        }
        for _ in 0..session::ATTEMPTS_BEFORE_OOM {
            self.emit(
                time,
                thread,
                0,
                Fact::from(Extension::PoolExhausted {
                    device,
                    free: None,
                    idle_in_private_pools: 0,
                })
                .into(),
            );
        }
        self.emit(time, thread, stack, EventKind::OutOfMemory { device, size, totals });
    }
}
