//! The pickle of `torch.cuda.memory._snapshot()`, for one process.

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;

use anyhow::{Context as _, Result};
use serde::{Serialize, Serializer};

use super::options::Options;
use super::source::Source;
use crate::ledger::{Account, Ledger, Process};
use crate::model::{
    Block, BlockState, BlockTable, Device, Event, EventKind, Segment, StackId, total,
};

/// Only the latest events are kept: the viewer draws every one, and each repeats its whole stack.
const MAX_EVENTS: usize = 50_000;

#[derive(Serialize)]
struct Snapshot<'a> {
    segments: Vec<SegmentEntry<'a>>,
    device_traces: Vec<Vec<TraceEntry<'a>>>,
    allocator_settings: BTreeMap<String, String>,
    external_annotations: Vec<String>,
}

#[derive(Serialize)]
struct SegmentEntry<'a> {
    device: u8,
    address: u64,
    total_size: u64,
    allocated_size: u64,
    active_size: u64,
    requested_size: u64,
    stream: u64,
    segment_type: &'static str,
    segment_pool_id: (u64, u64),
    is_expandable: bool,
    frames: Frames<'a>,
    blocks: Vec<BlockEntry<'a>>,
}

#[derive(Serialize)]
struct BlockEntry<'a> {
    address: u64,
    size: u64,
    requested_size: u64,
    #[serde(serialize_with = "state_name")]
    state: BlockState,
    frames: Frames<'a>,
}

#[derive(Serialize)]
struct TraceEntry<'a> {
    action: &'static str,
    addr: u64,
    size: u64,
    stream: u64,
    time_us: u64,
    device_free: u64,
    frames: Frames<'a>,
}

/// A stack, expanded to frames only while it is serialized, to save memory.
#[derive(Clone, Copy)]
struct Frames<'a>(&'a Ledger, StackId);

impl Serialize for Frames<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Entry<'a> {
            filename: &'a str,
            line: u32,
            name: &'a str,
        }
        serializer.collect_seq(self.0.stacks.frames(self.1).map(|frame| Entry {
            filename: frame.file.as_deref().or(frame.library.as_deref()).unwrap_or("??"),
            line: frame.line.unwrap_or(0),
            name: frame.function.as_deref().unwrap_or("??"),
        }))
    }
}

/// A plain string, whatever the pickler does with enums.
fn state_name<S: Serializer>(state: &BlockState, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(state.into())
}

/// Exports the process with the highest peak, preferring one on a GPU.
pub fn write(source: &Source, options: &Options, mut out: impl Write) -> Result<()> {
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

    let mut segments = Vec::new();
    for (device, account) in pools(process) {
        segments.extend(
            final_table(process, device, account)
                .segments
                .iter()
                .map(|it| segment(ledger, account, device, it)),
        );
    }
    let devices: Vec<_> = pools(process).map(|it| it.0).collect();
    let mut recent = VecDeque::new();
    (source.play)(&mut |event| {
        if let EventKind::Alloc { device, .. }
        | EventKind::Free { device, .. }
        | EventKind::OutOfMemory { device, .. } = event.kind
            && event.process == process.id
            && devices.contains(&device)
            && !source.is_after_end(event)
        {
            if recent.len() == MAX_EVENTS {
                recent.pop_front();
            }
            recent.push_back((ordinal(device), event.clone()));
        }
    })?;
    let mut device_traces: Vec<_> = (0..=devices.iter().map(|&it| ordinal(it)).max().unwrap_or(0))
        .map(|_| Vec::new())
        .collect();
    let mut sizes = BTreeMap::new();
    for (device, event) in &recent {
        device_traces[usize::from(*device)]
            .extend(trace_entries(ledger, event, &mut sizes, &segments));
    }
    let snapshot = Snapshot {
        segments,
        device_traces,
        allocator_settings: BTreeMap::new(),
        external_annotations: Vec::new(),
    };
    Ok(serde_pickle::to_writer(&mut out, &snapshot, serde_pickle::SerOptions::new())?)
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

/// A block table that matches the pool's final state. Without one, each live block becomes a segment.
fn final_table(process: &Process, device: Device, account: &Account) -> BlockTable {
    let pool = &account.pool;
    let is_current = |table: &&BlockTable| {
        !pool.allocated.is_used()
            || Some(table.bytes_in(BlockState::ActiveAllocated)) == pool.allocated.bytes.current()
    };
    let read = pool.table.as_ref().map(|it| &it.1).filter(is_current).cloned();
    read.or_else(|| process.probed_table(device)).unwrap_or_else(|| {
        let own_segment = |(address, size)| Segment {
            address,
            stream: 0,
            is_small: false,
            private_pool: None,
            reservation: None,
            blocks: vec![Block { size, requested: size, state: BlockState::ActiveAllocated }],
        };
        BlockTable {
            segments: BTreeMap::from_iter(pool.tensors.blocks())
                .into_iter()
                .map(own_segment)
                .collect(),
        }
    })
}

fn segment<'a>(
    ledger: &'a Ledger,
    account: &Account,
    device: Device,
    segment: &Segment,
) -> SegmentEntry<'a> {
    let block = |(address, block): (u64, Block)| BlockEntry {
        address,
        size: block.size,
        // The trace knows only whole blocks, and the viewer pairs the two by size.
        requested_size: if account.pool.allocated.is_used() { block.size } else { block.requested },
        state: block.state,
        frames: Frames(ledger, account.pool.tensors.stack_of(address).unwrap_or(0)),
    };
    let blocks: Vec<_> = segment.placed_blocks().map(block).collect();
    let active = blocks.iter().filter(|it| it.state != BlockState::Inactive);
    SegmentEntry {
        device: ordinal(device),
        address: segment.address,
        total_size: segment.size(),
        allocated_size: segment.bytes_in(BlockState::ActiveAllocated),
        active_size: segment.size() - segment.bytes_in(BlockState::Inactive),
        requested_size: total(active.map(|it| it.requested_size)),
        stream: segment.stream,
        segment_type: if segment.is_small { "small" } else { "large" },
        segment_pool_id: segment.private_pool.unwrap_or_default().into(),
        is_expandable: segment.reservation.is_some(),
        frames: Frames(ledger, 0),
        blocks,
    }
}

fn trace_entries<'a>(
    ledger: &'a Ledger,
    event: &Event,
    sizes: &mut BTreeMap<u64, u64>,
    segments: &[SegmentEntry],
) -> Vec<TraceEntry<'a>> {
    let time_us =
        ledger.session.as_ref().map_or(0, |it| it.started).saturating_add(event.time) / 1000;
    let entry = |action, addr: u64, size| {
        let stream = segments
            .iter()
            .find(|it| addr.wrapping_sub(it.address) < it.total_size)
            .map_or(0, |it| it.stream);
        TraceEntry {
            action,
            addr,
            size,
            stream,
            time_us,
            device_free: 0,
            frames: Frames(ledger, event.stack),
        }
    };
    match event.kind {
        EventKind::Alloc { address, size, .. } => {
            sizes.insert(address, size);
            vec![entry("alloc", address, size)]
        }
        EventKind::Free { address, size, .. } => {
            let size = sizes.remove(&address).unwrap_or(size);
            ["free_requested", "free_completed"].map(|action| entry(action, address, size)).into()
        }
        EventKind::OutOfMemory { size, .. } => vec![entry("oom", 0, size)],
        _ => Vec::new(),
    }
}
