//! What the second pass needs to know of a track, taken from the first one's ledger and survey.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::allowance::Allowance;
use super::catalog::{Catalog, Index, catalog};
use super::position::{Position, Stretch, Turn};
use super::sightings::Shape;
use super::survey::{MIN_INTERVAL_LOG2, Peak, ProcessSurvey, Survey};
use super::windows::{self, Focus, Window};
use crate::analysis::device_name::DeviceName;
use crate::analysis::device_view::{DeviceView, Reading};
use crate::ledger::{Account, TimeSeries};
use crate::model::{Device, Keys, Nanos, ProcessId};

/// Without an optimizer, this many passes make a loop.
const MIN_PASSES: u32 = 3;
/// The typical step is the one of median length among this many in the middle of the run.
const TYPICAL_CANDIDATES: usize = 9;
const MAX_TURNS_KEPT: usize = 512;

/// Picks one of an account's series.
type Selector = fn(&Account) -> &TimeSeries;

pub(in crate::analysis) struct Plan {
    pub(super) process: ProcessId,
    pub(super) name: DeviceName,
    /// `None` for a GPU that the process was only sampled on.
    pub(super) device: Option<Device>,
    pub(super) allocated: Option<Selector>,
    pub(super) has_reserved: bool,
    pub(super) stretch: Stretch,
    /// The trace begins with a checkpoint.
    pub(super) is_resumed: bool,
    pub(super) end: Nanos,
    pub(super) turn: Option<Turn>,
    /// Some of the turns' numbers and starts, evenly spread.
    pub(super) turns: Vec<(u32, Nanos)>,
    pub(super) typical_turn: Option<u32>,
    pub(super) last_turn: u32,
    pub(super) failures: Vec<Nanos>,
    pub(super) catalog: Catalog,
    pub(super) index: Index,
    pub(super) shapes: BTreeMap<String, Vec<Shape>>,
    /// The stream of each segment that is not the default stream's, and whether its pool is private.
    pub(super) special_segments: Vec<(u64, String, bool)>,
    events: Window,
    foci: Vec<Focus>,
    peaks: Vec<Peak>,
    interval_log2: u32,
}

impl Plan {
    /// `failures` are the times of the device's OOMs.
    pub fn new(view: &DeviceView, survey: &Survey, failures: Vec<Nanos>, keys: Keys) -> Self {
        let (process, nothing) = (view.process, ProcessSurvey::default());
        let seen = survey.processes.get(&process.id).unwrap_or(&nothing);
        let device = Some(view.device()).filter(|it| {
            process.accounts().get(it).is_some_and(|it| std::ptr::eq(it, view.account))
        });
        let allocated = view.allocated_bytes();
        let selectors: [Selector; 3] =
            [|it| &it.pool.allocated.bytes, |it| &it.driver.bytes, |it| &it.stream_ordered.bytes];
        let is_tracked = |select: &Selector| {
            allocated.series().is_some_and(|it| std::ptr::eq(it, select(view.account)))
        };
        let training = &process.training;
        let (turn, starts) = match training.step {
            _ if !training.has_loop => (None, &[][..]),
            ..=1 if Turn::Pass.of(process) >= MIN_PASSES => {
                (Some(Turn::Pass), &seen.passes.starts[..])
            }
            _ => (Some(Turn::Step), &seen.steps.starts[..]),
        };
        let peaks = device.and_then(|it| seen.peaks.get(&it)).unwrap_or(&seen.activity).points();
        let events = seen.before + 1..seen.last + 1;
        let failure = failures.iter().filter(|it| survey.stretch.contains(it)).max();
        let typical = typical_turn(starts);
        let anchors = [
            failure.and_then(|&time| seen.failure_at(time)).map(|it| it.ordinal),
            highest(peaks).map(|it| it.at.ordinal),
            typical.map(|(_, start)| start.ordinal + 1),
        ];
        let anchors = anchors.into_iter().flatten().filter(|it| events.contains(it));
        let sightings = device.and_then(|it| seen.sightings.get(&it));
        let (catalog, index) = catalog(view, sightings, keys);
        let segments = view.account.pool.table.iter().flat_map(|it| &it.1.segments);
        let special = segments.filter(|it| it.stream != 0 || it.private_pool.is_some());
        let last_step = process.last_step().filter(|_| matches!(turn, Some(Turn::Step)));
        let every = starts.len().div_ceil(MAX_TURNS_KEPT).max(1);
        Self {
            process: process.id,
            name: view.name,
            device,
            allocated: selectors.into_iter().find(is_tracked),
            has_reserved: matches!(view.reserved(&allocated), Reading::Tracked(_)),
            stretch: survey.stretch.clone(),
            is_resumed: view.ledger.resumed.is_some(),
            end: view.ledger.end_of(process),
            turn,
            turns: starts.iter().step_by(every).map(|&(number, at)| (number, at.time)).collect(),
            typical_turn: typical.map(|it| it.0),
            last_turn: last_step.unwrap_or(u32::MAX),
            failures,
            catalog,
            index,
            shapes: sightings.map(|it| it.shapes(keys)).unwrap_or_default(),
            special_segments: special
                .map(|it| (it.address, format!("{:x}", it.stream), it.private_pool.is_some()))
                .collect(),
            foci: anchors.map(|anchor| focus(anchor, starts, &events)).collect(),
            events,
            peaks: peaks.to_vec(),
            interval_log2: MIN_INTERVAL_LOG2 + seen.activity.level(),
        }
    }

    /// The events of the process in the stretch, on any device.
    pub fn event_count(&self) -> u64 {
        self.events.end - self.events.start
    }

    pub(super) fn windows(&self, allowance: &Allowance) -> Vec<Window> {
        windows::choose(self.events.clone(), &self.foci, allowance.events)
    }

    pub(super) fn interval_log2(&self, allowance: &Allowance) -> u32 {
        self.interval_log2.saturating_add_signed(-allowance.refinement).min(Nanos::BITS - 1)
    }

    /// The ordinals of the peaks of some intervals, in order, and the length of those intervals.
    pub(super) fn moments(&self, allowance: &Allowance) -> (Vec<u64>, Nanos) {
        let merged = self.peaks.len().div_ceil(allowance.moments).max(1);
        let peaks = self.peaks.chunks(merged).filter_map(highest);
        let interval = (1_u64 << self.interval_log2).saturating_mul(merged as u64);
        (peaks.map(|it| it.at.ordinal).collect(), interval)
    }

    /// Whether the holdings after this event must be kept, whatever they cost.
    pub(super) fn is_anchor(&self, at: Position) -> bool {
        self.foci.iter().any(|it| it.anchor == at.ordinal)
    }
}

/// The first of the highest.
fn highest(peaks: &[Peak]) -> Option<&Peak> {
    peaks.iter().min_by_key(|it| Reverse(it.bytes))
}

/// The step around `anchor`, with the event that ends it, which may be the next one's first.
fn focus(anchor: u64, starts: &[(u32, Position)], events: &Window) -> Focus {
    let next = starts.partition_point(|it| it.1.ordinal < anchor);
    let start = starts[..next].last().map_or(events.start, |it| it.1.ordinal.max(events.start));
    Focus { step: start..starts.get(next).map_or(events.end, |it| it.1.ordinal + 1), anchor }
}

fn typical_turn(starts: &[(u32, Position)]) -> Option<(u32, Position)> {
    // The first turn makes the optimizer's state.
    let whole = starts.get(1..)?;
    let first = whole.len().saturating_sub(TYPICAL_CANDIDATES + 1) / 2;
    let mut middle: Vec<_> = whole[first..].array_windows().take(TYPICAL_CANDIDATES).collect();
    middle.sort_by_key(|[start, end]| end.1.time - start.1.time);
    middle.get(middle.len().saturating_sub(1) / 2).map(|[start, _]| *start)
}
