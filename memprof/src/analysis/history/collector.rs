//! The second pass: follows a ledger, and keeps the states that a track's plan asks for.

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::allowance::Allowance;
use super::catalog::Catalog;
use super::coarse;
use super::contents::Contents;
use super::holdings::HoldingsWriter;
use super::plan::Plan;
use super::position::Position;
use super::rows::{HAS_MAP, HOLDS, IS_MOMENT, RowWriter, State, Totals};
use super::windows::Window;
use crate::analysis::device_name::DeviceName;
use crate::analysis::device_view::{Reading, device_views};
use crate::analysis::plot_data::Track;
use crate::analysis::whatif::Play;
use crate::ledger::{BlockKind, Ledger, Process, TimeSeries};
use crate::model::{Event, EventKind, Nanos, ProcessId};

/// The contents of each track's history, in the same order.
pub(in crate::analysis) fn collect(
    play: &Play,
    tracks: &[(&Track, &Plan, Allowance)],
) -> Result<Vec<Contents>> {
    let mut collectors: Vec<_> =
        tracks.iter().map(|&(track, plan, it)| Collector::new(track, plan, it)).collect();
    let mut processes = FxHashMap::<ProcessId, (Position, Vec<usize>)>::default();
    for (index, (_, plan, _)) in tracks.iter().enumerate() {
        processes.entry(plan.process).or_default().1.push(index);
    }
    let mut ledger = Ledger::default();
    play(&mut |event| match processes.get_mut(&event.process) {
        Some((at, own)) => {
            let counts = at.advance(event);
            own.iter().for_each(|&index| collectors[index].before(&ledger, *at, counts));
            ledger.apply(event);
            own.iter().for_each(|&index| collectors[index].after(&mut ledger, event, *at, counts));
        }
        None if event.process == ProcessId::NODE => ledger.apply(event),
        None => {}
    })?;
    Ok(collectors.into_iter().map(|it| it.finish(&ledger)).collect())
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Before,
    Inside,
    After,
}

struct Collector<'a> {
    track: &'a Track,
    plan: &'a Plan,
    catalog: Catalog,
    progress: Progress,
    state: State,
    /// The totals as the ledger's series have them, without those that are known to be zero.
    tracked: Totals,
    rows: RowWriter,
    /// The current state is a kept moment.
    is_kept: bool,
    holdings: HoldingsWriter,
    /// The windows and the moments that are still to come, last first.
    windows: Vec<Window>,
    moments: Vec<u64>,
    /// The state before a pause of this length is worth a moment.
    min_pause: Nanos,
    /// How many changes the moments outside the windows may still take, by source and by block, and
    /// what each moment adds to that.
    credits: [usize; 2],
    income: usize,
    /// The times that each window covers. The last one's end is open while `is_in_window`.
    exact: Vec<(Nanos, Nanos)>,
    is_in_window: bool,
    turns: Vec<(u32, Nanos)>,
}

impl<'a> Collector<'a> {
    fn new(track: &'a Track, plan: &'a Plan, allowance: Allowance) -> Self {
        let (mut windows, (mut moments, interval)) =
            (plan.windows(&allowance), plan.moments(&allowance));
        windows.reverse();
        moments.reverse();
        let mut catalog = plan.catalog.clone();
        catalog.truncate(allowance.sites);
        // An event can place a block and a segment, and each window starts with a whole map.
        let map_room = 2 * allowance.events as usize + 2 * allowance.changes;
        Self {
            track,
            plan,
            catalog,
            progress: Progress::Before,
            state: State::default(),
            tracked: Totals::default(),
            rows: RowWriter::new(plan.interval_log2(&allowance)),
            is_kept: false,
            holdings: HoldingsWriter::new(plan.has_reserved.then_some(map_room)),
            windows,
            income: allowance.changes / (2 * moments.len() + 1),
            moments,
            min_pause: interval / 2,
            credits: [0; 2],
            exact: Vec::new(),
            is_in_window: false,
            turns: plan.turns.clone(),
        }
    }

    /// Keeps the state that the event at `at` is about to end, if it is worth a moment.
    #[inline]
    fn before(&mut self, ledger: &Ledger, at: Position, counts: bool) {
        if self.progress == Progress::Before && at.time >= *self.plan.stretch.start() {
            self.enter(ledger, at.time);
        }
        if self.progress == Progress::Inside && at.time > *self.plan.stretch.end() {
            self.leave(ledger);
        }
        if self.progress != Progress::Inside || !counts {
            return;
        }
        if self.is_in_window && self.windows.pop_if(|it| it.end <= at.ordinal).is_some() {
            self.end_window(at.time.saturating_sub(1));
        }
        if !self.is_in_window && self.windows.last().is_some_and(|it| it.start <= at.ordinal) {
            self.keep(ledger, true);
            self.exact.push((self.state.time, Nanos::MAX));
            self.is_in_window = true;
        } else if at.time - self.state.time >= self.min_pause {
            self.keep(ledger, false);
        }
    }

    #[inline]
    fn after(&mut self, ledger: &mut Ledger, event: &Event, at: Position, counts: bool) {
        if self.progress == Progress::After {
            return;
        }
        let has_moved = counts && self.follow_blocks(ledger);
        let Some(process) = ledger.process(self.plan.process) else { return };
        let turn = self.plan.turn.map_or(0, |it| it.of(process));
        if std::mem::replace(&mut self.state.turn, turn) != turn && self.is_in_window {
            self.turns.push((turn, at.time));
        }
        if !counts {
            return;
        }
        let series = self.series(process);
        let tracked = series.map(|it| it?.current());
        let is_ordinary = matches!(event.kind, EventKind::Alloc { .. } | EventKind::Free { .. });
        if !is_ordinary || tracked[1] != self.tracked[1] {
            self.holdings.forget_segments();
        }
        let is_failure = !is_ordinary && self.plan.failures.contains(&event.time);
        let mut spike = None;
        if !is_ordinary || !has_moved {
            let highest = series
                .map(|it| it.filter(|it| it.last_set() == Some(event.time))?.highest_at_last_set());
            spike = Some([0, 1, 2].map(|index| highest[index].max(tracked[index]))).filter(|it| {
                (0..3).any(|index| it[index] > tracked[index].max(self.tracked[index]))
            });
        }
        if has_moved || is_failure || spike.is_some() || tracked != self.tracked {
            self.tracked = tracked;
            self.state.time = at.time;
            self.state.totals = self.with_zeros(ledger, process);
            self.is_kept = false;
            if self.progress == Progress::Inside {
                self.set_row(spike);
            }
        }
        let is_planned = self.moments.pop_if(|it| *it <= at.ordinal).is_some();
        let is_needed = self.is_in_window || is_failure || self.plan.is_anchor(at);
        if self.progress == Progress::Inside && (is_needed || is_planned) {
            self.keep(ledger, is_needed);
        }
    }

    /// Returns whether any block came or went.
    #[inline]
    fn follow_blocks(&mut self, ledger: &mut Ledger) -> bool {
        let (Some(device), mut has_moved) = (self.plan.device, false) else { return false };
        ledger.drain_changes(self.plan.process, device, |kind, change| {
            let Some(source) = self.plan.index.source(kind, change.stack, change.size) else {
                return;
            };
            let source = self.catalog.listed(source);
            let bytes = self.holdings.apply(source, change, kind == BlockKind::Tensor);
            if let Some(layer) = self.catalog.layer_of(source) {
                self.state.layers[layer] = self.state.layers[layer].wrapping_add(bytes);
            }
            has_moved = true;
        });
        has_moved
    }

    #[inline]
    fn series<'b>(&self, process: &'b Process) -> [Option<&'b TimeSeries>; 3] {
        let account = self.plan.device.and_then(|it| process.accounts().get(&it));
        let used = match self.plan.name {
            DeviceName::Gpu(gpu) => process.usage.gpus.get(&gpu),
            DeviceName::UnknownGpu => None,
            DeviceName::Cpu => Some(&process.usage.resident),
        };
        [
            account.zip(self.plan.allocated).map(|(account, select)| select(account)),
            account.filter(|_| self.plan.has_reserved).map(|it| &it.pool.reserved),
            used,
        ]
    }

    /// Before a pool's first event, a report may know that it is empty.
    fn with_zeros(&self, ledger: &Ledger, process: &Process) -> Totals {
        let mut totals = self.tracked;
        if totals[0].is_none()
            && let Some(view) = device_views(ledger, process).find(|it| it.name == self.plan.name)
        {
            let allocated = view.allocated_bytes();
            for (total, reading) in totals.iter_mut().zip([&allocated, &view.reserved(&allocated)])
            {
                *total = total.or(matches!(reading, Reading::Zero).then_some(0));
            }
        }
        totals
    }

    fn set_row(&mut self, spike: Option<Totals>) {
        if self.rows.current().is_none() && self.plan.is_resumed {
            coarse::write_rows(
                &mut self.rows.rows,
                self.track,
                &self.catalog.layers,
                self.state.time,
            );
        }
        if let Some(totals) = spike {
            self.rows.set(State { totals, is_spike: true, ..self.state });
        }
        self.rows.set(self.state);
    }

    /// Makes the current state a moment, if it `is_needed` or the credit covers it.
    fn keep(&mut self, ledger: &Ledger, is_needed: bool) {
        if self.is_kept && !is_needed || self.rows.current().is_none() {
            return;
        }
        self.is_kept = true;
        let mut can_afford = |which: usize, cost: &dyn Fn() -> usize| {
            is_needed || {
                self.credits[which] += self.income;
                let left = self.credits[which].checked_sub(cost());
                left.map(|left| self.credits[which] = left).is_some()
            }
        };
        if !can_afford(0, &|| self.holdings.sums_cost()) {
            return;
        }
        let wants_map = can_afford(1, &|| self.holdings.map_cost());
        let row = self.rows.keep(IS_MOMENT);
        self.holdings.write_sums(row);
        if wants_map
            && let Some((process, device)) = ledger.process(self.plan.process).zip(self.plan.device)
            && self.holdings.write_map(row, process, device)
        {
            self.rows.keep(HAS_MAP);
        }
    }

    /// A stretch opens with what was there before its first event, which comes at `time`.
    fn enter(&mut self, ledger: &Ledger, time: Nanos) {
        self.progress = Progress::Inside;
        self.state.time = time.saturating_sub(1).min(*self.plan.stretch.start());
        if self.state.totals != Totals::default() {
            self.rows.set(self.state);
            self.keep(ledger, true);
        }
    }

    fn leave(&mut self, ledger: &Ledger) {
        self.keep(ledger, true);
        if self.rows.current().is_some() {
            self.rows.keep(HOLDS);
        }
        self.progress = Progress::After;
    }

    fn end_window(&mut self, time: Nanos) {
        self.is_in_window = false;
        self.exact.last_mut().into_iter().for_each(|it| it.1 = time);
    }

    fn finish(mut self, ledger: &Ledger) -> Contents {
        let plan = self.plan;
        if self.progress == Progress::Before && plan.end >= *plan.stretch.start() {
            self.enter(ledger, Nanos::MAX);
        }
        if self.progress == Progress::Inside {
            self.leave(ledger);
        }
        let end = plan.end.min(*plan.stretch.end()).max(self.state.time);
        if self.is_in_window {
            self.end_window(end);
        } else if plan.event_count() == 0 {
            self.exact.push((self.state.time, end));
        }
        self.turns.sort_unstable();
        self.turns.dedup();
        Contents {
            rows: self.rows.rows,
            end,
            exact: self.exact,
            interval: 1 << self.rows.interval_log2,
            turn: plan.turn,
            turn_starts: self.turns,
            typical_turn: plan.typical_turn,
            last_turn: plan.last_turn,
            holdings: self.holdings.written,
            catalog: self.catalog,
            shapes: plan.shapes.clone(),
            special_segments: plan.special_segments.clone(),
        }
    }
}
