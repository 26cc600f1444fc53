use std::io::Write as _;

use ::parquet::file::reader::SerializedFileReader;
use ::parquet::record::Field;
use serde_json::{Value, json};

use super::*;
use crate::model::{DriverChange, EventKind};
use crate::testing::NCCL;

/// Each row as an object, without its nulls.
fn rows(trace: &Trace, options: &Options) -> Vec<Value> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&export(trace, Format::Parquet, options).unwrap()).unwrap();
    let cell = |(name, field): (&String, &Field)| match field {
        Field::Null => None,
        Field::Long(number) => Some((name.clone(), json!(number))),
        Field::Str(text) => Some((name.clone(), json!(text))),
        other => panic!("{name} has the unexpected type of {other:?}"),
    };
    let rows = SerializedFileReader::new(file).unwrap().into_iter();
    rows.map(|row| row.unwrap().get_column_iter().filter_map(cell).collect()).collect()
}

#[test]
fn every_event_of_a_process_is_a_row_in_order() {
    let rows = rows(&two_processes(), &only(100));
    let events: Vec<_> = rows.iter().map(|row| row["event"].as_str().unwrap()).collect();
    assert_eq!(
        events.join(" "),
        "process driver_alloc call alloc range_enter driver_alloc call alloc free range_exit \
         sample call out_of_memory"
    );
}

#[test]
fn an_allocation_has_its_site_its_totals_and_its_job() {
    assert_eq!(
        rows(&two_processes(), &only(100))[7],
        json!({
            "timestamp_ns": (STARTED + 2) * SECOND, "time_ns": 2 * SECOND, "hostname": "node-1",
            "job": "job-7", "rank": 3, "pid": 100, "thread": 100, "after_end": 0,
            "event": "alloc", "device": "gpu:0", "address": BASE + 4 * MIB, "size": 8 * MIB,
            "allocated_bytes": 12 * MIB, "reserved_bytes": 12 * MIB,
            "file": "model.py", "line": 5, "function": "forward",
        })
    );
}

#[test]
fn a_free_gets_the_size_and_device_of_the_allocation_in_its_own_layer() {
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    let address = trace.spawn(1, "app").load_cuda().driver_alloc(NCCL, 64 * MIB);
    let device = Device::Gpu(0);
    trace
        .event(EventKind::Alloc { device, address, size: MIB, totals: None })
        .event(EventKind::Driver(DriverChange::Created { device, handle: address, size: 2 * MIB }))
        .driver_free(address)
        .event(EventKind::Free { device, address, size: 0, totals: None })
        .event(EventKind::Driver(DriverChange::Released { handle: address }));

    let rows = rows(&trace, &ALL);
    let frees = rows[rows.len() - 3..].iter();
    assert_eq!(
        frees.map(|row| json!([row["event"], row["device"], row["size"]])).collect::<Value>(),
        json!([
            ["driver_free", "gpu:0", 64 * MIB],
            ["free", "gpu:0", MIB],
            ["release", "gpu:0", 2 * MIB]
        ])
    );
}

#[test]
fn released_columns_keep_their_positions() {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&export(&two_processes(), Format::Parquet, &only(100)).unwrap()).unwrap();
    let row = SerializedFileReader::new(file).unwrap().into_iter().next().unwrap().unwrap();
    let names: Vec<_> = row.get_column_iter().map(|(name, _)| name.as_str()).collect();
    assert_eq!(
        names[..21].join(" "),
        "timestamp_ns time_ns pid rank thread after_end address size allocated_bytes reserved_bytes \
         used_bytes status latency_ns line hostname job event device name file function"
    );
}

#[test]
fn requests_are_columns_and_the_allocators_setup_is_rows() {
    let rows = rows(&job_with_requests(), &ALL);
    let columns = ["event", "name", "size", "requested_size", "stream"];
    let rows = rows.iter().skip_while(|row| row["event"] != "torch_version");
    assert_eq!(
        rows.map(|row| json!(columns.map(|name| &row[name]))).collect::<Value>(),
        json!([
            ["torch_version", "2.6.0", null, null, null],
            ["allocator_settings", "", null, null, null],
            ["alloc", null, 1024, 1000, 7],
            ["alloc", null, 1024, null, null],
            ["alloc", null, 1024, 1024, 0],
            ["alloc", null, 1024, 600, 9],
            ["free", null, 1024, null, null],
            ["empty_cache", null, null, null, null],
            ["set_allocator_settings", "max_split_size_mb:64", null, null, null],
            ["memory_limit", null, GIB / 2, null, null],
            ["memory_limit", null, null, null, null],
        ])
    );
}
