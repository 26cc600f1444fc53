//! `memprof dump` as text.

use std::fmt::{self, Display, Formatter};

use rustc_hash::FxHashMap;

use super::breakdown::write_gpu_breakdowns;
use super::findings::write_finding;
use super::format::{self, UNKNOWN, bytes, count, counted, location, percent, plain};
use super::holders::write_heaps;
use super::totals::{write_legend, write_totals};
use crate::analysis::{DeviceSummary, ProcessSummary, Report, Summary, ThreadSummary};
use crate::model::BlockState;

/// The dump, without what only a [`Report`] knows.
pub fn dump(summary: &Summary) -> impl Display {
    fmt::from_fn(move |out| write!(out, "{}", dump_with(summary, &Report::default())))
}

pub fn full_dump(report: &Report) -> impl Display {
    dump_with(report, report)
}

/// `report` has what `summary` lacks.
fn dump_with(summary: &Summary, report: &Report) -> impl Display {
    let (heaps, lists_tensors) = (&report.heaps, report.lists_tensors);
    fmt::from_fn(move |out| {
        let processes: Vec<_> = summary.processes.iter().collect();
        if processes.is_empty() {
            writeln!(
                out,
                "No process is on a GPU. `memprof info` shows the GPUs; --pid reads any process."
            )?;
        }
        for (index, process) in processes.iter().enumerate() {
            write!(out, "{}", if index > 0 { "\n" } else { "" })?;
            write_pools(out, process)?;
            write_heaps(out, process, heaps, lists_tensors)?;
            process.devices.iter().try_for_each(|device| write_blocks(out, device))?;
            write_threads(out, &process.threads)?;
            process
                .notes
                .iter()
                .try_for_each(|note| write!(out, "\n{}", format::hanging("  ", note)))?;
        }
        for recording in &summary.recordings {
            write_gpu_breakdowns(out, recording, &processes, report)?;
            recording.notes.iter().try_for_each(|note| writeln!(out, "\nNote: {}", plain(note)))?;
        }
        write_legend(out, &processes)?;
        if summary.findings.is_empty() {
            Ok(())
        } else {
            writeln!(out, "\nFindings")?;
            summary.findings.iter().try_for_each(|it| write_finding(out, it, None, heaps))
        }
    })
}

fn write_pools(out: &mut Formatter, process: &ProcessSummary) -> fmt::Result {
    write_totals(out, process)?;
    let number = |value: Option<u64>| value.map_or(UNKNOWN.into(), count);
    let row = |device: &DeviceSummary| {
        let cache = device.cache?;
        let sizes = [cache.idle_bytes, cache.largest_free_block_bytes, cache.releasable_bytes];
        let mut row = vec![device.device.to_string(), count(cache.segment_count as u64)];
        row.extend(sizes.map(|size| bytes(Some(size))));
        row.extend([
            percent(cache.fragmentation),
            number(device.out_of_memory),
            number(device.retries),
        ]);
        Some(row)
    };
    let rows: Vec<_> = process.devices.iter().filter_map(row).collect();
    if !rows.is_empty() {
        let header = [
            "Device",
            "Segments",
            "Idle",
            "Largest free",
            "Releasable",
            "Fragmented",
            "OOMs",
            "Retries",
        ];
        write!(out, "\n{}", format::table(&header, &[0], rows))?;
    }
    Ok(())
}

fn write_blocks(out: &mut Formatter, device: &DeviceSummary) -> fmt::Result {
    let Some((segments, blocks)) = device.segments.as_ref().zip(device.blocks.as_ref()) else {
        return Ok(());
    };
    let (mut rows, mut blocks) = (Vec::new(), blocks.iter().peekable());
    for segment in segments {
        let kind = if segment.is_expandable { ", expandable" } else { "" };
        let pool = match segment.segment_pool_id {
            [0, 0] => String::new(),
            [high, low] => format!(", private pool ({high}, {low})"),
        };
        let what =
            format!("{} segment{kind}, stream {:#x}{pool}", segment.segment_type, segment.stream);
        rows.push(vec![format!("{:#x}", segment.address), bytes(Some(segment.total_size)), what]);
        while let Some(block) =
            blocks.next_if(|it| it.address.wrapping_sub(segment.address) < segment.total_size)
        {
            let state = match block.state {
                BlockState::ActiveAllocated => "  live",
                BlockState::ActivePendingFree => "  freed, waiting for another stream",
                BlockState::Inactive => "  free",
            };
            rows.push(vec![
                format!("+{:#x}", block.address - segment.address),
                bytes(Some(block.size)),
                state.into(),
            ]);
        }
    }
    write!(
        out,
        "\n{}",
        format::table(&["Address", "Size", &format!("On {}", device.device)], &[2], rows)
    )
}

/// Threads with the same stack are shown once.
fn write_threads(out: &mut Formatter, threads: &[ThreadSummary]) -> fmt::Result {
    let mut counts: FxHashMap<_, u64> = FxHashMap::default();
    threads.iter().for_each(|thread| *counts.entry(&thread.stack).or_default() += 1);
    for thread in threads {
        let Some(count) = counts.remove(&thread.stack) else { continue };
        let id = thread.thread_id.map(|id| format!(" {id}")).unwrap_or_default();
        let name =
            thread.name.as_deref().map(|name| format!(" ({})", plain(name))).unwrap_or_default();
        let others = match count - 1 {
            0 => String::new(),
            more => format!(" and {}", counted(more, "other", "others")),
        };
        writeln!(out, "\n  Thread{id}{name}{others}, innermost call first")?;
        for frame in &thread.stack {
            writeln!(out, "    {}", location(frame))?;
            if let Some(source) = &frame.source {
                writeln!(out, "        {}", format::shortened(&plain(source), 80))?;
            }
        }
        if thread.is_cut {
            writeln!(out, "    (the rest could not be read)")?;
        }
    }
    Ok(())
}
