//! The data of the plots, which both the dashboard and the image files draw.

mod flame;
mod segment_map;
mod site_name;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

pub(super) use self::flame::FlameBox;
use self::flame::flame;
pub(super) use self::segment_map::SegmentMap;
use self::segment_map::segments;
pub(super) use self::site_name::site_name;
use super::attribution::AllocationStats;
use super::clock;
use super::detail::Detail;
use super::device_name::DeviceName;
use super::device_view::{BlockSet, DeviceView, device_views};
use super::devices::{Point, summarize_devices};
use super::findings::Finding;
use super::process_summary::ProcessSummary;
use super::summary::Summary;
use super::units::seconds;
use crate::ledger::{Ledger, Process};
use crate::model::{ExitStatus, Frame, Nanos, title, total};

const TIMELINE_POINTS: usize = 600;
const MAX_TRACKS: usize = 32;
const MAX_LAYERS: usize = 9;
const MAX_FUNCTIONS: usize = 16;
const MAX_STEP_MARKS: usize = 200;
const MAX_ABNORMAL_EXITS: usize = 8;
pub(super) const OTHER_SITES: &str = "other sites";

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
        self.add_some(path, ledger, is_brief, |_| true);
    }

    /// The summary has all processes, and only some get tracks.
    pub(super) fn add_some(
        &mut self,
        path: Option<&Path>,
        ledger: &Ledger,
        is_brief: bool,
        is_plotted: impl Fn(&Process) -> bool,
    ) {
        let (recording, first) = (self.summary.recordings.len(), self.summary.processes.len());
        self.summary.add(path, ledger, Detail::default());
        self.summary.recordings[recording].notes.extend(abnormal_exits(ledger));
        // Timelines are made for one process at a time, since most of many will be dropped.
        let with_timeline = Detail { timeline_points: Some(TIMELINE_POINTS), ..Detail::default() };
        for (process, summary) in
            ledger.processes().iter().zip(&mut self.summary.processes[first..])
        {
            let devices = summarize_devices(ledger, process, with_timeline);
            for (view, mut device) in
                device_views(ledger, process).zip(devices).filter(|_| is_plotted(process))
            {
                let points = device.timeline.take().unwrap_or_default();
                let (functions, peak) = (function_rows(summary, view.name), device.peak());
                if let Some(peak) = peak.or(functions.iter().map(|it| it.peak_bytes).max()) {
                    self.tracks.push(track(&view, recording, peak, points, functions));
                }
            }
            if is_brief {
                summary.make_brief();
            }
            self.omitted_tracks += keep_largest(&mut self.tracks);
        }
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
        self.tracks
            .sort_by_key(|track| (track.device == DeviceName::Cpu, track.rank, track.device));
    }

    /// Where each recording starts on the time axis.
    pub(crate) fn offsets(&self) -> Vec<Nanos> {
        let starts =
            self.summary.recordings.iter().map(|it| it.started_at.as_ref().map(|_| it.started));
        clock::offsets(&Vec::from_iter(starts))
    }

    /// The index of the track that the most severe finding is about, or else of the largest.
    pub fn main_track(&self) -> Option<usize> {
        let is_worst = |track| self.summary.findings.first().is_some_and(|it| is_about(it, track));
        (0..self.tracks.len()).max_by_key(|&index| {
            let track = &self.tracks[index];
            (is_worst(track), track.device != DeviceName::Cpu, !track.layers.is_empty(), track.peak)
        })
    }
}

pub(crate) fn is_about(finding: &Finding, track: &Track) -> bool {
    (finding.recording, finding.pid, finding.device) == (track.recording, track.pid, track.device)
}

/// Returns how many tracks of GPUs were dropped.
fn keep_largest(tracks: &mut Vec<Track>) -> usize {
    // GPUs come first, then hosts with tensors, then other hosts.
    let order = |track: &Track| {
        let is_host = track.device == DeviceName::Cpu;
        (!is_host, is_host && !track.layers.is_empty(), track.peak)
    };
    tracks.sort_by_key(|track| std::cmp::Reverse(order(track)));
    let dropped = tracks.drain(MAX_TRACKS.min(tracks.len())..);
    dropped.filter(|track| track.device != DeviceName::Cpu).count()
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
            pid if ledger.is_imported() && (pid == 0 || ledger.processes().len() == 1) => {
                "Memory".into()
            }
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
    layers.extend(rest.iter().any(|&bytes| bytes > 0).then(|| (OTHER_SITES.into(), rest)));
    (snapshots.iter().map(|it| seconds(it.time)).collect(), layers)
}

fn abnormal_exits(ledger: &Ledger) -> impl Iterator<Item = String> {
    let sentences = ledger.processes().iter().filter_map(|process| {
        let status = process.exit_status().filter(|&status| status != ExitStatus::Code(0))?;
        Some(format!("Process {} ({}) {status}.", process.id.pid(), title(&process.command)))
    });
    sentences.take(MAX_ABNORMAL_EXITS)
}
