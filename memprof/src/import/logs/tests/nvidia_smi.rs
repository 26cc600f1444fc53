use proptest::prelude::*;

use crate::analysis::Report;
use crate::import::testing::{MIB, assert_refused, damaged, findings, report, try_report};

const APPS: &str = "timestamp, gpu_uuid, pid, process_name, used_gpu_memory [MiB]
2026/03/01 10:00:00.100, GPU-a, 11, /usr/bin/python, 1000 MiB
2026/03/01 10:00:00.101, GPU-b, 11, /usr/bin/python, 400 MiB
2026/03/01 10:00:00.102, GPU-b, 12, chrome --features=A,B, 90 MiB
2026/03/01 10:00:01.100, GPU-a, 11, /usr/bin/python, 1200 MiB
2026/03/01 10:00:01.102, GPU-b, 13, [Not Found], [N/A]
";

/// Each process's PID and, on each of its GPUs, its used MiB at the peak and at the end.
fn usage(report: &Report) -> Vec<(u32, String, Option<u64>, Option<u64>)> {
    let mib = |bytes: Option<u64>| Some(bytes? / MIB);
    let all = report.main_devices();
    all.map(|(process, it)| {
        (process.pid, it.device.to_string(), mib(it.peak_used_bytes), mib(it.used_bytes))
    })
    .collect()
}

/// Each GPU's or, if the log has none, each process's.
fn peaks(log: &str) -> Vec<u64> {
    let report = report(log);
    let of_gpus = Vec::from_iter(
        report.recordings[0].devices.iter().filter_map(|it| Some(it.peak_used_bytes? / MIB)),
    );
    if of_gpus.is_empty() {
        usage(&report).into_iter().filter_map(|it| it.2).collect()
    } else {
        of_gpus
    }
}

#[test]
fn processes_come_and_go_on_several_gpus() {
    let report = report(APPS);
    let row = |pid, gpu: &str, peak, end| (pid, gpu.to_owned(), peak, end);
    let expected = [
        row(11, "gpu:0", Some(1200), Some(1200)),
        row(11, "gpu:1", Some(400), Some(0)),
        row(12, "gpu:1", Some(90), Some(90)),
        row(13, "gpu:1", None, None),
    ];
    assert_eq!(usage(&report), expected);
    assert_eq!(
        Vec::from_iter(report.processes.iter().map(|it| it.end_seconds)),
        [None, Some(1.0), None]
    );
}

#[test]
fn both_queries_in_one_log_are_joined_by_uuid() {
    let gpus = "timestamp, index, uuid, memory.used [MiB], memory.total [MiB]
2026/03/01 10:00:00.000, 0, GPU-b, 500 MiB, 8000 MiB\n2026/03/01 10:00:00.001, 1, GPU-a, 1010 MiB, 8000 MiB\n";
    let report = report(format!("{gpus}{APPS}"));
    assert_eq!(usage(&report)[1], (11, "gpu:1".into(), Some(1200), Some(1200)));
    assert_eq!(report.recordings[0].devices[1].total_bytes, Some(8000 * MIB));
}

#[test]
fn without_a_gpus_id_a_processs_rows_are_added_up() {
    let log = "pid, used_gpu_memory [MiB]\n5, 100 MiB\n5, 30 MiB\n".repeat(3);
    assert_eq!(peaks(&log), [130]);
    assert_eq!(peaks("pid, used_gpu_memory [MiB]\n5, 100 MiB\n5, 130 MiB\n5, 90 MiB\n"), [130]);
}

#[test]
fn a_rise_is_growth_and_a_plateau_is_not() {
    let log = |used: fn(u64) -> u64| {
        let row =
            |it| format!("2026/03/01 10:{:02}:{:02}.000, {}, 24576\n", it / 60, it % 60, used(it));
        format!(
            "timestamp, memory.used [MiB], memory.total [MiB]\n{}",
            String::from_iter((0..600).map(row))
        )
    };
    let rising = report(log(|second| 5000 + second / 10 * 20));
    assert_eq!(findings(&rising), [("high_memory_growth", None)]);
    let rate = rising.findings[0].evidence["bytes_per_minute"].as_u64().unwrap();
    assert!(rate.abs_diff(120 * MIB) < 3 * MIB, "{rate}");
    assert_eq!(findings(&report(log(|second| second.min(30) * 500))), []);
    let then_idle =
        report(log(|second| if (50..400).contains(&second) { 4000 + second * 20 } else { 1 }));
    assert_eq!(findings(&then_idle), [("high_memory_growth", None)]);
    assert_eq!(then_idle.processes[0].end_seconds, Some(400.0));
    assert_eq!(findings(&report(log(|_| 24400))), [("high_memory_pressure", None)]);
}

#[test]
fn gpus_with_no_id_are_told_apart_or_refused() {
    let rows = |row: fn(u64) -> String| String::from_iter((0..12).map(row));
    let timed =
        rows(|it| format!("2026/03/01 10:00:0{}.00{}, {}\n", it / 3, it % 3, it % 3 * 100 + it));
    assert_eq!(peaks(&format!("timestamp, memory.used [MiB]\n{timed}")), [9, 110, 211]);
    assert_eq!(peaks(&"memory.used [MiB]\n10 MiB\n900 MiB\n".repeat(3)), [10, 900]);
    assert_eq!(
        peaks(&format!("count, memory.used\n{}", rows(|it| format!("2, {it}\n")))),
        [10, 11]
    );

    let plain = report(format!("memory.used [MiB]\n{}", rows(|it| format!("{it}\n"))));
    assert!(plain.recordings[0].notes[0].contains("taken for samples of one GPU"));
    assert_refused(
        format!("memory.used\n{}", rows(|it| format!("{}\n", it % 2 * 900))),
        "several GPUs",
    );
    assert_refused("name, memory.used\nA, 1\nB, 1\n", "several GPUs");
}

#[test]
fn slow_rows_are_still_one_round() {
    for gap in [0.001, 0.06, 0.25] {
        let row = |it: u32| {
            format!(
                "{}, {}, 100\n",
                1.7e9 + f64::from(it / 4) + f64::from(it % 4) * gap,
                1 + it % 4
            )
        };
        let log = format!("timestamp, pid, used_memory\n{}", String::from_iter((0..80).map(row)));
        assert_eq!(peaks(&log), [100; 4], "{gap}");
    }
}

#[test]
fn a_stray_line_or_a_restart_spoils_nothing_else() {
    let header = "index, memory.used [MiB], memory.total [MiB]\n";
    assert_eq!(peaks(&format!("{header}0, 5, 9\n1e-4, 0.3, 7\n0, 6{header}0, 7, 9\n")), [7]);
}

#[test]
fn a_shell_loop_may_write_its_own_times() {
    for times in [["1762903990", "1762904051"], ["2026-03-01T10:00:00Z", "2026-03-01T10:01:01Z"]] {
        let report = report(format!("timestamp,memory.used\n{},1\n{},594\n", times[0], times[1]));
        assert_eq!(report.recordings[0].duration_seconds, 61.0);
    }
}

#[test]
fn half_a_last_row_is_left_out_and_other_lines_are_counted() {
    let log = "index, memory.used [MiB]\n0, 1200 MiB\nSun Mar  1 10:00:00 UTC 2026\n0, 1300 MiB\n";
    for end in ["", "0", "0, 14", "0, 1400 M"] {
        let report = report(format!("{log}{end}"));
        assert_eq!(usage(&report)[0].3, Some(1300), "{end}");
        assert!(report.recordings[0].notes[0].contains("line 3"));
    }
}

#[test]
fn what_cannot_be_read_is_refused_with_its_fix() {
    for (log, cause) in [
        ("2026/03/01 10:00:00.100, 0, 35 %, 1000 MiB\n", "Drop `noheader`"),
        ("0, 35, 1000\n1, 0, 3\n", "Drop `noheader`"),
        ("1000\n1002\n", "Drop `noheader`"),
        ("index, utilization.gpu [%]\n0, 3 %\n", "without the column memory.used"),
        ("| NVIDIA-SMI 595.45.04    Driver Version: 595.45.04 |\n", "--query-gpu="),
        ("memory.free [MiB]\n5 MiB\n", "memory.free alone"),
        ("process_name, used_gpu_memory [MiB]\npython, 5 MiB\n", "no column pid"),
        ("pid, used_gpu_memory [MiB]\n4, [N/A]\n", "no row with a figure"),
        ("timestamp, memory.used\n00:01.5, 5\n", "line 2: '00:01.5' is not a timestamp"),
        ("host, index, memory.used\na, 0, 5\nb, 0, 9\n", "line 3: its rows are from several nodes"),
        ("0: index, memory.used\n0: 0, 5\n1: 0, 9\n", "several nodes"),
        ("index;memory.used\n0;1.024\n", "thousands separators"),
    ] {
        assert_refused(log, cause);
    }
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn any_columns_in_any_order_give_the_same_peaks(
        rounds in prop::collection::vec([0..80_000_u64, 0..80_000, 0..80_000], 1..12),
        others in prop::sample::subsequence(vec![2, 3, 4, 5, 6], 0..=5),
        id in 7..10_usize,
        order in Just(Vec::from_iter(0..10)).prop_shuffle(),
        delimiter in prop::sample::select(&[", ", ",", ";", "\t"][..]),
        [has_units, repeats_header, has_free] in any::<[bool; 3]>(),
    ) {
        let chosen = [&others[..], &[id], if has_free { &[1, 2] } else { &[0] }].concat();
        let line = |cells: [String; 10]| {
            Vec::from_iter(order.iter().filter(|it| chosen.contains(it)).map(|&it| cells[it].clone())).join(delimiter) + "\r\n"
        };
        let names = ["memory.used [MiB]", "memory.free [MiB]", "memory.total [MiB]", "timestamp", "name", "fan.speed [%]", "pstate", "index", "uuid", "pci.bus_id"];
        let (mut log, unit) = (String::new(), if has_units { " MiB" } else { "" });
        for (second, round) in rounds.iter().enumerate() {
            if second == 0 || repeats_header {
                log += &line(names.map(String::from));
            }
            for (gpu, used) in round.iter().enumerate() {
                let [used, free, total] = [*used, 81_559 - used, 81_559].map(|it| format!("{it}{unit}"));
                let time = format!("2026/03/01 10:00:{second:02}.00{gpu}");
                log += &line([used, free, total, time, "NVIDIA H100".into(), "[N/A]".into(), "P0".into(), gpu.to_string(), format!("GPU-{gpu}"), format!("00000000:0{gpu}:00.0")]);
            }
        }
        let expected = [0, 1, 2].map(|gpu| rounds.iter().map(|it| it[gpu]).max().unwrap());
        prop_assert_eq!(peaks(&log), expected);
    }

    #[test]
    fn a_damaged_log_is_refused_or_adds_up(bytes in damaged(APPS.into())) {
        if let Ok(report) = try_report(bytes) {
            prop_assert!(usage(&report).iter().all(|it| it.3 <= it.2));
        }
    }
}
