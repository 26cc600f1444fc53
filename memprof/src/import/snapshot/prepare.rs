//! Makes a snapshot ready to play, and says what is missing from it.

use std::io::BufRead;
use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};

use super::contents::{self, Annotation, Contents, DeviceContents};
use super::entry::{Action, Entry, Merge};
use super::frames::Frames;
use super::objects::Objects;
use super::phases::{PhaseTracker, mark_releases};
use super::player::{DevicePlan, Snapshot};
use super::rewind::{Rewinder, Rewound};
use super::source_lines::SourceLines;
use crate::import::session;
use crate::import::stacks::StackTable;
use crate::model::words::{counted, size};
use crate::model::{
    AllocatorSettings, BlockState, Frame, ImportedFile, Level, Provenance, StackId, total,
};

/// Stands for the time between two entries, where the file has none.
const UNTIMED_INTERVAL_NS: u64 = 1_000_000;
/// Within one microsecond, a range starts before an entry and ends after it.
const ENTRY_OFFSET_NS: u64 = 500;
const END_OFFSET_NS: u64 = 900;
const MAX_RANGE_DEPTH: usize = 64;

/// `modified` is the file's time, and `rank` is what its name says.
pub fn read(
    input: impl BufRead,
    modified: Option<SystemTime>,
    rank: Option<u32>,
) -> Result<Snapshot> {
    let Contents { objects, mut folded, mut devices, annotations, conf, has_pinned_memory } =
        contents::read(input)?;
    let mut entries = std::mem::take(&mut folded.entries);
    let streams = Vec::from_iter(folded.streams.iter().copied());
    let mut notes = Vec::new();
    let conf = conf.or_else(|| has_expandable(&devices).then(|| "expandable_segments:True".into()));
    let settings: AllocatorSettings =
        conf.iter().find_map(|it| it.parse().ok()).unwrap_or_default();

    let mut rewound = Vec::new();
    for (ordinal, device) in devices.iter_mut().enumerate() {
        rewound.push(rewind(ordinal, device, &mut entries, &streams, &settings, &mut notes));
    }
    let is_used = |it: &DeviceContents| !it.history.is_empty() || !it.table.segments.is_empty();
    ensure!(
        devices.iter().any(is_used),
        "the snapshot is empty: the job had no GPU memory when it was taken. Take it later"
    );
    let mut histories: Vec<_> = devices.iter().map(|it| it.history.clone()).collect();
    let has_history = histories.iter().any(|it| !it.is_empty());
    let started = set_times(&mut entries, &histories);

    let recorded = started.map(|it| UNIX_EPOCH + Duration::from_nanos(it)).or(modified);
    let mut frames = Frames::new(&folded, &objects, &mut SourceLines::new(recorded));
    let first_range = entries.len();
    let mut has_steps = false;
    if let Some(started) = started {
        has_steps = add_ranges(&annotations, started, &objects, &mut frames.table, &mut entries);
    }
    let has_stacks = folded.stacks.len() > 1;
    histories.iter().for_each(|it| mark_releases(&mut entries[it.clone()], &frames));
    histories.push(first_range..entries.len());
    let (mut merge, mut tracker) = (Merge(histories.clone()), PhaseTracker::new(!has_steps));
    while let Some((_, index)) = merge.next(&entries) {
        tracker.apply(&mut entries[index], &mut frames);
    }

    let plans = devices.into_iter().zip(rewound).map(|(device, it)| plan(device, it, &mut frames));
    let devices: Vec<_> = plans.collect();
    let older = total(devices.iter().map(|it| it.initial.bytes_in(BlockState::ActiveAllocated)));
    if has_history && older > 0 {
        let recorded = histories.iter().flat_map(|it| &entries[it.clone()]);
        let count = recorded.filter(|it| it.action == Action::Alloc).count() as u64;
        notes.push(format!(
            "The history lacks the job's start: {} was already allocated before its {}, and an \
             earlier peak is missing. Record from the start, with a higher max_entries.",
            size(older),
            counted(count, "allocation", "allocations")
        ));
    }
    if has_history && !has_stacks {
        notes.push("The snapshot has no stacks. Record it without context=None.".into());
    }
    if has_pinned_memory {
        notes.push("The snapshot's pinned host memory is left out.".into());
    }

    let file =
        if has_history { ImportedFile::Snapshot } else { ImportedFile::SnapshotWithoutHistory };
    let gpus = devices.iter().map(|_| session::gpu(None, None)).collect();
    let info = session::session(file.name(), started.unwrap_or(0), Level::Tensor, gpus);
    let mut opening =
        session::opening(info, Provenance { file, has_times: started.is_some() }, &notes);
    let step_range = frames.table.range("Optimizer.step");
    let segment_stack = segment_stack(&mut frames.table);
    opening.extend(frames.table.definitions());
    Ok(Snapshot {
        opening,
        rank,
        conf,
        devices,
        entries,
        histories,
        streams,
        step_range,
        segment_stack,
    })
}

fn has_expandable(devices: &[DeviceContents]) -> bool {
    devices.iter().flat_map(|it| &it.table.segments).any(|it| it.reservation.is_some())
}

/// Drops a history that cannot be used.
fn rewind(
    ordinal: usize,
    device: &mut DeviceContents,
    entries: &mut [Entry],
    streams: &[u64],
    settings: &AllocatorSettings,
    notes: &mut Vec<String>,
) -> Rewound {
    let history = &mut entries[device.history.clone()];
    // With enabled="state", PyTorch keeps a ring of one entry.
    let is_state = history.len() < 2 && history.iter().all(|it| it.action != Action::Oom)
        || history.iter().all(|it| it.action == Action::Other);
    if !is_state {
        match (Rewinder { device, streams, settings }).run(history) {
            Some(rewound) => {
                notes.extend(rewound.has_other_rounding.then(|| {
                    format!(
                        "Blocks on gpu:{ordinal} were rounded by other settings than the snapshot \
                         states, so allocated may be a little off before the end."
                    )
                }));
                return rewound;
            }
            None => notes.push(format!(
                "The history of gpu:{ordinal} does not lead to its final state, so only that state \
                 is used. Record without skip_actions, and do not pause the recording."
            )),
        }
    }
    device.history = 0..0;
    Rewinder { device, streams, settings }.run(&mut []).unwrap_or_default()
}

/// Makes the times relative to the first, and returns that. `None` if the file has no times.
fn set_times(entries: &mut [Entry], histories: &[Range<usize>]) -> Option<u64> {
    let firsts = histories.iter().filter_map(|it| Some(entries[it.clone()].first()?.time));
    let started = firsts.min().filter(|&it| it > 0);
    let longest = histories.iter().map(Range::len).max().unwrap_or(0) as u64;
    for history in histories {
        let (mut last, interval) = (0, UNTIMED_INTERVAL_NS * longest / history.len().max(1) as u64);
        for entry in &mut entries[history.clone()] {
            last = match started {
                // Entries of one microsecond get times of their own, so that `--at` can name each.
                Some(started) => {
                    (last + 1).max(entry.time.saturating_sub(started) + ENTRY_OFFSET_NS)
                }
                None => last + interval,
            };
            entry.time = last;
        }
    }
    started
}

/// Appends the annotations as a history of their own. Returns whether they have an optimizer's step.
fn add_ranges(
    annotations: &[Annotation],
    started: u64,
    objects: &Objects,
    table: &mut StackTable,
    entries: &mut Vec<Entry>,
) -> bool {
    let (mut open, mut last, mut has_steps) = (Vec::new(), 0, false);
    // The annotations are a ring of their own, which may reach further back.
    let mut annotations: Vec<_> = annotations.iter().filter(|it| it.time >= started).collect();
    annotations.sort_by_key(|it| it.time);
    for &Annotation { time, name, is_start } in annotations {
        last = last.max(time - started + if is_start { 0 } else { END_OFFSET_NS });
        let (address, block_size, stack, stream, marks) = Default::default();
        let entry = Entry {
            time: last,
            address,
            size: 0,
            block_size,
            stack,
            stream,
            action: Action::RangeLeft,
            marks,
        };
        if !is_start {
            // Threads share the list, so an end also closes the ranges that started after its own.
            let position = open.iter().rposition(|&it| it == name).unwrap_or(open.len());
            entries.extend(open.drain(position..).map(|_| entry));
        } else if open.len() < MAX_RANGE_DEPTH {
            let text = objects.text(name).unwrap_or_default();
            let is_optimizer = text.starts_with("Optimizer.");
            let action = if is_optimizer { Action::OptimizerEntered } else { Action::RangeEntered };
            has_steps |= text.starts_with("Optimizer.step");
            open.push(name);
            entries.push(Entry { size: table.range(&text).into(), action, ..entry });
        }
    }
    has_steps
}

fn plan(device: DeviceContents, rewound: Rewound, frames: &mut Frames) -> DevicePlan {
    let Rewound { initial, at_ooms, ends_early, .. } = rewound;
    let with_stack = initial
        .blocks
        .iter()
        .filter(|(_, it)| it.block.state == BlockState::ActiveAllocated && it.stack > 0);
    let older_blocks = with_stack.map(|(&address, it)| {
        let is_engine = frames.facts(it.stack).is_engine;
        let stack =
            if is_engine { frames.in_backward(it.stack, None) } else { frames.plain(it.stack) };
        (address, stack)
    });
    let initial_stacks = older_blocks.collect();
    DevicePlan { initial: initial.table(), initial_stacks, at_ooms, ends_early, last: device.table }
}

/// The stack that marks a driver call as the pool's.
fn segment_stack(table: &mut StackTable) -> StackId {
    let frame = table.frame(Frame { library: Some("libc10_cuda.so".into()), ..Frame::default() });
    table.stack(vec![frame], false)
}
