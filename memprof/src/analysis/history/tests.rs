use std::collections::BTreeMap;

use proptest::prelude::*;

use super::allowance::Allowance;
use super::columns::{Changes, Placements};
use super::contents::Contents;
use super::rows::{HAS_MAP, HOLDS, IS_MOMENT, IS_SPIKE, Totals};
use super::{Plan, Stretch, Survey, coarse, collect};
use crate::analysis::device_view::device_views;
use crate::analysis::whatif::play_events;
use crate::analysis::{Detail, PlotData, Summary};
use crate::ledger::Ledger;
use crate::model::{BlockState, Device, Event, Keys, Level, Nanos, WalkReason};
use crate::testing::heap::Walk;
use crate::testing::scenarios::{leaking_job, out_of_memory_job};
use crate::testing::{GIB, MIB, MILLISECOND, SECOND, Trace};

const WHOLE_RUN: Stretch = 0..=Nanos::MAX;

/// The trace's events, each at a time of its own, as a real job's are.
fn events(trace: &Trace) -> Vec<Event> {
    (0..).zip(trace.events()).map(|(index, it)| Event { time: it.time + index, ..it }).collect()
}

fn history(events: &[Event], stretch: Stretch, allowance: Allowance) -> Contents {
    let (mut ledger, mut survey) = (Ledger::default(), Survey::new(stretch));
    for event in events {
        ledger.apply(event);
        survey.observe(event, &ledger);
    }
    let track = PlotData::of(None, &ledger).tracks.remove(0);
    let view = device_views(&ledger, &ledger.processes()[0]).next().unwrap();
    let failures = view.process.incidents.kept.iter().map(|it| it.request.time).collect();
    let plan = Plan::new(&view, &survey, failures, Keys::Shown);
    collect(&play_events(events), &[(&track, &plan, allowance)]).unwrap().remove(0)
}

fn with_events(events: u64) -> Allowance {
    Allowance { events, refinement: -5, moments: 8, ..Allowance::of(1.0) }
}

/// What a report of the events up to a time says.
#[derive(Debug, PartialEq)]
struct Truth {
    totals: Totals,
    sites: BTreeMap<String, i64>,
    /// The live blocks and the segments, by address.
    map: Option<[BTreeMap<i64, i64>; 2]>,
}

fn truth(events: &[Event], time: Nanos) -> Truth {
    let ledger = Ledger::from_iter(events.iter().filter(|it| it.time <= time));
    let process = Summary::of(None, &ledger, Detail::default()).processes.remove(0);
    let sites = process.sites.iter().filter(|it| it.live_bytes > 0);
    let map = ledger.processes()[0].probed_table(Device::Gpu(0)).map(|table| {
        let live = table.blocks().filter(|it| it.2.state == BlockState::ActiveAllocated);
        let blocks = live.map(|(_, address, it)| (address as i64, it.size as i64)).collect();
        [blocks, table.segments.iter().map(|it| (it.address as i64, it.size() as i64)).collect()]
    });
    let gpu = &process.devices[0];
    Truth {
        totals: [gpu.allocated_bytes, gpu.reserved_bytes, gpu.used_bytes],
        sites: sites.map(|it| (it.frame.location(), it.live_bytes as i64)).collect(),
        map,
    }
}

/// Each row's time, flags and totals.
fn rows(contents: &Contents) -> Vec<(Nanos, u8, Totals)> {
    let rows = &contents.rows;
    let totals = rows.totals.each_ref().map(|it| Vec::from_iter(it.values()));
    let row = |(row, time): (usize, i64)| {
        (time as Nanos, rows.flags[row], totals.each_ref().map(|it| it[row].try_into().ok()))
    };
    rows.times.values().enumerate().map(row).collect()
}

fn sums<Key: Ord>(changes: &Changes, row: usize, key: impl Fn(usize) -> Key) -> BTreeMap<Key, i64> {
    let mut sums = BTreeMap::new();
    for (index, _) in changes.rows.values().enumerate().take_while(|it| it.1 <= row as i64) {
        *sums.entry(key(index)).or_default() += changes.bytes[index];
    }
    sums.retain(|_, bytes| *bytes != 0);
    sums
}

fn sites(contents: &Contents, row: usize) -> BTreeMap<String, i64> {
    let (held, sites) = (&contents.holdings, &contents.catalog.sites);
    let name = |index: usize| held.sources[held.sums.keys[index]].site.map(|it| &*sites[it].name);
    sums(&held.sums, row, |index| name(index).unwrap_or("other").into())
}

fn placed(placements: &Placements, row: usize) -> BTreeMap<i64, i64> {
    let addresses = Vec::from_iter(placements.addresses.values());
    sums(&placements.changes, row, |index| addresses[index])
}

/// Each action is a kind, a number that picks a size or a block, and the pause before it.
fn random_job(actions: &[(u8, u64, u32)]) -> Trace {
    let mut trace = Trace::new(Level::Tensor, 1, 80 * GIB);
    trace.spawn(1, "python").load_torch().at(&[("a.py", 99, "f")]).open_context();
    let mut live = vec![trace.alloc(MIB)];
    for &(kind, number, pause) in actions {
        trace.advance(1 << pause).at(&[("a.py", number as u32 % 12, "f"), ("b.py", 1, "main")]);
        match kind {
            0..=4 => live.push(trace.alloc((1 + number) * MIB)),
            5..=8 if !live.is_empty() => {
                _ = trace.free(live.swap_remove(number as usize % live.len()));
            }
            9 => _ = trace.empty_cache(),
            10 => _ = trace.optimizer_step(|_| {}),
            _ => _ = trace.sample(),
        }
    }
    trace.advance(SECOND).close();
    trace
}

proptest! {
    #![proptest_config(crate::seeded(24))]

    #[test]
    fn every_row_is_what_a_report_of_its_time_says(
        actions in prop::collection::vec((0..12_u8, 0..64_u64, 8..22_u32), 20..70),
        budget in 6..120_u64,
        changes in 0..400_usize,
        start in prop::option::of(0.3..0.9_f64),
    ) {
        let events = events(&random_job(&actions));
        let from = start.map_or(0, |share| events[(share * events.len() as f64) as usize].time + 1);
        let contents = history(&events, from..=Nanos::MAX, Allowance { changes, ..with_events(budget) });
        let rows = rows(&contents);
        let first = rows.iter().position(|it| it.2[0] > Some(0) || from > 0).unwrap();
        let changed = Vec::from_iter(events.iter().map(|it| it.time).filter(|&it| it > rows[first].0));
        let truths = Vec::from_iter(changed.iter().map(|&time| truth(&events, time)));

        for (row, &(time, flags, totals)) in rows.iter().enumerate().skip(first) {
            let truth = truth(&events, time);
            prop_assert_eq!(totals, truth.totals);
            let layers = sums(&contents.rows.layers, row, |_| ());
            prop_assert_eq!(layers.values().sum::<i64>(), truth.sites.values().sum::<i64>());
            if flags & IS_MOMENT != 0 {
                prop_assert_eq!(&sites(&contents, row), &truth.sites);
            }
            if flags & HAS_MAP != 0 {
                let held = &contents.holdings;
                prop_assert_eq!(Some([placed(&held.blocks, row), placed(&held.segments, row)]), truth.map);
            }
        }
        for (&time, truth) in changed.iter().zip(&truths) {
            let row = rows.partition_point(|it| it.0 <= time) - 1;
            let is_exact = contents.exact.iter().any(|it| (it.0..=it.1).contains(&time));
            prop_assert!(!is_exact || rows[row].1 & (IS_MOMENT | HOLDS) == IS_MOMENT | HOLDS);
            prop_assert!(rows[row].1 & HOLDS == 0 || rows[row].2 == truth.totals);
            // The rows of its interval, and the one before those, reach as low and as high.
            let start = rows.partition_point(|it| it.0 / contents.interval < time / contents.interval);
            let end = rows.partition_point(|it| it.0 / contents.interval <= time / contents.interval);
            for (index, &total) in truth.totals.iter().enumerate() {
                let near = || rows[start.saturating_sub(1)..end].iter().map(|it| it.2[index]);
                prop_assert!(near().min() <= Some(total) && Some(total) <= near().max());
            }
        }
    }
}

#[test]
fn a_long_run_has_every_event_of_its_peak_step_and_of_a_typical_one() {
    let events = events(&leaking_job());
    let contents = history(&events, WHOLE_RUN, with_events(30));
    let start = |step| contents.turn_starts.iter().find(|it| it.0 == step).unwrap().1;
    let is_whole =
        |step| contents.exact.iter().any(|it| it.0 <= start(step) && start(step + 1) <= it.1);
    let typical = contents.typical_turn.unwrap();

    assert!((16..=25).contains(&typical), "{typical}");
    assert!(is_whole(typical) && is_whole(40) && !is_whole(10));
    let peak = rows(&contents).into_iter().max_by_key(|it| it.2[0]).unwrap();
    assert_eq!(peak.2[0], Some(4 * GIB + 512 * MIB + 39 * 16 * MIB));
    assert_eq!(peak.1 & (IS_MOMENT | HAS_MAP), IS_MOMENT | HAS_MAP);
}

#[test]
fn an_oom_is_a_moment_with_what_was_live_then_and_not_the_peak_before_it() {
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(1, "python").load_torch().at(&[("a.py", 1, "f")]).alloc(990 * MIB);
    trace.advance(60 * SECOND).at(&[("a.py", 2, "f")]).temporary(2 * GIB);
    trace.advance(MILLISECOND).oom(7 * GIB + 512 * MIB).advance(60 * SECOND).close();
    let events = events(&trace);
    let failed = events.iter().rfind(|it| it.kind.is_out_of_memory()).unwrap().time;
    let contents = history(&events, WHOLE_RUN, with_events(0));
    let row = rows(&contents).iter().position(|it| it.0 == failed).unwrap();

    assert_eq!(rows(&contents)[row].2[0], Some(990 * MIB));
    assert_eq!(sites(&contents, row), BTreeMap::from([("a.py:1 in f".into(), 990 << 20)]));
}

#[test]
fn the_state_in_a_pause_is_a_moment_even_outside_the_windows() {
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(1, "python").load_torch().at(&[("a.py", 1, "f")]).alloc(GIB);
    for _ in 0..3 {
        trace.advance(100 * SECOND).at(&[("a.py", 2, "f")]).temporary(2 * GIB);
    }
    let contents = history(&events(&trace), WHOLE_RUN, with_events(0));
    let (_, flags, totals) = *rows(&contents).iter().rfind(|it| it.0 <= 250 * SECOND).unwrap();

    assert_eq!((flags & (IS_MOMENT | HOLDS), totals[0]), (IS_MOMENT | HOLDS, Some(GIB)));
}

#[test]
fn a_stretch_opens_with_what_was_there_and_ends_with_it() {
    let events = events(&out_of_memory_job());
    let contents = history(&events, 2500 * MILLISECOND..=3500 * MILLISECOND, with_events(100));
    let rows = rows(&contents);

    assert_eq!((rows[0].0, rows[0].2[0]), (2500 * MILLISECOND, Some(3 * GIB)));
    assert_eq!(rows[rows.len() - 1].2[0], Some(5 * GIB));
    assert_eq!(contents.exact, [(2500 * MILLISECOND, 3500 * MILLISECOND)]);

    let quiet = history(&events, 2500 * MILLISECOND..=2600 * MILLISECOND, with_events(100));
    assert_eq!(quiet.exact, [(2500 * MILLISECOND, 2600 * MILLISECOND)]);
    assert_eq!(sites(&quiet, 0)["train.py:20 in main"], 2 << 30);
}

#[test]
fn a_loop_with_no_optimizer_has_one_pass_for_each_call_of_its_model() {
    let call = ("/venv/site-packages/torch/nn/modules/module.py", 1750, "_call_impl");
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(1, "python").load_torch();
    for layer in (1..=3).cycle().take(3 * 5) {
        let frames = [("model.py", 8, "forward"), call, ("serve.py", 5, "main")];
        trace.advance(SECOND).at(&frames).in_module(layer).temporary(MIB);
    }
    let contents = history(&events(&trace), WHOLE_RUN, with_events(100));

    assert_eq!(Vec::from_iter(contents.turn_starts.iter().map(|it| it.0)), [1, 2, 3, 4, 5]);
}

#[test]
fn a_peak_between_two_polls_is_a_spike() {
    let mut trace = Trace::new(Level::Counters, 1, 8 * GIB);
    trace.spawn(1, "python").load_torch().alloc(GIB);
    trace.poll().advance(SECOND).temporary(2 * GIB).poll();
    let rows = rows(&history(&events(&trace), WHOLE_RUN, with_events(100)));
    let spike = rows.iter().position(|it| it.1 & IS_SPIKE != 0).unwrap();

    assert_eq!([rows[spike].2[0], rows[spike + 1].2[0]], [Some(3 * GIB), Some(GIB)]);
    assert_eq!(rows[spike].0, rows[spike + 1].0);
}

#[test]
fn a_block_is_named_by_a_walk_that_saw_one_of_its_stack_and_size() {
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(1, "python").load_torch().at(&[("a.py", 1, "f")]);
    let seen = trace.alloc(8 * MIB);
    let walk = Walk::new(trace.advance(SECOND), WalkReason::Loop);
    walk.holder("history[*]", &[(seen, 8 * MIB)]).add_to(&mut trace);
    trace.advance(SECOND).alloc(8 * MIB);
    trace.alloc(2 * MIB);
    trace.at(&[("a.py", 2, "f")]).alloc(8 * MIB);
    let contents = history(&trace.events(), WHOLE_RUN, with_events(100));
    let held = &contents.holdings;
    let holder = |index: usize| held.sources[held.sums.keys[index]].holder;

    assert_eq!(contents.catalog.holders, ["history[*]"]);
    assert_eq!(
        Vec::from_iter(sums(&held.sums, usize::MAX / 4, holder)),
        [(None, 10 << 20), (Some(0), 16 << 20)]
    );
}

#[test]
fn the_sites_past_the_limit_keep_their_bytes() {
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(1, "python").load_torch();
    for line in 1..=4 {
        trace.at(&[("a.py", line, "f")]).alloc(u64::from(line) * MIB);
    }
    let contents = history(&events(&trace), WHOLE_RUN, Allowance { sites: 1, ..with_events(100) });
    let expected = [("a.py:4 in f".into(), 4 << 20), ("other".into(), 6 << 20)];

    assert_eq!(sites(&contents, rows(&contents).len() - 1), BTreeMap::from(expected));
}

#[test]
fn a_ledger_alone_gives_its_peak_and_its_end() {
    let track = PlotData::of(None, &leaking_job().ledger()).tracks.remove(0);
    let contents = coarse::contents(&track);
    let moments = rows(&contents).into_iter().enumerate().filter(|it| it.1.1 & IS_MOMENT != 0);
    let leaked = moments.map(|(row, _)| sites(&contents, row)["train.py:31 in main"] >> 20);

    assert_eq!(Vec::from_iter(leaked), [39 * 16, 40 * 16]);
}

#[test]
fn the_main_track_gets_half_and_what_small_tracks_leave() {
    let events = |counts: &[u64]| {
        Vec::from_iter(Allowance::divide(counts, Some(0), 1.0).iter().map(|it| it.events))
    };

    assert_eq!(events(&[1 << 30; 4]), [150_000, 50_000, 50_000, 50_000]);
    assert_eq!(events(&[1 << 30, 1000, 1000]), [298_000, 1000, 1000]);
    assert_eq!(events(&[1000, 1 << 30]), [1000, 299_000]);
}
