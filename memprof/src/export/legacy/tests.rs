use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::analysis::{DeviceName, DeviceTotals};
use crate::model::{Alert, AlertKind, Fact, Level};
use crate::testing::scenarios::{PID, out_of_memory_job};
use crate::testing::{GIB, MIB, SECOND, Trace};

/// Ticks at 1 GiB, at 3 GiB with a warning, and at 1 GiB again.
fn telemetry(is_sampled: bool) -> Telemetry {
    let mut telemetry = Telemetry::new(7, Duration::from_secs(1), is_sampled);
    let mut tick = |trace: &mut Trace| {
        let ledger = trace.advance(SECOND).sample().ledger();
        telemetry.tick(&DeviceTotals::new(&ledger, Some(DeviceName::Gpu(0)), true));
        trace.advance(SECOND);
    };
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(7, "python train.py").load_torch().alloc(GIB);
    tick(&mut trace);
    let activations = trace.alloc(2 * GIB);
    tick(trace.node_event(Fact::Alert(Alert {
        kind: AlertKind::Threshold,
        gpu: Some(0),
        pid: Some(7),
        bytes: 3 * GIB,
        limit: Some(2 * GIB),
        reclaimable: None,
    })));
    tick(trace.free(activations));
    telemetry.stop();
    telemetry
}

#[test]
fn events_report_each_change_peak_and_alert() {
    let mut csv = Vec::new();
    write_events(&telemetry(false).events, false, &mut csv).unwrap();
    let rows = csv::Reader::from_reader(&csv[..]).into_records().map(Result::unwrap);
    let mib = |text: &str| text.parse::<i64>().unwrap() / MIB as i64;
    let rows: Vec<_> =
        rows.map(|it| format!("{} {} {}", &it[2], mib(&it[8]), mib(&it[12]))).collect();

    assert!(csv.starts_with(b"schema_version,timestamp_ns,event_type,collector,"));
    assert_eq!(
        rows,
        [
            "start 1024 0",
            "peak 1024 0",
            "peak 3072 2048",
            "allocation 3072 2048",
            "warning 3072 0",
            "deallocation 1024 -2048",
            "stop 1024 0",
        ]
    );
}

#[test]
fn the_tensorflow_summary_is_in_mib() {
    let mut text = Vec::new();
    write_tensorflow(&telemetry(true), Some(2 * GIB), false, &mut text).unwrap();
    let summary: Value = serde_json::from_slice(&text).unwrap();

    assert_eq!(summary["memory_usage"], json!([1024.0, 3072.0, 1024.0]));
    assert_eq!(summary["peak_memory"], 3072.0);
    let [alert] = &summary["alerts"].as_array().unwrap()[..] else { panic!("{summary}") };
    assert_eq!([&alert["memory_mb"], &alert["threshold_mb"]], [3072.0, 2048.0]);
}

#[test]
fn an_oom_bundle_ends_in_the_failed_request() {
    let trace = out_of_memory_job();
    let (ledger, summary) = (trace.ledger(), trace.summary());
    let [(_, events), (_, metadata), (_, environment)] =
        failure_files(&ledger, &ledger.processes()[0], summary.findings.first());

    assert_eq!(events[FAILURE_EVENTS]["event_type"], "error");
    assert_eq!(events[FAILURE_EVENTS]["memory_allocated"], 7 * GIB);
    assert_eq!(metadata["exception_message"], "Out of memory. Tried to allocate 1.0 GiB.");
    assert_eq!(metadata["context"], "train.py:22 in main");
    assert_eq!(environment["pid"], PID);
    assert_eq!(environment["system"]["detected_backend"], "cuda");
}

#[test]
fn versions_print_as_the_older_tool_printed_them() {
    let torch = FrameworkVersion { version: "2.5.1".into(), build: "CUDA 12.4".into() };
    let versions =
        InstalledVersions { python: Some("3.12.1".into()), torch: Some(torch), tensorflow: None };
    assert_eq!(
        versions.to_string(),
        "Python Version: 3.12.1\nPyTorch Version: 2.5.1 (CUDA 12.4 build)\nTensorFlow Version: not installed\n"
    );
    assert_eq!(InstalledVersions::default().to_string(), "Python Version: not found\n");
}
