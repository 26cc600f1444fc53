//! The memory timeline: the bytes of each category of tensor, as totals or as changes.

use std::io::BufRead;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;

use super::json::explain;
use crate::import::session;
use crate::model::words::size;
use crate::model::{
    Device, Event, EventKind, Fact, ImportedFile, Level, PeakStat, Polled, ProcessId, Provenance,
    total,
};

/// In the order of `_CATEGORY_TO_INDEX` (`torch/profiler/_memory_profiler.py`).
const CATEGORIES: [&str; 8] = [
    "parameters",
    "optimizer state",
    "inputs",
    "temporaries",
    "activations",
    "gradients",
    "autograd's own",
    "unknown",
];
const ACTIVATIONS: usize = 4;
/// With fewer, the optimizer's state and a single pass are all the rise that there is.
const MIN_STEPS: usize = 5;
/// Microseconds since 1970 are below this, and nanoseconds above.
const MIN_NANOSECONDS: u64 = 1 << 56;

/// The time, which is -1 for what is older than the profile, and the bytes of each category.
type Point = (i64, [i64; CATEGORIES.len()]);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of numbers, or of such lists")]
enum Part {
    Numbers(Vec<i64>),
    /// PyTorch 2.1 writes these as floats.
    Lists(Vec<Vec<f64>>),
}

pub fn is_timeline(start: &str) -> bool {
    let mut symbols = start.chars().filter(|it| !it.is_whitespace());
    matches!(
        [symbols.next(), symbols.next(), symbols.next()],
        [Some('['), Some('['), Some('0'..='9' | '-' | ']')]
    )
}

pub fn read_timeline(input: impl BufRead) -> Result<Vec<Event>> {
    let points = points(&serde_json::from_reader::<_, Vec<Part>>(input).map_err(explain)?)?;
    let nanoseconds = |time: i64| {
        let time = u64::try_from(time).ok()?;
        Some(if time < MIN_NANOSECONDS { time.saturating_mul(1000) } else { time })
    };
    let started = points.iter().filter_map(|it| nanoseconds(it.0)).min().context(
        "the timeline is empty. Give export_memory_timeline() the device that the job used",
    )?;
    // A tensor that changes its category can leave one below zero.
    let sum = |it: &Point| it.1.iter().fold(0_i64, |sum, &it| sum.saturating_add(it)).max(0) as u64;
    let notes = Vec::from_iter(points.iter().max_by_key(|it| sum(it)).map(categories_note));

    let has_activations = points.iter().any(|it| it.1[ACTIVATIONS] > 0);
    let levels = points
        .iter()
        .map(|it| if has_activations { it.1[ACTIVATIONS].max(0) as u64 } else { sum(it) });
    let is_short = steps(levels) < MIN_STEPS;
    let file =
        if is_short { ImportedFile::ShortMemoryTimeline } else { ImportedFile::MemoryTimeline };
    let info =
        session::session(file.name(), started, Level::Counters, vec![session::gpu(None, None)]);
    let mut events = session::opening(info, Provenance { file, has_times: true }, &notes);
    let (process, mut time) = (session::process_id(0, 0), 0);
    events.push(Event::fact(
        0,
        process,
        Fact::Process { parent: None, command: vec!["imported".into()] },
    ));
    for point in &points {
        time = nanoseconds(point.0).map_or(0, |it| it - started).max(time);
        let allocated = PeakStat { current: sum(point), peak: sum(point) };
        let polled = Polled::Bytes { device: Device::Gpu(0), allocated, reserved: None };
        events.push(Event::new(time, process, EventKind::Polled(polled)));
    }
    events.push(Event::fact(time, ProcessId::NODE, Fact::Closed));
    Ok(events)
}

fn points(parts: &[Part]) -> Result<Vec<Point>> {
    const OTHER: &str = "it is JSON, but not a memory timeline of PyTorch's profiler";
    if let [Part::Numbers(times), Part::Lists(sizes)] = parts {
        ensure!(times.len() == sizes.len(), OTHER);
        // The first column is always 0.
        let point = |(&time, sizes): (_, &Vec<f64>)| {
            Some((time, <[f64; _]>::try_from(sizes.get(1..)?).ok()?.map(|it| it as i64)))
        };
        return times.iter().zip(sizes).map(|it| point(it).context(OTHER)).collect();
    }
    let (mut points, mut sizes) = (Vec::<Point>::new(), [0_i64; CATEGORIES.len()]);
    for part in parts {
        let Part::Numbers(row) = part else { bail!(OTHER) };
        let &[time, _action, bytes, category] = &row[..] else {
            ensure!(row.is_empty(), OTHER);
            continue;
        };
        let sum = usize::try_from(category).ok().and_then(|it| sizes.get_mut(it)).context(OTHER)?;
        *sum = sum.saturating_add(bytes);
        // A change of category is two rows, which only together make a state.
        points.pop_if(|last| last.0 == time);
        points.push((time, sizes));
    }
    Ok(points)
}

/// How often `levels` fall by half of their deepest fall, as they do once in a step.
fn steps(levels: impl Iterator<Item = u64> + Clone) -> usize {
    let falls = levels.clone().scan(0, |high, level| {
        *high = level.max(*high);
        Some(*high - level)
    });
    let threshold = (falls.max().unwrap_or(0) / 2).max(1);
    let (mut count, mut extreme, mut is_rising) = (0, 0, true);
    for level in levels {
        extreme = if is_rising { level.max(extreme) } else { level.min(extreme) };
        if level.abs_diff(extreme) >= threshold {
            count += usize::from(is_rising);
            (extreme, is_rising) = (level, !is_rising);
        }
    }
    count
}

fn categories_note((_, sizes): &Point) -> String {
    let mut parts: Vec<_> = sizes.iter().map(|&it| it.max(0) as u64).zip(CATEGORIES).collect();
    parts.sort_by(|a, b| b.cmp(a));
    let all = total(parts.iter().map(|it| it.0));
    let parts = parts.iter().filter(|it| it.0 >= (all / 100).max(1));
    let parts: Vec<_> = parts.map(|(bytes, name)| format!("{name} {}", size(*bytes))).collect();
    format!("The peak by the profiler's categories: {}.", parts.join(", "))
}
