use proptest::prelude::*;
use serde_json::{Value as Json, json};

use super::contents;
use super::entry::Action;
use super::objects::{Id, Objects, Value};
use super::rewind::Rewinder;
use super::unpickler::{self, Folder};
use crate::import::testing::{
    MIB, assert_refused, damaged, findings, real_file, report, totals, try_report,
};
use crate::model::AllocatorSettings;

fn pickled(value: &Json) -> Vec<u8> {
    serde_pickle::to_vec(value, serde_pickle::SerOptions::new()).unwrap()
}

/// One large segment at 1 GiB, whose blocks have these sizes in MiB. A negative one is free.
fn snapshot(blocks: &[i64], history: &[Json]) -> Json {
    let block = |&size: &i64| {
        let state = if size > 0 { "active_allocated" } else { "inactive" };
        json!({"size": size.unsigned_abs() * MIB, "requested_size": size.unsigned_abs() * MIB, "state": state})
    };
    let total: u64 = blocks.iter().map(|it| it.unsigned_abs() * MIB).sum();
    let blocks: Vec<_> = blocks.iter().map(block).collect();
    let segment = json!({"device": 0, "address": 1 << 30, "total_size": total, "blocks": blocks});
    json!({"segments": [segment], "device_traces": [history]})
}

fn entry(action: &str, offset: u64, size: u64) -> Json {
    json!({"action": action, "addr": (1024 + offset) * MIB, "size": size * MIB})
}

#[test]
fn older_pytorchs_snapshots_give_its_own_counters_and_the_leak() {
    for (name, has_times) in
        [("snapshot-2.1.2.pickle.gz", false), ("snapshot-2.6.0.pickle.gz", true)]
    {
        let report = report(real_file(name));
        assert_eq!(
            totals(&report),
            [249_092_096, 387_694_080, 402_653_184, 402_653_184].map(Some),
            "{name}"
        );
        assert_eq!(findings(&report), [("leak_suspected", Some(20))]);
        let evidence = &report.findings[0].evidence;
        assert_eq!(evidence["step_unit"], "step");
        assert_eq!(evidence["bytes_per_minute"].is_number(), has_times);
        let backward =
            report.processes[0].sites.iter().find(|it| it.frame.line == Some(21)).unwrap();
        assert!(
            backward.allocations > 8 * 10,
            "the engine's blocks belong to the call of backward()"
        );
    }
}

#[test]
fn a_ring_that_starts_anywhere_has_the_blocks_of_the_whole_history() {
    let mut contents = contents::read(&real_file("snapshot-2.6.0.pickle.gz")[..]).unwrap();
    let (device, settings) = (contents.devices.remove(0), AllocatorSettings::default());
    let rewinder = Rewinder { device: &device, streams: &[0], settings: &settings };
    let mut whole = contents.folded.entries.clone();
    assert!(rewinder.run(&mut whole).unwrap().initial.table().segments.is_empty());

    for start in 1..whole.len() {
        let mut ring = contents.folded.entries[start..].to_vec();
        assert!(!rewinder.run(&mut ring).unwrap().ends_early);
        for (ours, known) in ring.iter().zip(&whole[start..]) {
            let slack = if ours.action == Action::Alloc { 0 } else { MIB };
            assert!(
                known.block_size.wrapping_sub(ours.block_size) <= slack,
                "from {start}: {ours:?}"
            );
        }
    }
}

#[test]
fn an_older_blocks_size_is_learnt_from_where_its_neighbor_lands() {
    let history = [entry("alloc", 5, 3), entry("free_completed", 0, 4)];
    let report = report(pickled(&snapshot(&[-5, 3, -12], &history)));
    assert_eq!(totals(&report), [3, 8, 20, 20].map(|it| Some(it * MIB)));
}

#[test]
fn what_another_thread_did_after_the_history_was_copied_still_counts() {
    let history = [entry("alloc", 0, 4), entry("alloc", 4, 4), entry("free_completed", 4, 4)];
    let report = report(pickled(&snapshot(&[4, -2, 6, -8], &history)));
    assert_eq!(totals(&report), [10, 10, 20, 20].map(|it| Some(it * MIB)));
    assert_eq!(report.recordings[0].imported_from.as_deref(), Some("a PyTorch snapshot"));
}

#[test]
fn an_oom_is_judged_by_what_was_free() {
    for (size, free, cause) in
        [(600, 10, "oversized_request"), (40, 10, "live_tensors"), (40, 900, "memory_limit")]
    {
        let oom = json!({"action": "oom", "size": size * MIB, "device_free": free * MIB});
        let report = report(pickled(&snapshot(&[500], &[oom])));
        assert_eq!(report.findings[0].cause_name(), Some(cause));
    }
}

#[test]
fn a_site_on_windows_is_the_users_line_too() {
    let frame = |file, line| json!({"filename": file, "line": line, "name": "f"});
    let mut snapshot = snapshot(&[4], &[]);
    snapshot["segments"][0]["blocks"][0]["frames"] = json!([
        frame(r"D:\v\Lib\site-packages\torch\functional.py", 373),
        frame(r"D:\a\model.py", 5)
    ]);
    assert_eq!(
        report(pickled(&snapshot)).processes[0].sites[0].frame.location(),
        "model.py:5 in f"
    );
}

#[test]
fn the_segments_alone_are_a_snapshot() {
    let report = report(pickled(&snapshot(&[4, -16], &[])["segments"]));
    assert_eq!(totals(&report), [4, 4, 20, 20].map(|it| Some(it * MIB)));
    assert!(report.findings.is_empty() && !report.recordings[0].has_history);
}

#[test]
fn what_is_no_snapshot_is_refused_with_its_cause() {
    let mut short = snapshot(&[4], &[]);
    short["segments"][0]["total_size"] = json!(5 * MIB);
    let whole = pickled(&snapshot(&[4], &[]));
    for (bytes, cause) in [
        (b"\x80\x02cos\nsystem\nX\x02\0\0\0id\x85R.".to_vec(), "would load `os.system`"),
        (b"\x80\x04\x8c\x05numpy\x8c\x05\x1bd\ntp\x93.".into(), r"would load `numpy.\u{1b}d\ntp`"),
        (b"\x80\x04]\x94h\0a.".into(), "contains itself"),
        (b"\x80\x04h\x07.".into(), "is damaged"),
        (pickled(&json!({"weights": [1, 2]})), "has no `segments`"),
        (pickled(&json!({"segments": [], "device_traces": [[]]})), "the snapshot is empty"),
        (pickled(&short), "do not add up"),
        (pickled(&snapshot(&[4], &[json!({"action": "alloc", "size": 1})])), "no valid `addr`"),
        ([&whole[..], &whole].concat(), "several pickles"),
    ] {
        assert_refused(bytes, cause);
    }
}

struct Plain;

impl Folder for Plain {
    fn dict(&mut self, _: &[[Value; 2]], _: &Objects) -> anyhow::Result<Option<Id>> {
        Ok(None)
    }

    fn list(&mut self, _: &[Value]) -> anyhow::Result<Option<Id>> {
        Ok(None)
    }

    fn append(&mut self, items: &mut Vec<Value>, item: Value) -> anyhow::Result<()> {
        items.push(item);
        Ok(())
    }
}

fn is_same(objects: &Objects, value: Value, json: &Json) -> bool {
    match json {
        Json::Number(number) => number.as_i64().map_or(Value::Other, Value::Integer) == value,
        Json::Bool(flag) => Value::Integer((*flag).into()) == value,
        Json::Null => value == Value::Other,
        Json::String(text) => objects.text(value).as_ref() == Some(text),
        Json::Array(items) => objects.sequence(value).is_some_and(|ours| {
            ours.len() == items.len()
                && ours.iter().zip(items).all(|(&a, b)| is_same(objects, a, b))
        }),
        Json::Object(fields) => {
            fields.iter().all(|(key, it)| is_same(objects, objects.field(value, key), it))
        }
    }
}

fn plain_data() -> impl Strategy<Value = Json> {
    let number = (any::<i64>(), 0..64).prop_map(|(number, shift)| Json::from(number >> shift));
    let leaf = prop_oneof![
        number,
        ".{0,9}".prop_map(Json::from),
        any::<Option<bool>>().prop_map(Json::from),
        Just(json!(0.5))
    ];
    leaf.prop_recursive(4, 64, 8, |inner| {
        let dict = prop::collection::btree_map("[a-z]{1,3}", inner.clone(), 0..8);
        prop_oneof![
            prop::collection::vec(inner, 0..8).prop_map(Json::from),
            dict.prop_map(Json::from_iter)
        ]
    })
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn the_unpickler_reads_what_another_library_has_written(data in plain_data()) {
        let mut objects = Objects::default();
        let root = unpickler::load(&pickled(&data)[..], &mut objects, &mut Plain).unwrap();
        prop_assert!(is_same(&objects, root, &data));
    }

    #[test]
    fn a_cut_snapshot_says_so(length in 2..20_000_usize) {
        assert_refused(&real_file("snapshot-2.6.0.pickle.gz")[..length], "cut off");
    }

    #[test]
    fn a_damaged_snapshot_is_refused_or_adds_up(bytes in damaged(real_file("snapshot-2.6.0.pickle.gz"))) {
        if let Ok(report) = try_report(bytes) {
            let [allocated, _, reserved, _] = totals(&report);
            prop_assert!(allocated <= reserved);
        }
    }
}
