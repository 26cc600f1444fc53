//! A snapshot's segments, histories, annotations and settings, as the file has them.

use std::io::BufRead;
use std::ops::Range;

use anyhow::{Context as _, Result, ensure};

use super::entry::MAX_BYTES;
use super::folder::{Folded, nanoseconds};
use super::objects::{Kind, Objects, Value, too_large};
use super::unpickler;
use crate::import::session::MAX_GPUS;
use crate::model::{Block, BlockState, BlockTable, Segment};

/// A list can be shared, so a small file could otherwise stand for any number.
const MAX_BLOCKS: usize = 1 << 24;
/// Far above any address, and low enough that no sum with a size overflows.
const MAX_ADDRESS: u64 = 1 << 62;

pub struct Contents {
    pub objects: Objects,
    pub folded: Folded,
    pub devices: Vec<DeviceContents>,
    pub annotations: Vec<Annotation>,
    /// The allocator's settings, which PyTorch 2.1 does not store.
    pub conf: Option<String>,
    pub has_pinned_memory: bool,
}

#[derive(Default)]
pub struct DeviceContents {
    /// The pool when the snapshot was taken.
    pub table: BlockTable,
    /// The address and the stack of each of its blocks that has one.
    pub stacks: Vec<(u64, u32)>,
    /// Its part of [`Folded::entries`].
    pub history: Range<usize>,
}

pub struct Annotation {
    pub time: u64,
    pub name: Value,
    pub is_start: bool,
}

pub fn read(input: impl BufRead) -> Result<Contents> {
    let mut objects = Objects::default();
    let mut folded = Folded::new(&mut objects)?;
    let root = unpickler::load(input, &mut objects, &mut folded)?;
    // `torch.cuda.memory_snapshot()` returns the segments alone.
    let is_bare = list(&objects, root).is_some_and(|all| {
        all.first().is_some_and(|&it| objects.field(it, "blocks") != Value::Other)
    });
    let segments = list(&objects, if is_bare { root } else { objects.field(root, "segments") });
    let segments = segments.context(
        "it is a pickle, but has no `segments`. Give one from torch.cuda.memory._dump_snapshot()",
    )?;
    let items = |key| list(&objects, objects.field(root, key)).unwrap_or_default();

    let mut devices = histories(&objects, items("device_traces"))?;
    let mut room = MAX_BLOCKS;
    for (number, &segment) in (1..).zip(segments) {
        add_segment(&objects, segment, &mut devices, &mut room)
            .with_context(|| format!("segment {number} is not as PyTorch writes it"))?;
    }
    for DeviceContents { table, .. } in &mut devices {
        table.segments.sort_by_key(|segment| segment.address);
        ensure!(
            table.segments.is_sorted_by(|a, b| a.address + a.size() <= b.address),
            "its segments overlap. If it was merged from several snapshots, give those"
        );
    }
    ensure!(folded.entries.iter().all(|it| it.address < MAX_ADDRESS), "an address is out of range");
    let annotation = |&it: &Value| Annotation {
        time: nanoseconds(objects.field(it, "time_us")),
        name: objects.field(it, "name"),
        is_start: objects.bytes(objects.field(it, "stage")) == Some(b"START"),
    };
    let annotations = items("external_annotations").iter().map(annotation).collect();
    let has_pinned_memory = !items("host_segments").is_empty();
    let conf = conf(&objects, objects.field(root, "allocator_settings"));
    Ok(Contents { objects, folded, devices, annotations, conf, has_pinned_memory })
}

/// An empty list has been folded to the empty stack.
fn list(objects: &Objects, value: Value) -> Option<&[Value]> {
    objects.sequence(value).or((value.index_if(Kind::Stack) == Some(0)).then_some(&[]))
}

fn histories(objects: &Objects, traces: &[Value]) -> Result<Vec<DeviceContents>> {
    const WRONG: &str = "its `device_traces` are not as PyTorch writes them";
    ensure!(traces.len() <= MAX_GPUS, WRONG);
    let mut end = 0;
    let device = |&trace: &Value| {
        let ends = list(objects, trace).filter(|it| it.len() <= 2).context(WRONG)?;
        let index = |entry: &Value| entry.index_if(Kind::Entry).context(WRONG);
        let Some((first, last)) = ends.first().zip(ends.last()) else {
            return Ok(DeviceContents::default());
        };
        let history = index(first)?..index(last)? + 1;
        ensure!(end <= history.start && history.start < history.end, WRONG);
        end = history.end;
        Ok(DeviceContents { history, ..DeviceContents::default() })
    };
    traces.iter().map(device).collect()
}

fn add_segment(
    objects: &Objects,
    segment: Value,
    devices: &mut Vec<DeviceContents>,
    room: &mut usize,
) -> Result<()> {
    let number = |dict, key: &str, max: u64| {
        let number = objects.field(dict, key).unsigned().filter(|&it| it < max);
        number.with_context(|| format!("it has no valid `{key}`"))
    };
    let ordinal = number(segment, "device", MAX_GPUS as u64)? as usize;
    devices.resize_with(devices.len().max(ordinal + 1), DeviceContents::default);
    let address = number(segment, "address", MAX_ADDRESS)?;
    let size = number(segment, "total_size", MAX_BYTES)?;
    let listed = list(objects, objects.field(segment, "blocks")).context("it has no `blocks`")?;
    *room = room.checked_sub(listed.len()).ok_or_else(too_large)?;

    let (mut blocks, mut end) = (Vec::new(), address);
    for &block in listed {
        let state = match objects.bytes(objects.field(block, "state")) {
            Some(b"active_allocated") => BlockState::ActiveAllocated,
            Some(b"active_pending_free" | b"active_awaiting_free") => BlockState::ActivePendingFree,
            Some(b"inactive") => BlockState::Inactive,
            _ => anyhow::bail!("a block has no valid `state`"),
        };
        let size = number(block, "size", address + size - end + 1)?;
        ensure!(size > 0, "a block is empty");
        let requested = number(block, "requested_size", size + 1).unwrap_or(size);
        let stack = objects.field(block, "frames").index_if(Kind::Stack).filter(|&it| it > 0);
        devices[ordinal].stacks.extend(stack.map(|it| (end, it as u32)));
        blocks.push(Block { size, requested, state });
        end += size;
    }
    ensure!(end == address + size && size > 0, "its blocks do not add up to its `total_size`");
    let pool = match objects.sequence(objects.field(segment, "segment_pool_id")) {
        Some(&[first, second]) => [first, second].map(|it| it.unsigned().unwrap_or(0)),
        _ => [0, 0],
    };
    let is_expandable = objects.field(segment, "is_expandable") == Value::Integer(1);
    devices[ordinal].table.segments.push(Segment {
        address,
        stream: objects.field(segment, "stream").unsigned().unwrap_or(0),
        is_small: objects.bytes(objects.field(segment, "segment_type")) == Some(b"small"),
        private_pool: Some(pool).filter(|&it| it != [0, 0]),
        reservation: is_expandable.then_some([address, size]),
        blocks,
    });
    Ok(())
}

/// The string has only the last call's settings, and a call leaves expandable segments as they are.
fn conf(objects: &Objects, settings: Value) -> Option<String> {
    let keys = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"];
    let conf = keys.iter().find_map(|key| objects.text(objects.field(settings, key)))?;
    let is_expandable = objects.field(settings, "expandable_segments") == Value::Integer(1);
    if !is_expandable || conf.contains("expandable_segments:") {
        return Some(conf);
    }
    Some(format!("{conf},expandable_segments:True").trim_start_matches(',').into())
}
