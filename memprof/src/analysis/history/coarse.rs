//! A history from a ledger's own summary, for the times whose events cannot be played again.

use super::catalog::{Catalog, MAX_LAYERS, Site, Source, StackFrame, WholeStack};
use super::columns::signed;
use super::contents::Contents;
use super::holdings::Holdings;
use super::position::Turn;
use super::rows::{IS_MOMENT, Rows, State};
use crate::analysis::plot_data::{FlameBox, OTHER_SITES, Track};
use crate::analysis::units::nanos;
use crate::model::{Nanos, total};

/// The only moments are the peak and the end, for which `track` has flame graphs.
pub(super) fn contents(track: &Track) -> Contents {
    let names = track.layers.iter().map(|it| it.0.clone()).filter(|it| it != OTHER_SITES);
    let mut catalog = Catalog { layers: names.take(MAX_LAYERS).collect(), ..Catalog::default() };
    let (mut rows, mut holdings) = (Rows::default(), Holdings::default());
    write_rows(&mut rows, track, &catalog.layers, Nanos::MAX);
    let allocated = Vec::from_iter(rows.totals[0].values());
    let peak = allocated.iter().enumerate().rev().max_by_key(|it| it.1).map(|it| it.0);
    let end = allocated.len().checked_sub(1);
    let mut held = Vec::<(usize, i64)>::new();
    for (row, boxes) in [(peak, &track.flame_at_peak), (end, &track.flame_at_end)] {
        let Some(row) = row.filter(|&row| rows.flags[row] & IS_MOMENT == 0) else { continue };
        rows.flags[row] |= IS_MOMENT;
        held.drain(..).for_each(|(source, bytes)| holdings.sums.push(row, source, -bytes));
        for (source, bytes) in add_flame(&mut catalog, boxes) {
            held.push((holdings.sources.insert_full(source).0, bytes));
        }
        held.iter().for_each(|&(source, bytes)| holdings.sums.push(row, source, bytes));
    }
    let times = || track.points.iter().map(|it| nanos(it.seconds));
    Contents {
        rows,
        end: times().next_back().unwrap_or(0),
        turn: (!track.steps.is_empty()).then_some(Turn::Step),
        turn_starts: track.steps.iter().map(|&(number, start)| (number, nanos(start))).collect(),
        last_turn: u32::MAX,
        holdings,
        catalog,
        ..Contents::default()
    }
}

/// A row for each of the track's points before `end`, with the bytes of the sites in `layers`.
pub(super) fn write_rows(rows: &mut Rows, track: &Track, layers: &[String], end: Nanos) {
    let next_times = track.points.iter().skip(1).map(|it| it.seconds).chain([f64::MAX]);
    for (point, next) in track.points.iter().zip(next_times) {
        let totals = [point.allocated_bytes, point.reserved_bytes, point.used_bytes];
        // A point has its interval's highest values, and so must end before the exact rows begin.
        if totals == [None; 3] || nanos(next) > end {
            continue;
        }
        let step = track.steps.iter().take_while(|it| it.1 <= point.seconds).last();
        let mut state = State {
            time: nanos(point.seconds),
            turn: step.map_or(0, |it| it.0),
            totals,
            ..State::default()
        };
        if let Some(snapshot) = track.layer_seconds.partition_point(|&it| it < next).checked_sub(1)
        {
            for (name, bytes) in &track.layers {
                let layer = layers.iter().position(|it| it == name).unwrap_or(MAX_LAYERS);
                let bytes = bytes.get(snapshot).map_or(0, |&it| signed(it));
                state.layers[layer] = state.layers[layer].saturating_add(bytes);
            }
        }
        rows.push(&state, 0);
    }
}

/// Each box's own bytes, which are those that none of its callees has.
fn add_flame(catalog: &mut Catalog, boxes: &[FlameBox]) -> Vec<(Source, i64)> {
    let first_frame = catalog.frames.len();
    catalog.frames.extend(boxes.iter().map(|it| StackFrame {
        name: it.name.clone(),
        path: None,
        source: None,
        origin: if it.is_users { "user" } else { "package" },
    }));
    let mut held = Vec::new();
    for (index, flame_box) in boxes.iter().enumerate() {
        let callees = total(boxes.iter().filter(|it| it.parent == Some(index)).map(|it| it.bytes));
        let bytes @ 1.. = flame_box.bytes.saturating_sub(callees) else { continue };
        let callers =
            std::iter::successors(Some(index), |&it| boxes[it].parent.filter(|&up| up < it));
        // The root is no frame.
        let mut path: Vec<_> = callers.filter(|&it| it > 0).collect();
        let layer_of = |&it: &usize| catalog.layers.iter().position(|name| *name == boxes[it].name);
        let layer = path.iter().find_map(layer_of);
        let name = layer.map_or(&flame_box.name, |it| &catalog.layers[it]).clone();
        let site = catalog.sites.iter().position(|it| it.name == name).or_else(|| {
            let (source, caller, owner) = Default::default();
            catalog.sites.push(Site { name, source, caller, owner, is_allocated: true, layer });
            Some(catalog.sites.len() - 1)
        });
        path.reverse();
        let frames = path.into_iter().map(|it| first_frame + it).collect();
        catalog.stacks.push(WholeStack { frames, is_cut: false });
        let stack = Some(catalog.stacks.len() - 1);
        held.push((Source { site, stack, holder: None, is_allocated: true }, signed(bytes)));
    }
    held
}
