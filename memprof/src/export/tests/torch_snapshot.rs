use serde_json::{Value, json};

use super::*;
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
fn a_process_without_a_pool_is_pointed_to_pprof() {
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    trace.spawn(1, "app").load_cuda().driver_alloc(NCCL, MIB);
    let error = export(&trace, Format::TorchSnapshot, &ALL).unwrap_err();
    assert!(error.to_string().contains("--format pprof"), "{error}");
}
