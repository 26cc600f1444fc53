use serde_json::{Value, json};

use super::*;
use crate::ledger::Attribution;
use crate::testing::NCCL;

fn snapshot(trace: &Trace, options: &Options) -> Value {
    let bytes = export(trace, Format::TorchSnapshot, options).unwrap();
    serde_pickle::from_slice(&bytes, serde_pickle::DeOptions::new()).unwrap()
}

#[test]
fn the_history_is_that_of_the_largest_process() {
    let snapshot = snapshot(&two_processes(), &ALL);
    let history = snapshot["device_traces"][0].as_array().unwrap();

    assert_eq!(
        history.iter().map(|it| json!([it["action"], it["addr"], it["size"]])).collect::<Value>(),
        json!([
            ["alloc", BASE, 4 * MIB],
            ["alloc", BASE + 4 * MIB, 8 * MIB],
            ["free_requested", BASE + 4 * MIB, 8 * MIB],
            ["free_completed", BASE + 4 * MIB, 8 * MIB],
            ["oom", 0, 16 * GIB],
        ])
    );
    assert_eq!(history[1]["time_us"], (STARTED + 2) * 1_000_000);
    assert_eq!(
        history[1]["frames"],
        json!([
            { "filename": "model.py", "line": 5, "name": "forward" },
            { "filename": "train.py", "line": 20, "name": "main" },
        ])
    );
}

#[test]
fn a_pid_selects_a_smaller_process() {
    assert_eq!(snapshot(&two_processes(), &only(200))["device_traces"][0][0]["size"], 2 * MIB);
}

#[test]
fn a_segment_lists_its_blocks_and_sums_only_the_active_ones() {
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    trace.spawn(1, "python").load_torch().on_stream(7).reserve(20 * MIB);
    trace.at(&[("a.py", 1, "f")]).alloc(6 * MIB);

    assert_eq!(
        snapshot(trace.block_table(), &ALL)["segments"],
        json!([{
            "device": 0, "address": BASE, "total_size": 20 * MIB, "allocated_size": 6 * MIB,
            "active_size": 6 * MIB, "requested_size": 6 * MIB, "stream": 7, "segment_type": "large",
            "segment_pool_id": [0, 0], "is_expandable": false, "frames": [],
            "blocks": [
                {
                    "address": BASE, "size": 6 * MIB, "requested_size": 6 * MIB,
                    "state": "active_allocated",
                    "frames": [{ "filename": "a.py", "line": 1, "name": "f" }],
                },
                {
                    "address": BASE + 6 * MIB, "size": 14 * MIB, "requested_size": 14 * MIB,
                    "state": "inactive", "frames": [],
                },
            ],
        }])
    );
}

#[test]
fn an_event_has_the_stream_of_the_segment_that_holds_it() {
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    trace.spawn(1, "python").load_torch();
    for stream in [7, 0, u64::MAX] {
        trace.on_stream(stream).reserve(2 * MIB);
        trace.alloc(MIB);
        trace.alloc(MIB);
    }
    let bytes = export(trace.block_table(), Format::TorchSnapshot, &ALL).unwrap();
    let snapshot = serde_pickle::value_from_slice(&bytes, <_>::default()).unwrap().to_string();
    let (_, history) = snapshot.split_once("device_traces").unwrap();
    let streams = history.split("\"stream\": ").skip(1).map(|it| it.split(',').next().unwrap());
    let expected = [7, 7, 0, 0, u64::MAX, u64::MAX].map(|it| it.to_string());
    assert_eq!(streams.take(6).collect::<Vec<_>>(), expected);
}

#[test]
fn a_frame_is_stored_once_however_many_blocks_and_events_have_it() {
    let frames: Vec<_> = (0..51).map(|line| ("model.py", line, "forward")).collect();
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    trace.spawn(1, "python").load_torch().at(&frames);
    for _ in 0..200 {
        trace.alloc(512);
    }
    let bytes = export(&trace, Format::TorchSnapshot, &ALL).unwrap();
    assert_eq!(bytes.windows(8).filter(|it| it == b"model.py").count(), 51);
    let last = &snapshot(&trace, &ALL)["segments"][199]["blocks"][0];
    assert_eq!(
        last["frames"][50],
        json!({ "filename": "model.py", "line": 50, "name": "forward" })
    );
}

#[test]
fn folded_blocks_are_one_labelled_segment_so_that_the_total_is_exact() {
    Attribution::set_max_live_blocks(16);
    let mut trace = Trace::new(Level::Tensor, 0, 0);
    trace.spawn(1, "python").load_torch().on(Device::Cpu).at(&[("a.py", 1, "f")]);
    for _ in 0..20 {
        trace.alloc(512);
    }
    let snapshot = snapshot(&trace, &ALL);
    let segments = snapshot["segments"].as_array().unwrap();

    let sizes = segments.iter().map(|it| it["allocated_size"].as_u64().unwrap());
    assert_eq!((segments.len(), sizes.sum::<u64>()), (13, 20 * 512));
    let frames = &segments[12]["blocks"][0]["frames"];
    assert_eq!([&frames[0]["name"], &frames[1]["name"]], ["8 folded blocks", "f"]);
}

#[test]
fn a_process_without_a_pool_is_pointed_to_pprof() {
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    trace.spawn(1, "app").load_cuda().driver_alloc(NCCL, MIB);
    let error = export(&trace, Format::TorchSnapshot, &ALL).unwrap_err();
    assert!(error.to_string().contains("--format pprof"), "{error}");
}

#[test]
fn blocks_and_their_history_have_the_requests_that_are_known() {
    let snapshot = snapshot(&job_with_requests(), &ALL);
    let history = snapshot["device_traces"][0].as_array().unwrap();
    let segments = snapshot["segments"].as_array().unwrap();
    let blocks = segments.iter().flat_map(|segment| segment["blocks"].as_array().unwrap());
    let live = blocks.filter(|block| block["state"] == "active_allocated");

    let sizes: Value = history.iter().map(|it| it["size"].clone()).collect();
    assert_eq!(sizes, json!([1000, 1024, 1024, 600, 600, 600]));
    assert_eq!([0, 2, 3, 5].map(|index| &history[index]["stream"]), [7, 0, 9, 9]);
    assert_eq!(Vec::from_iter(live.map(|it| &it["requested_size"])), [1000, 1024, 1024]);
    assert_eq!(
        snapshot["allocator_settings"],
        json!({ "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64" })
    );
}
