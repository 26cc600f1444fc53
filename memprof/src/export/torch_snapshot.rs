//! The pickle of `torch.cuda.memory._snapshot()`, for one process.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};

use anyhow::{Context as _, Result};
use rustc_hash::FxHashMap;

use super::options::Options;
use super::pickle::Pickler;
use super::source::Source;
use crate::ledger::{Account, Ledger, Pool, Process};
use crate::model::words::{count, counted};
use crate::model::{
    Block, BlockState, BlockTable, Device, Event, EventKind, FrameId, Request, RequestReader,
    Segment, StackId, total,
};

/// Only the latest events are kept, since the viewer draws every one.
const MAX_EVENTS: usize = 50_000;

struct Writer<'a, W> {
    /// Each frame is written once and then referred to, as in PyTorch's own snapshots.
    pickler: Pickler<W, FrameId>,
    ledger: &'a Ledger,
    /// The size and stream of each segment that is not on the default stream, by address.
    streams: BTreeMap<u64, (u64, u64)>,
    live_requests: LiveRequests,
}

/// The known requests of the live blocks, by address.
type LiveRequests = FxHashMap<u64, Request>;

struct HistoryEntry {
    ordinal: u8,
    event: Event,
    /// The request of the block that the event allocates or frees.
    request: Option<Request>,
}

/// Exports the process with the highest peak, preferring one on a GPU.
pub fn write(source: &Source, options: &Options, out: impl Write) -> Result<()> {
    let ledger = source.ledger;
    let peak = |process: &Process| {
        pools(process)
            .map(|(device, account)| (device != Device::Cpu, account.pool.allocated.bytes.peak()))
            .max()
    };
    let candidates = ledger
        .processes()
        .iter()
        .filter(|process| options.includes(process.id) && peak(process).is_some());
    let process = candidates.max_by_key(|process| peak(process)).context(
        "no recorded process has a framework's pool, which this format needs. Try --format pprof",
    )?;

    let (history, live_requests) = history(source, process)?;
    let mut writer =
        Writer { pickler: Pickler::new(out)?, ledger, streams: BTreeMap::new(), live_requests };
    writer.pickler.begin_dict()?.name("segments")?.begin_list()?;
    for (device, account) in pools(process) {
        writer.write_pool(process, device, &account.pool)?;
    }
    writer.pickler.end_list()?.name("device_traces")?.begin_list()?;
    for device in 0..=pools(process).map(|it| ordinal(it.0)).max().unwrap_or(0) {
        writer.write_history(history.iter().filter(|it| it.ordinal == device))?;
    }
    let mut pickler = writer.pickler;
    pickler.end_list()?.name("allocator_settings")?.begin_dict()?;
    if let Some(conf) = process.allocator_config.last_conf() {
        pickler.name("PYTORCH_CUDA_ALLOC_CONF")?.string(conf)?;
    }
    pickler.end_dict()?.name("external_annotations")?.begin_list()?.end_list()?.end_dict()?;
    Ok(pickler.finish()?)
}

/// The latest events of the process's pools, and the requests that are live after them.
fn history(source: &Source, process: &Process) -> Result<(VecDeque<HistoryEntry>, LiveRequests)> {
    let devices: Vec<_> = pools(process).map(|it| it.0).collect();
    let (mut recent, mut dropped) = (VecDeque::new(), 0);
    let (mut requests, mut live) = (RequestReader::default(), LiveRequests::default());
    (source.play)(&mut |event| {
        let request = requests.read(event);
        if let EventKind::Alloc { device, .. }
        | EventKind::Free { device, .. }
        | EventKind::OutOfMemory { device, .. } = event.kind
            && event.process == process.id
            && devices.contains(&device)
            && !source.is_after_end(event)
        {
            if recent.len() == MAX_EVENTS {
                recent.pop_front();
                dropped += 1;
            }
            let request = match (&event.kind, request) {
                (&EventKind::Alloc { address, .. }, Some(request)) => {
                    live.insert(address, request);
                    Some(request)
                }
                (EventKind::Alloc { address, .. }, None) => {
                    live.remove(address);
                    None
                }
                (EventKind::Free { address, .. }, _) => live.remove(address),
                _ => None,
            };
            recent.push_back(HistoryEntry {
                ordinal: ordinal(device),
                event: event.clone(),
                request,
            });
        }
    })?;
    if dropped > 0 {
        log::warn!(
            "the snapshot's history has the last {} events, and lacks {}. --format parquet has all",
            count(MAX_EVENTS as u64),
            counted(dropped, "earlier one", "earlier ones")
        );
    }
    Ok((recent, live))
}

/// The process's GPU pools or, if it has none, its host pool.
fn pools(process: &Process) -> impl Iterator<Item = (Device, &Account)> {
    let known = || {
        process
            .accounts()
            .iter()
            .filter(|(_, account)| account.pool.is_known())
            .map(|(&device, account)| (device, account))
    };
    let is_host = known().all(|(device, _)| device == Device::Cpu);
    known().filter(move |&(device, _)| (device == Device::Cpu) == is_host)
}

fn ordinal(device: Device) -> u8 {
    if let Device::Gpu(ordinal) = device { ordinal } else { 0 }
}

/// A block table that matches the pool's final state.
fn final_table(process: &Process, device: Device, pool: &Pool) -> Option<BlockTable> {
    let is_current = |table: &&BlockTable| {
        !pool.allocated.is_used()
            || Some(table.bytes_in(BlockState::ActiveAllocated)) == pool.allocated.bytes.current()
    };
    let read = pool.table.as_ref().map(|it| &it.1).filter(is_current).cloned();
    read.or_else(|| process.probed_table(device))
}

fn own_segment(address: u64, size: u64) -> Segment {
    Segment {
        address,
        stream: 0,
        is_small: false,
        private_pool: None,
        reservation: None,
        blocks: vec![Block { size, requested: size, state: BlockState::ActiveAllocated }],
    }
}

impl<W: Write> Writer<'_, W> {
    /// Without a block table, each live block becomes a segment.
    fn write_pool(&mut self, process: &Process, device: Device, pool: &Pool) -> io::Result<()> {
        let traced = |writer: &mut Self, address| {
            writer.write_stack(pool.tensors.stack_of(address).unwrap_or(0))
        };
        if let Some(table) = final_table(process, device, pool) {
            let mut segments = table.segments.iter();
            return segments.try_for_each(|it| self.write_segment(device, pool, it, traced));
        }
        let mut blocks: Vec<_> = pool.tensors.blocks().collect();
        blocks.sort_unstable();
        for &(address, size) in &blocks {
            self.write_segment(device, pool, &own_segment(address, size), traced)?;
        }
        // Folded blocks have no address, so they are placed after the others.
        let mut address = blocks.last().map_or(0, |&(address, size)| address.wrapping_add(size));
        for (stack, count, bytes) in pool.tensors.folded_blocks() {
            self.write_segment(device, pool, &own_segment(address, bytes), |writer, _| {
                writer.pickler.begin_list()?;
                let label = counted(count, "folded block", "folded blocks");
                write_frame(&mut writer.pickler, "memprof", 0, &label)?;
                writer.write_frames(stack)?;
                writer.pickler.end_list().map(drop)
            })?;
            address = address.wrapping_add(bytes);
        }
        Ok(())
    }

    /// `write_frames` writes the list of frames for the block at an address.
    fn write_segment(
        &mut self,
        device: Device,
        pool: &Pool,
        segment: &Segment,
        write_frames: impl Fn(&mut Self, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut stream, mut blocks) = (segment.stream, Vec::new());
        for (address, mut block) in segment.placed_blocks() {
            let request = self.live_requests.get(&address).filter(|it| it.size <= block.size);
            if let Some(request) = request {
                (block.requested, stream) = (request.size, request.stream);
            } else if pool.allocated.is_used() {
                // The history has the whole block, and the viewer pairs the two by size.
                block.requested = block.size;
            }
            blocks.push((address, block));
        }
        if stream != 0 {
            self.streams.insert(segment.address, (segment.size(), stream));
        }
        let active = || blocks.iter().map(|it| &it.1).filter(|it| it.state != BlockState::Inactive);
        let pickler = self.pickler.begin_dict()?.integer_fields(&[
            ("device", ordinal(device).into()),
            ("address", segment.address),
            ("total_size", segment.size()),
            ("allocated_size", segment.bytes_in(BlockState::ActiveAllocated)),
            ("active_size", total(active().map(|it| it.size))),
            ("requested_size", total(active().map(|it| it.requested))),
            ("stream", stream),
        ])?;
        pickler.name("segment_type")?.name(if segment.is_small { "small" } else { "large" })?;
        pickler.name("segment_pool_id")?.pair(segment.private_pool.unwrap_or_default())?;
        pickler.name("is_expandable")?.boolean(segment.reservation.is_some())?;
        pickler.name("frames")?.begin_list()?.end_list()?.name("blocks")?.begin_list()?;
        for (address, block) in blocks {
            let pickler = self.pickler.begin_dict()?.integer_fields(&[
                ("address", address),
                ("size", block.size),
                ("requested_size", block.requested),
            ])?;
            pickler.name("state")?.name(block.state.into())?.name("frames")?;
            write_frames(self, address)?;
            self.pickler.end_dict()?;
        }
        self.pickler.end_list()?.end_dict().map(drop)
    }

    fn write_history<'e>(
        &mut self,
        entries: impl Iterator<Item = &'e HistoryEntry>,
    ) -> io::Result<()> {
        let mut sizes = BTreeMap::new();
        self.pickler.begin_list()?;
        for entry in entries {
            match entry.event.kind {
                EventKind::Alloc { address, size, .. } => {
                    sizes.insert(address, size);
                    self.write_action(entry, "alloc", address, size)?;
                }
                EventKind::Free { address, size, .. } => {
                    let size = sizes.remove(&address).unwrap_or(size);
                    self.write_action(entry, "free_requested", address, size)?;
                    self.write_action(entry, "free_completed", address, size)?;
                }
                EventKind::OutOfMemory { size, .. } => self.write_action(entry, "oom", 0, size)?,
                _ => {}
            }
        }
        self.pickler.end_list().map(drop)
    }

    fn write_action(
        &mut self,
        HistoryEntry { event, request, .. }: &HistoryEntry,
        action: &'static str,
        address: u64,
        size: u64,
    ) -> io::Result<()> {
        let started = self.ledger.session.as_ref().map_or(0, |it| it.started);
        let segment = self.streams.range(..=address).next_back();
        let segment = segment.filter(|&(start, &(length, _))| address - start < length);
        let stream = segment.map_or(0, |(_, &(_, stream))| stream);
        // PyTorch's own history has the requested size, and not the block's.
        let Request { size, stream } = request.unwrap_or(Request { size, stream });
        self.pickler.begin_dict()?.name("action")?.name(action)?.integer_fields(&[
            ("addr", address),
            ("size", size),
            ("stream", stream),
            ("time_us", started.saturating_add(event.time) / 1000),
            ("device_free", 0),
        ])?;
        self.pickler.name("frames")?;
        self.write_stack(event.stack)?;
        self.pickler.end_dict().map(drop)
    }

    fn write_stack(&mut self, stack: StackId) -> io::Result<()> {
        self.pickler.begin_list()?;
        self.write_frames(stack)?;
        self.pickler.end_list().map(drop)
    }

    fn write_frames(&mut self, stack: StackId) -> io::Result<()> {
        for &id in &self.ledger.stacks.stack(stack).stack.frames {
            if !self.pickler.recall(&id)?
                && let Some(frame) = self.ledger.stacks.frame(id)
            {
                let file = frame.file.as_deref().or(frame.library.as_deref()).unwrap_or("??");
                let function = frame.function.as_deref().unwrap_or("??");
                write_frame(&mut self.pickler, file, frame.line.unwrap_or(0), function)?;
                self.pickler.memoize(id)?;
            }
        }
        Ok(())
    }
}

/// The keys are not shared, because serde-pickle cannot read a reference inside a shared value.
fn write_frame(
    pickler: &mut Pickler<impl Write, FrameId>,
    file: &str,
    line: u32,
    function: &str,
) -> io::Result<()> {
    pickler.begin_dict()?.string("filename")?.string(file)?;
    pickler.string("line")?.integer(line.into())?;
    pickler.string("name")?.string(function)?.end_dict().map(drop)
}
