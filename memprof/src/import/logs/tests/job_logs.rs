use proptest::prelude::*;

use crate::analysis::Report;
use crate::import::testing::{MIB, assert_refused, damaged, real_file, report, totals, try_report};

const NEW: &str = "CUDA out of memory. Tried to allocate 512.00 MiB. GPU 1 has a total capacity of 16.00 GiB of \
    which 256.00 MiB is free. Including non-PyTorch memory, this process has 14.50 GiB memory in use. Process 77 has 1.25 GiB \
    memory in use. Of the allocated memory 13.75 GiB is allocated by PyTorch, and 256.00 MiB is reserved by PyTorch but \
    unallocated. If reserved but unallocated memory is large try setting PYTORCH_ALLOC_CONF=expandable_segments:True";

/// The request, the GPU's size, and what was free, allocated and cached, in MiB.
fn figures(report: &Report) -> [Option<u64>; 5] {
    let state = report.findings[0].post_mortem.as_ref().unwrap();
    [
        state.requested_bytes,
        state.total_bytes,
        state.free_bytes,
        state.allocated_bytes,
        state.idle_cache_bytes,
    ]
    .map(|it| Some(it? / MIB))
}

fn old(allocated: &str, free: &str, rest: &str) -> String {
    format!(
        "RuntimeError: CUDA out of memory. Tried to allocate 512.00 MiB (GPU 0; 16.00 GiB total capacity; {allocated} already allocated; {free} free; {rest})"
    )
}

#[test]
fn each_wording_gives_the_same_figures() {
    for message in [
        NEW.into(),
        NEW.replace(' ', "\u{a0}"),
        NEW.replace("capacity", "capacty").replace("CUDA out", "HIP out"),
        NEW.replace("Including non-PyTorch memory, this process", "Process 4194000"),
        NEW.replace("13.75 GiB", "14136.00 MiB").replace(
            "and 256.00 MiB",
            "with 56.00 MiB allocated in private pools (e.g., CUDA Graphs), and 200.00 MiB",
        ),
        NEW.replace("14.50 GiB", "0 bytes"),
        NEW.replace("GPU 1", "GPU \x01"),
        NEW.replace("1.25 GiB", "17179869184.00 GiB"),
        old("13.75 GiB", "256.00 MiB", "14.00 GiB reserved in total by PyTorch"),
        old("13.75 GiB", "256.00 MiB", "256.00 MiB cached"),
        serde_json::json!({"cells": [{"outputs": [{"evalue": NEW, "traceback": [NEW]}]}]})
            .to_string(),
    ] {
        let report = report(&message);
        assert_eq!(figures(&report), [512, 16384, 256, 14080, 256].map(Some), "{message}");
        let finding = &report.findings[0];
        assert_eq!(
            (finding.cause_name(), &finding.evidence["failures"]),
            (Some("live_tensors"), &1.into())
        );
    }
    let asynchronous = "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 13.75 GiB\n\
        Requested               : 512.00 MiB\nDevice limit            : 16.00 GiB\nFree (according to CUDA): 0 bytes\n";
    assert_eq!(
        figures(&report(asynchronous)),
        [Some(512), Some(16384), Some(0), Some(14080), None]
    );
}

#[test]
fn the_figures_tell_the_cause() {
    let reserved = |size| format!("{size} reserved in total by PyTorch");
    let asleep = NEW.replace("14.50 GiB", "5.75 GiB").replace("1.25 GiB", "10.00 GiB");
    for (message, cause, words) in [
        (old("6.00 GiB", "0 bytes", &reserved("15.25 GiB")), "fragmentation", "9.2 GiB idle"),
        (
            old("1.00 GiB", "2.00 MiB", &reserved("1.00 GiB")),
            "other_process",
            "or by this one outside",
        ),
        (
            old("4.00 GiB", "11.00 GiB", &reserved("4.00 GiB")),
            "memory_limit",
            "so a limit refused it",
        ),
        (
            old("4.00 GiB", "11.00 GiB", &format!("4.00 GiB allowed; {}", reserved("4.00 GiB"))),
            "memory_limit",
            "its own memory limit",
        ),
        (NEW.replace("512.00 MiB", "1.50 TiB"), "oversized_request", "all 16.0 GiB"),
        (NEW.replace("13.75 GiB", "4.00 GiB"), "outside_framework", "9.5 GiB is held outside"),
        (
            NEW.replace(
                "and 256.00",
                "with 9.00 GiB allocated in private pools (e.g., CUDA Graphs), and 256.00",
            ),
            "fragmentation",
            "9.0 GiB is idle in private pools",
        ),
        (asleep, "other_process", "10.0 GiB of the 16.0 GiB, most of it process 77."),
    ] {
        let report = report(&message);
        let finding = &report.findings[0];
        assert_eq!(finding.cause_name(), Some(cause), "{message}");
        assert!(finding.summary.contains(words), "{}", finding.summary);
    }
}

#[test]
fn a_real_log_has_the_failing_line_and_the_summarys_peak() {
    let report = report(real_file("oom-2.1.2.log"));
    assert_eq!(figures(&report), [18, 768, 12, 433, 22].map(Some));
    assert_eq!(totals(&report), [390_711, 452_335, 466_944, 466_944].map(|it| Some(it << 10)));
    let site = report.findings[0].site.as_ref().unwrap();
    assert_eq!(
        (site.line, site.source.as_deref()),
        (Some(21), Some("output.square().mean().backward()"))
    );
    assert_eq!(report.findings.len(), 1);
}

#[test]
fn ranks_whose_lines_mix_keep_their_own_tracebacks() {
    let lines = [
        "Traceback (most recent call last):",
        "  File \"/a.py\", line RANK0, in f",
        "    x = g()",
        "torch.OutOfMemoryError: NEW",
    ];
    let of_rank = |line: &str, rank: &str| {
        format!("0: [rank{rank}]: {}\n", line.replace("RANK", rank).replace("NEW", NEW))
    };
    let report = report(lines.map(|line| of_rank(line, "1") + &of_rank(line, "2")).concat());
    let line = |finding: &crate::analysis::Finding| {
        (
            report.processes[finding.recording].identity.rank,
            finding.site.as_ref().and_then(|it| it.line),
        )
    };
    assert_eq!(
        Vec::from_iter(report.findings.iter().map(line)),
        [(Some(1), Some(10)), (Some(2), Some(20))]
    );
}

#[test]
fn a_traceback_is_read_in_each_form() {
    let plain = format!("  File \"/a.py\", line 13, in f\n    g()\nOutOfMemoryError: {NEW}");
    let record = |text: &str| {
        serde_json::json!({"log": format!("{text}\n"), "stream": "stderr"}).to_string() + "\n"
    };
    for log in [
        record(&plain),
        plain.lines().map(record).collect(),
        format!(
            "│ /a.py:13 in f │\n│ │\n│   12 except OSError: │\n│ ❱ 13 │   g()  │\n╰──╯\nOutOfMemoryError: {NEW}"
        ),
        format!("File /a.py:13, in f(x)\n     12 h()\n---> 13     g()\n\nOutOfMemoryError: {NEW}"),
    ] {
        let site = report(&log).findings[0].site.clone().unwrap();
        assert_eq!(
            (site.location(), site.source.as_deref()),
            ("a.py:13 in f".into(), Some("g()")),
            "{log}"
        );
    }
}

#[test]
fn ranks_without_times_have_no_order_and_their_own_findings() {
    let summary =
        "[rank2]: | memory summary, device ID 0 |\n[rank2]: | Allocated memory | 5 MiB | 5 MiB |\n";
    let report = report(format!("[rank0]: {NEW}\n[rank1]: {NEW}\n{summary}"));
    let job = &report.jobs[0];
    assert_eq!((job.first_out_of_memory, job.lead_seconds), (None, None));
    assert_eq!(Vec::from_iter(job.ranks.iter().map(|it| it.findings.len())), [1, 1, 0]);
}

#[test]
fn no_part_of_a_mixed_log_hides_another() {
    let summary = "| memory summary, device ID 0 |\n| Allocated memory | 5 MiB | 5 MiB |\n";
    assert_eq!(
        report(format!("{summary}CUDA error: out of memory\n")).findings[0].name(),
        "out_of_memory"
    );
    let both = report(format!("index, memory.used [MiB]\n0, 5 MiB\n{NEW}\n"));
    let kinds = both.recordings.iter().filter_map(|it| it.imported_from.as_deref());
    assert_eq!(Vec::from_iter(kinds), ["a PyTorch job's log", "an nvidia-smi log of GPUs"]);
}

#[test]
fn an_earlier_errors_traceback_is_not_the_ooms() {
    let log = format!(
        "  File \"/a.py\", line 3, in f\n    g()\nKeyError: 'x'\nOutOfMemoryError: {NEW}\n"
    );
    assert_eq!(report(log).findings[0].site, None);
}

#[test]
fn summaries_that_rise_show_growth_and_make_up_no_time() {
    let table = |step: u64| {
        format!(
            "|  PyTorch CUDA memory summary, device ID 2  |\\n|  CUDA OOMs: 0  |  cudaMalloc retries: 0  |\\n\
             | Allocated memory | {0} MB | {0} MB | 9 GB | 9 GB |\\n| Allocations | 1 | 1 | {step} K | 1 K |\n",
            1000 + 50 * step
        )
    };
    let report = report(String::from_iter((1..13).map(table)));
    let finding = &report.findings[0];
    assert_eq!(
        (finding.name(), finding.device.to_string()),
        ("high_memory_growth", "gpu:2".into())
    );
    assert!(
        finding.summary.contains("50.0 MiB a sample")
            && finding.evidence["bytes_per_minute"].is_null()
    );
}

#[test]
fn an_oom_without_figures_says_what_would_give_them() {
    for log in [
        "RuntimeError: CUDA error: out of memory\n",
        "CUDA out of memory. Tried to allocate 20.00 MiB. GPU \0",
        &NEW[..200],
    ] {
        assert_refused(log, "memprof run -- COMMAND");
    }
    assert_refused("slurmstepd: error: Detected 1 oom_kill event\n", "the host's memory");
    assert_refused("epoch 1, loss 0.3\n", "not a memprof recording");
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn a_message_survives_any_wrapping_prefix_and_noise(
        width in 40..700_usize,
        prefix in prop::sample::select(&["", "[rank3]: ", "12: ", "\x1b[31m│ ", "(Worker pid=9) "][..]),
        line_end in prop::sample::select(&["\n", "\r\n", "\r"][..]),
        noise in "[a-z0-9 %|\r\n]{0,200}",
    ) {
        let lines = NEW.as_bytes().chunks(width).map(|it| format!("{prefix}{}{line_end}", String::from_utf8_lossy(it)));
        let log = format!("{noise}\n{}{noise}", String::from_iter(lines));
        prop_assert_eq!(figures(&report(log)), [512, 16384, 256, 14080, 256].map(Some));
    }

    #[test]
    fn a_damaged_log_is_refused_or_adds_up(bytes in damaged(real_file("oom-2.1.2.log"))) {
        if let Ok(report) = try_report(bytes) {
            let [allocated, peak, ..] = totals(&report);
            prop_assert!(allocated <= peak);
        }
    }
}
