//! What the pictures show, whether they are drawn in a browser or into a file.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::holders::Table;
use super::rows::{DeviceView, rows};
use super::{Detail, DeviceName, Point, Summary, seconds};
use crate::ledger::{AttributionKey, Holding, Ledger, Site};
use crate::model::{BlockState, Origin, title};

const POINTS: usize = 600;
const MOST_TRACKS: usize = 32;
const MOST_LAYERS: usize = 9;
const MOST_FUNCTIONS: usize = 16;
const MOST_SEGMENTS: usize = 48;
const MOST_STEP_MARKS: usize = 200;
/// A box of the flame graph, or a block of the map, is at least one part in this many.
const FINEST: u64 = 400;

#[derive(Default)]
pub struct PlotData {
    pub summary: Summary,
    /// Largest first.
    pub tracks: Vec<Track>,
    pub omitted_tracks: usize,
}

/// One process on one device.
#[derive(Serialize)]
pub struct Track {
    pub label: String,
    pub recording: usize,
    pub pid: u32,
    pub rank: Option<u32>,
    pub device: DeviceName,
    pub capacity: Option<u64>,
    pub peak: u64,
    pub points: Vec<Point>,
    /// Each is a step's number and when it began.
    pub steps: Vec<(u32, f64)>,
    pub ranges: Vec<(String, f64, f64)>,
    pub failures: Vec<f64>,
    pub layer_seconds: Vec<f64>,
    pub layers: Vec<(String, Vec<u64>)>,
    pub flame_at_peak: Vec<FlameBox>,
    pub flame_at_end: Vec<FlameBox>,
    pub segments: Vec<SegmentPicture>,
    pub functions: Vec<FunctionRow>,
}

#[derive(Serialize)]
pub struct FlameBox {
    pub name: String,
    /// An index into the same list.
    pub parent: Option<usize>,
    pub bytes: u64,
    pub is_users: bool,
}

#[derive(Serialize)]
pub struct SegmentPicture {
    pub stream: u64,
    /// Each is a size, and who holds it unless it is a hole.
    pub blocks: Vec<(u64, Option<String>)>,
}

/// A function or a named range.
#[derive(Clone, Serialize)]
pub struct FunctionRow {
    pub name: String,
    /// A function's is an estimate.
    pub seconds: f64,
    pub calls: Option<u64>,
    pub allocated_bytes: u64,
    pub freed_bytes: u64,
    pub peak_bytes: u64,
}

impl PlotData {
    pub fn of(path: Option<&Path>, ledger: &Ledger) -> Self {
        let mut story = Self::default();
        story.add(path, ledger, false);
        story.conclude();
        story
    }

    pub fn add(&mut self, path: Option<&Path>, ledger: &Ledger, is_brief: bool) {
        let (recording, first) = (self.summary.recordings.len(), self.summary.processes.len());
        self.summary.add(
            path,
            ledger,
            Detail { timeline_points: Some(POINTS), ..Detail::default() },
        );
        for (process, summary) in
            ledger.processes().iter().zip(&mut self.summary.processes[first..])
        {
            for (index, row) in rows(ledger, process).enumerate() {
                let points = summary.devices[index].timeline.take().unwrap_or_default();
                let (functions, peak) =
                    (function_rows(summary, row.name), summary.devices[index].peak());
                if let Some(peak) = peak.or(functions.iter().map(|it| it.peak_bytes).max()) {
                    self.tracks.push(track(&row, recording, peak, points, functions));
                }
            }
            if is_brief {
                summary.abridge();
            }
        }
        // GPUs come first, then hosts with tensors, then other hosts.
        let order = |track: &Track| {
            (
                track.device != DeviceName::Cpu,
                !track.layers.is_empty() && track.device == DeviceName::Cpu,
                track.peak,
            )
        };
        self.tracks.sort_by_key(|track| std::cmp::Reverse(order(track)));
        self.omitted_tracks +=
            self.tracks.iter().skip(MOST_TRACKS).filter(|it| it.device != DeviceName::Cpu).count();
        self.tracks.truncate(MOST_TRACKS);
    }

    /// Beside a GPU's, a host's track stays only if it has something to say.
    pub fn conclude(&mut self) {
        self.summary.conclude();
        let has_gpu = self.tracks.iter().any(|track| track.device != DeviceName::Cpu);
        let findings = &self.summary.findings;
        let is_named = |track: &Track| {
            findings.iter().any(|it| it.device == track.device && it.pids.contains(&track.pid))
        };
        self.tracks.retain(|track| !has_gpu || track.device != DeviceName::Cpu || is_named(track));
        self.tracks.sort_by_key(|track| (track.device == DeviceName::Cpu, track.rank));
    }

    /// The one that the worst finding is about, or else the largest.
    pub fn main_track(&self) -> Option<usize> {
        let is_about = |track: &Track| {
            self.summary.findings.first().is_some_and(|it| {
                (it.recording, it.pid, it.device) == (track.recording, track.pid, track.device)
            })
        };
        (0..self.tracks.len()).max_by_key(|&index| {
            let track = &self.tracks[index];
            (is_about(track), track.device != DeviceName::Cpu, !track.layers.is_empty(), track.peak)
        })
    }
}

fn function_rows(process: &super::ProcessSummary, device: DeviceName) -> Vec<FunctionRow> {
    let row = |name: String, seconds, calls, memory: &super::AllocationStats| FunctionRow {
        name,
        seconds,
        calls,
        allocated_bytes: memory.allocated_bytes,
        freed_bytes: memory.freed_bytes,
        peak_bytes: memory.peak_bytes,
    };
    let ranges = process.ranges.iter().filter_map(|range| {
        let memory = &range.devices.iter().find(|it| it.device == device)?.memory;
        Some(row(range.name.clone(), range.seconds, Some(range.calls), memory))
    });
    let functions = process.functions.iter().filter(|it| it.device == device).map(|it| {
        let frame = crate::model::Frame {
            function: it.function.clone(),
            file: it.file.clone(),
            ..Default::default()
        };
        row(frame.place(), it.busy_seconds, None, &it.memory)
    });
    let mut all: Vec<_> = ranges.chain(functions).collect();
    all.sort_by_key(|it| std::cmp::Reverse(it.peak_bytes));
    all.truncate(MOST_FUNCTIONS);
    all
}

fn track(
    row: &DeviceView,
    recording: usize,
    peak: u64,
    points: Vec<Point>,
    functions: Vec<FunctionRow>,
) -> Track {
    let (ledger, process) = (row.ledger, row.process);
    let tables = row.tables();
    let main = tables
        .iter()
        .filter(|table| table.is_allocated)
        .max_by_key(|it| it.attribution.holdings().count());
    let steps = main
        .filter(|_| process.training.has_loop)
        .map_or(&[][..], |table| table.attribution.steps());
    let steps = steps
        .iter()
        .filter(|step| step.first > 0)
        .step_by(steps.len().div_ceil(MOST_STEP_MARKS).max(1));
    let spans = process.training.spans.iter().map(|&(name, began, ended)| {
        (ledger.stacks.range_name(name).to_owned(), seconds(began), seconds(ended))
    });
    let failures = process
        .incidents
        .kept
        .iter()
        .filter(|it| it.request.device == row.device())
        .map(|it| it.request.time);
    let killed = process.oom_kill.filter(|_| row.name == DeviceName::Cpu).map(|it| it.0);
    let (layer_seconds, layers) = main.map(|table| layers(row, table)).unwrap_or_default();
    let who = process.identity.rank.map_or_else(
        || match process.id.pid() {
            _ if ledger.is_imported() && ledger.processes().len() == 1 => "Memory".into(),
            pid => format!("{} ({pid})", title(&process.command)),
        },
        |rank| format!("rank {rank}"),
    );
    Track {
        label: format!("{who} on {}", row.name),
        recording,
        pid: process.id.pid(),
        rank: process.identity.rank,
        device: row.name,
        capacity: row.capacity(),
        peak,
        points,
        steps: steps.map(|step| (step.first, seconds(step.began))).collect(),
        ranges: spans.collect(),
        failures: failures.chain(killed).map(seconds).collect(),
        layer_seconds,
        layers,
        flame_at_peak: flame(ledger, main.into_iter(), |holding| holding.at_peak),
        flame_at_end: flame(ledger, tables.iter(), |holding| holding.live),
        segments: segments(row),
        functions,
    }
}

fn site_name(ledger: &Ledger, site: Option<&Site>) -> String {
    match site {
        Some(site) if site.is_before_tracing => "allocated before tracing".into(),
        _ => site
            .and_then(|site| ledger.stacks.frame(site.frame?))
            .map_or("(no stack)".into(), |it| it.place()),
    }
}

fn layers(row: &DeviceView, table: &Table) -> (Vec<f64>, Vec<(String, Vec<u64>)>) {
    let strata = table.attribution.strata(row.ledger.end_of(row.process));
    let mut by_name: BTreeMap<String, Vec<u64>> = BTreeMap::new();
    for (index, stratum) in strata.iter().enumerate() {
        for &(site, bytes) in &stratum.sites {
            let name = site_name(row.ledger, table.attribution.site_numbered(site));
            let sum = &mut by_name.entry(name).or_insert_with(|| vec![0; strata.len()])[index];
            *sum = sum.saturating_add(bytes);
        }
    }
    let mut layers: Vec<_> = by_name.into_iter().collect();
    layers.sort_by_key(|(_, values)| std::cmp::Reverse(values.iter().max().copied()));
    layers.truncate(MOST_LAYERS);
    // The steadiest lie at the bottom, so that what moves stands out.
    let swing = |values: &[u64]| {
        crate::model::total(values.array_windows().map(|[a, b]| a.abs_diff(*b))) as f64
            / values.iter().max().map_or(1.0, |&it| it as f64)
    };
    layers.sort_by(|a, b| swing(&a.1).total_cmp(&swing(&b.1)));
    let shown = |index: usize| crate::model::total(layers.iter().map(|layer| layer.1[index]));
    let rest: Vec<_> = strata
        .iter()
        .enumerate()
        .map(|(index, it)| it.total.saturating_sub(shown(index)))
        .collect();
    layers.extend(rest.iter().any(|&bytes| bytes > 0).then(|| ("other sites".into(), rest)));
    (strata.iter().map(|it| seconds(it.time)).collect(), layers)
}

/// Of the frames that a user can change, and the innermost of the rest.
fn flame<'a>(
    ledger: &Ledger,
    tables: impl Iterator<Item = &'a Table<'a>>,
    measure: fn(&Holding) -> u64,
) -> Vec<FlameBox> {
    let mut paths: BTreeMap<Vec<(String, bool)>, u64> = BTreeMap::new();
    for (holder, holding) in tables.flat_map(|table| table.attribution.holdings()) {
        let (&AttributionKey::Stack(stack), bytes @ 1..) = (holder, measure(&holding)) else {
            continue;
        };
        let has_python = ledger.stacks.frames(stack).any(|frame| frame.is_python());
        let frames =
            ledger.stacks.frames(stack).filter(|frame| frame.is_python() == has_python).enumerate();
        let mut path: Vec<_> = frames
            .filter(|(depth, it)| it.origin() >= Origin::Package || *depth == 0 && has_python)
            .map(|(_, it)| (it.place(), it.origin() == Origin::User))
            .collect();
        path.reverse();
        path.extend(
            path.is_empty()
                .then(|| (site_name(ledger, Some(&ledger.stacks.stack(stack).site)), false)),
        );
        for depth in 0..=path.len() {
            let sum = paths.entry(path[..depth].to_vec()).or_default();
            *sum = sum.saturating_add(bytes);
        }
    }
    let least = paths.values().next().map_or(0, |all| all / FINEST);
    paths.retain(|_, bytes| *bytes >= least);
    let numbers: BTreeMap<_, _> = paths.keys().map(Vec::as_slice).zip(0..).collect();
    let flame_box = |(path, &bytes): (&Vec<(String, bool)>, &u64)| match path.split_last() {
        Some(((name, is_users), outer)) => FlameBox {
            name: name.clone(),
            parent: numbers.get(outer).copied(),
            bytes,
            is_users: *is_users,
        },
        None => FlameBox { name: "all".into(), parent: None, bytes, is_users: false },
    };
    paths.iter().map(flame_box).collect()
}

fn segments(row: &DeviceView) -> Vec<SegmentPicture> {
    let pool = &row.account.pool;
    let table = pool
        .table
        .as_ref()
        .map(|it| it.1.clone())
        .or_else(|| row.process.probed_table(row.device()));
    let mut segments = table.unwrap_or_default().segments;
    segments.sort_by_key(|segment| std::cmp::Reverse(segment.size()));
    let finest = segments.first().map_or(0, |largest| largest.size() / FINEST);
    let draw = |segment: &crate::model::Segment| {
        let mut blocks: Vec<(u64, Option<String>)> = Vec::new();
        for (address, block) in segment.placed_blocks() {
            let site = pool.tensors.site_of(address).map(|site| site_name(row.ledger, Some(site)));
            let holder =
                (block.state != BlockState::Inactive).then(|| site.unwrap_or("live".into()));
            match blocks.last_mut() {
                Some((size, Some(known)))
                    if holder.is_some() && *size < finest && block.size < finest =>
                {
                    *size += block.size;
                    if holder.as_ref() != Some(known) {
                        *known = "several sites".into();
                    }
                }
                _ => blocks.push((block.size, holder)),
            }
        }
        blocks.truncate(4 * FINEST as usize);
        SegmentPicture { stream: segment.stream, blocks }
    };
    segments.iter().take(MOST_SEGMENTS).map(draw).collect()
}
