//! The data of the plots, which both the dashboard and the image files draw.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::attribution::AllocationStats;
use super::detail::Detail;
use super::device_name::DeviceName;
use super::device_view::{BlockSet, DeviceView, device_views};
use super::devices::Point;
use super::process_summary::ProcessSummary;
use super::summary::Summary;
use super::units::seconds;
use crate::ledger::{AllocationSite, AttributionKey, AttributionStats, Ledger};
use crate::model::{BlockState, Frame, Origin, Segment, title, total};

const TIMELINE_POINTS: usize = 600;
const MAX_TRACKS: usize = 32;
const MAX_LAYERS: usize = 9;
const MAX_FUNCTIONS: usize = 16;
const MAX_SEGMENTS: usize = 48;
const MAX_STEP_MARKS: usize = 200;
/// Below one part in this many, a flame graph's box is dropped and a segment's blocks are merged.
const RESOLUTION: u64 = 400;

#[derive(Default)]
pub struct PlotData {
    pub summary: Summary,
    /// The largest tracks: GPUs by rank, and then hosts.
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
    /// Each step's number and start time.
    pub steps: Vec<(u32, f64)>,
    /// Each range's name, start time and end time.
    pub ranges: Vec<(String, f64, f64)>,
    /// The times of the OOMs.
    pub failures: Vec<f64>,
    pub layer_seconds: Vec<f64>,
    /// The stacked chart: each call site's name, and its bytes at each of `layer_seconds`.
    pub layers: Vec<(String, Vec<u64>)>,
    pub flame_at_peak: Vec<FlameBox>,
    pub flame_at_end: Vec<FlameBox>,
    pub segments: Vec<SegmentMap>,
    pub functions: Vec<FunctionRow>,
}

#[derive(Serialize)]
pub struct FlameBox {
    pub name: String,
    /// An index into the same list.
    pub parent: Option<usize>,
    pub bytes: u64,
    /// The frame is in the user's own code.
    pub is_users: bool,
}

#[derive(Serialize)]
pub struct SegmentMap {
    pub stream: u64,
    /// Each block's size and, unless it is free, its call site.
    pub blocks: Vec<(u64, Option<String>)>,
}

/// A function or a named range.
#[derive(Clone, Serialize)]
pub struct FunctionRow {
    pub name: String,
    /// The time spent, which for a function is an estimate.
    pub seconds: f64,
    pub calls: Option<u64>,
    pub allocated_bytes: u64,
    pub freed_bytes: u64,
    pub peak_bytes: u64,
}

impl PlotData {
    pub fn of(path: Option<&Path>, ledger: &Ledger) -> Self {
        let mut data = Self::default();
        data.add(path, ledger, false);
        data.finish();
        data
    }

    pub fn add(&mut self, path: Option<&Path>, ledger: &Ledger, is_brief: bool) {
        let (recording, first) = (self.summary.recordings.len(), self.summary.processes.len());
        self.summary.add(
            path,
            ledger,
            Detail { timeline_points: Some(TIMELINE_POINTS), ..Detail::default() },
        );
        for (process, summary) in
            ledger.processes().iter().zip(&mut self.summary.processes[first..])
        {
            for (index, view) in device_views(ledger, process).enumerate() {
                let points = summary.devices[index].timeline.take().unwrap_or_default();
                let (functions, peak) =
                    (function_rows(summary, view.name), summary.devices[index].peak());
                if let Some(peak) = peak.or(functions.iter().map(|it| it.peak_bytes).max()) {
                    self.tracks.push(track(&view, recording, peak, points, functions));
                }
            }
            if is_brief {
                summary.make_brief();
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
            self.tracks.iter().skip(MAX_TRACKS).filter(|it| it.device != DeviceName::Cpu).count();
        self.tracks.truncate(MAX_TRACKS);
    }

    /// Call this after the last [`Self::add`]. If there are GPU tracks, a host's track is kept only
    /// if a finding is about it.
    pub fn finish(&mut self) {
        self.summary.finish();
        let has_gpu = self.tracks.iter().any(|track| track.device != DeviceName::Cpu);
        let findings = &self.summary.findings;
        let has_finding = |track: &Track| {
            findings.iter().any(|it| it.device == track.device && it.pids.contains(&track.pid))
        };
        self.tracks
            .retain(|track| !has_gpu || track.device != DeviceName::Cpu || has_finding(track));
        self.tracks.sort_by_key(|track| (track.device == DeviceName::Cpu, track.rank));
    }

    /// The index of the track that the most severe finding is about, or else of the largest.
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

fn function_rows(process: &ProcessSummary, device: DeviceName) -> Vec<FunctionRow> {
    let function_row = |name: String, seconds, calls, memory: &AllocationStats| FunctionRow {
        name,
        seconds,
        calls,
        allocated_bytes: memory.allocated_bytes,
        freed_bytes: memory.freed_bytes,
        peak_bytes: memory.peak_bytes,
    };
    let ranges = process.ranges.iter().filter_map(|range| {
        let memory = &range.devices.iter().find(|it| it.device == device)?.memory;
        Some(function_row(range.name.clone(), range.seconds, Some(range.calls), memory))
    });
    let functions = process.functions.iter().filter(|it| it.device == device).map(|it| {
        let frame =
            Frame { function: it.function.clone(), file: it.file.clone(), ..Default::default() };
        function_row(frame.location(), it.busy_seconds, None, &it.memory)
    });
    let mut all: Vec<_> = ranges.chain(functions).collect();
    all.sort_by_key(|it| std::cmp::Reverse(it.peak_bytes));
    all.truncate(MAX_FUNCTIONS);
    all
}

fn track(
    view: &DeviceView,
    recording: usize,
    peak: u64,
    points: Vec<Point>,
    functions: Vec<FunctionRow>,
) -> Track {
    let (ledger, process) = (view.ledger, view.process);
    let sets = view.block_sets();
    let main = sets
        .iter()
        .filter(|set| set.is_allocated)
        .max_by_key(|it| it.attribution.entries().count());
    let steps =
        main.filter(|_| process.training.has_loop).map_or(&[][..], |set| set.attribution.steps());
    let steps = steps
        .iter()
        .filter(|step| step.first > 0)
        .step_by(steps.len().div_ceil(MAX_STEP_MARKS).max(1));
    let spans = process.training.spans.iter().map(|&(name, began, ended)| {
        (ledger.stacks.range_name(name).to_owned(), seconds(began), seconds(ended))
    });
    let oom_times = process
        .incidents
        .kept
        .iter()
        .filter(|it| it.request.device == view.device())
        .map(|it| it.request.time);
    let killed = process.oom_kill.filter(|_| view.name == DeviceName::Cpu).map(|it| it.0);
    let (layer_seconds, layers) = main.map(|set| layers(view, set)).unwrap_or_default();
    let process_name = process.identity.rank.map_or_else(
        || match process.id.pid() {
            _ if ledger.is_imported() && ledger.processes().len() == 1 => "Memory".into(),
            pid => format!("{} ({pid})", title(&process.command)),
        },
        |rank| format!("rank {rank}"),
    );
    Track {
        label: format!("{process_name} on {}", view.name),
        recording,
        pid: process.id.pid(),
        rank: process.identity.rank,
        device: view.name,
        capacity: view.capacity(),
        peak,
        points,
        steps: steps.map(|step| (step.first, seconds(step.began))).collect(),
        ranges: spans.collect(),
        failures: oom_times.chain(killed).map(seconds).collect(),
        layer_seconds,
        layers,
        flame_at_peak: flame(ledger, main.into_iter(), |stats| stats.at_peak),
        flame_at_end: flame(ledger, sets.iter(), |stats| stats.live),
        segments: segments(view),
        functions,
    }
}

fn site_name(ledger: &Ledger, site: Option<&AllocationSite>) -> String {
    match site {
        Some(site) if site.is_before_tracing => "allocated before tracing".into(),
        _ => site
            .and_then(|site| ledger.stacks.frame(site.frame?))
            .map_or("(no stack)".into(), |it| it.location()),
    }
}

fn layers(view: &DeviceView, set: &BlockSet) -> (Vec<f64>, Vec<(String, Vec<u64>)>) {
    let snapshots = set.attribution.site_timeline(view.ledger.end_of(view.process));
    let mut by_name: BTreeMap<String, Vec<u64>> = BTreeMap::new();
    for (index, snapshot) in snapshots.iter().enumerate() {
        for &(site, bytes) in &snapshot.sites {
            let name = site_name(view.ledger, set.attribution.site_by_index(site));
            let sum = &mut by_name.entry(name).or_insert_with(|| vec![0; snapshots.len()])[index];
            *sum = sum.saturating_add(bytes);
        }
    }
    let mut layers: Vec<_> = by_name.into_iter().collect();
    layers.sort_by_key(|(_, values)| std::cmp::Reverse(values.iter().max().copied()));
    layers.truncate(MAX_LAYERS);
    // The steadiest layers go at the bottom, so that the changing ones stand out.
    let variation = |values: &[u64]| {
        total(values.array_windows().map(|[a, b]| a.abs_diff(*b))) as f64
            / values.iter().max().map_or(1.0, |&it| it as f64)
    };
    layers.sort_by(|a, b| variation(&a.1).total_cmp(&variation(&b.1)));
    let shown = |index: usize| total(layers.iter().map(|layer| layer.1[index]));
    let rest: Vec<_> = snapshots
        .iter()
        .enumerate()
        .map(|(index, it)| it.total.saturating_sub(shown(index)))
        .collect();
    layers.extend(rest.iter().any(|&bytes| bytes > 0).then(|| ("other sites".into(), rest)));
    (snapshots.iter().map(|it| seconds(it.time)).collect(), layers)
}

/// A flame graph of the frames outside the framework, plus each stack's innermost Python frame.
fn flame<'a>(
    ledger: &Ledger,
    sets: impl Iterator<Item = &'a BlockSet<'a>>,
    measure: fn(&AttributionStats) -> u64,
) -> Vec<FlameBox> {
    let mut paths: BTreeMap<Vec<(String, bool)>, u64> = BTreeMap::new();
    for (key, stats) in sets.flat_map(|set| set.attribution.entries()) {
        let (&AttributionKey::Stack(stack), bytes @ 1..) = (key, measure(&stats)) else {
            continue;
        };
        let has_python = ledger.stacks.frames(stack).any(|frame| frame.is_python());
        let frames =
            ledger.stacks.frames(stack).filter(|frame| frame.is_python() == has_python).enumerate();
        let mut path: Vec<_> = frames
            .filter(|(depth, it)| it.origin() >= Origin::Package || *depth == 0 && has_python)
            .map(|(_, it)| (it.location(), it.origin() == Origin::User))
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
    let min_bytes = paths.values().next().map_or(0, |all| all / RESOLUTION);
    paths.retain(|_, bytes| *bytes >= min_bytes);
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

fn segments(view: &DeviceView) -> Vec<SegmentMap> {
    let pool = &view.account.pool;
    let block_table = pool
        .table
        .as_ref()
        .map(|it| it.1.clone())
        .or_else(|| view.process.probed_table(view.device()));
    let mut segments = block_table.unwrap_or_default().segments;
    segments.sort_by_key(|segment| std::cmp::Reverse(segment.size()));
    let min_size = segments.first().map_or(0, |largest| largest.size() / RESOLUTION);
    let draw = |segment: &Segment| {
        let mut blocks: Vec<(u64, Option<String>)> = Vec::new();
        for (address, block) in segment.placed_blocks() {
            let site = pool.tensors.site_of(address).map(|site| site_name(view.ledger, Some(site)));
            let label =
                (block.state != BlockState::Inactive).then(|| site.unwrap_or("live".into()));
            match blocks.last_mut() {
                Some((size, Some(known)))
                    if label.is_some() && *size < min_size && block.size < min_size =>
                {
                    *size += block.size;
                    if label.as_ref() != Some(known) {
                        *known = "several sites".into();
                    }
                }
                _ => blocks.push((block.size, label)),
            }
        }
        blocks.truncate(4 * RESOLUTION as usize);
        SegmentMap { stream: segment.stream, blocks }
    };
    segments.iter().take(MAX_SEGMENTS).map(draw).collect()
}
