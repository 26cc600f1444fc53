use std::time::Duration;

use serde_json::{Value, json};

use super::*;

/// The given columns of each row on GPU 0, joined by commas.
fn gpu_rows(trace: &Trace, options: &Options, columns: &[&str]) -> Vec<String> {
    let bytes = export(trace, Format::Csv, options).unwrap();
    let mut reader = csv::Reader::from_reader(&bytes[..]);
    let rows = reader.deserialize::<std::collections::HashMap<String, String>>();
    rows.map(Result::unwrap)
        .filter(|row| row["device"] == "gpu:0")
        .map(|row| columns.iter().map(|&name| &*row[name]).collect::<Vec<_>>().join(","))
        .collect()
}

#[test]
fn csv_headers_are_stable() {
    let header = |table| {
        let bytes = export(&two_processes(), Format::Csv, &Options { table, ..ALL }).unwrap();
        String::from_utf8(bytes).unwrap().lines().next().unwrap().to_owned()
    };
    assert_eq!(
        [Table::Samples, Table::Functions, Table::Sites].map(header),
        [
            "seconds,timestamp,pid,device,allocated_bytes,peak_allocated_bytes,reserved_bytes,used_bytes",
            "pid,device,kind,name,file,calls,seconds,allocations,allocated_bytes,freed_bytes,peak_bytes,live_bytes",
            "pid,device,file,line,function,source,allocations,peak_bytes,bytes_at_peak,live_bytes",
        ]
    );
}

#[test]
fn csv_samples_keep_a_spike_and_leave_an_unknown_value_empty() {
    let columns =
        ["seconds", "allocated_bytes", "peak_allocated_bytes", "reserved_bytes", "used_bytes"];
    assert_eq!(
        gpu_rows(&two_processes(), &only(100), &columns),
        [
            "1.0,4194304,4194304,4194304,",
            "2.05,4194304,12582912,12582912,",
            "3.0,4194304,4194304,12582912,327155712",
            "4.0,4194304,4194304,12582912,327155712",
        ]
    );
}

#[test]
fn a_long_interval_gives_one_sample_per_process() {
    let options = Options { interval: Some(Duration::from_secs(60)), ..ALL };
    assert_eq!(
        gpu_rows(&two_processes(), &options, &["pid", "timestamp", "peak_allocated_bytes"]),
        ["100,1700000004.0,12582912", "200,1700000003.0,2097152"]
    );
}

#[test]
fn csv_functions_include_their_callees_and_ranges_have_calls() {
    let options = Options { table: Table::Functions, ..only(100) };
    let columns =
        ["kind", "name", "calls", "allocations", "freed_bytes", "peak_bytes", "live_bytes"];
    assert_eq!(
        gpu_rows(&two_processes(), &options, &columns),
        [
            "function,main,,2,8388608,12582912,4194304",
            "function,forward,,1,8388608,8388608,0",
            "range,step,1,1,8388608,8388608,0",
        ]
    );
}

#[test]
fn csv_sites_give_each_line_its_bytes_at_the_peak_and_at_the_end() {
    let options = Options { table: Table::Sites, ..only(100) };
    assert_eq!(
        gpu_rows(&two_processes(), &options, &["file", "line", "bytes_at_peak", "live_bytes"]),
        ["train.py,10,4194304,4194304", "model.py,5,8388608,0"]
    );
}

#[test]
fn a_name_that_is_a_spreadsheet_formula_is_escaped_in_csv_only() {
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    trace.spawn(1, "python").load_torch().at(&[("=1+1.py", 1, " @sum")]).alloc(MIB);

    let options = Options { table: Table::Sites, ..ALL };
    assert_eq!(gpu_rows(&trace, &options, &["file", "function"]), ["'=1+1.py,' @sum"]);
    let json: Value = serde_json::from_slice(&export(&trace, Format::Json, &ALL).unwrap()).unwrap();
    assert_eq!(json["sites"][0]["file"], "=1+1.py");
}

#[test]
fn csv_escapes_the_characters_that_would_drive_a_terminal() {
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    trace.spawn(1, "python").load_torch();
    trace.at(&[("\x1b[2J\u{9b}.py", 1, "é\r\n\0\u{202e}")]).alloc(MIB);

    for (table, name) in [(Table::Sites, "function"), (Table::Functions, "name")] {
        assert_eq!(
            gpu_rows(&trace, &Options { table, ..ALL }, &["file", name]),
            [r"\u{1b}[2J\u{9b}.py,é\r\n\u{0}\u{202e}"]
        );
    }
}

#[test]
fn json_holds_all_three_tables() {
    let bytes = export(&two_processes(), Format::Json, &only(200)).unwrap();
    let document: Value = serde_json::from_slice(&bytes).unwrap();

    assert_eq!(document["schema_version"], 1);
    assert_eq!(
        document["samples"][0],
        json!({
            "seconds": 3.0, "timestamp": 1_700_000_003.0, "pid": 200, "device": "gpu:0",
            "allocated_bytes": 2 * MIB, "peak_allocated_bytes": 2 * MIB,
            "reserved_bytes": 2 * MIB, "used_bytes": 302 * MIB,
        })
    );
    assert_eq!(
        document["functions"],
        json!([{
            "pid": 200, "device": "gpu:0", "kind": "function", "name": "main", "file": "eval.py",
            "calls": null, "seconds": 0.0, "allocations": 1, "allocated_bytes": 2 * MIB,
            "freed_bytes": 0, "peak_bytes": 2 * MIB, "live_bytes": 2 * MIB,
        }])
    );
    assert_eq!(
        document["sites"],
        json!([{
            "pid": 200, "device": "gpu:0", "file": "eval.py", "line": 3, "function": "main",
            "source": null, "allocations": 1, "peak_bytes": 2 * MIB, "bytes_at_peak": 2 * MIB,
            "live_bytes": 2 * MIB,
        }])
    );
}

#[test]
fn json_with_no_matching_process_is_still_valid() {
    let bytes = export(&two_processes(), Format::Json, &only(999)).unwrap();
    assert_eq!(
        serde_json::from_slice::<Value>(&bytes).unwrap(),
        json!({ "schema_version": 1, "functions": [], "sites": [], "samples": [] })
    );
}
