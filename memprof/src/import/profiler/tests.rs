use proptest::prelude::*;
use serde_json::{Value, json};

use crate::import::testing::{
    assert_refused, damaged, findings, real_file, report, totals, try_report,
};

fn memory(time: f64, thread: u32, address: u64, bytes: i64, allocated: u64) -> Value {
    let args = json!({"Addr": address, "Bytes": bytes, "Device Type": 1, "Device Id": 0, "Total Allocated": allocated, "Total Reserved": 4096});
    json!({"ph": "i", "name": "[memory]", "pid": 7, "tid": thread, "ts": time, "args": args})
}

fn span(category: &str, name: &str, thread: u32, [start, end]: [f64; 2], from: &str) -> Value {
    json!({"ph": "X", "cat": category, "name": name, "pid": 7, "tid": thread, "ts": start, "dur": end - start, "args": {"CallFrom": from}})
}

fn step() -> Vec<Value> {
    let call = |name, times, from| span("python_function", name, 7, times, from);
    vec![
        call("train.py(1): <module>", [0.0, 100.0], ""),
        call("<built-in method ones of type object at 0x1>", [10.0, 12.0], "train.py:5"),
        memory(11.0, 7, 4096, 512, 1536),
        call("torch/autograd/__init__.py(255): backward", [20.0, 40.0], "train.py:6"),
        span("cpu_op", "autograd::engine::evaluate_function: MulBackward0", 8, [21.0, 30.0], ""),
        memory(22.0, 8, 8192, 2048, 3584),
        memory(50.0, 7, 2048, -512, 3072),
    ]
}

#[test]
fn pytorch_2_1s_trace_and_timeline_give_its_own_counters() {
    let trace = report(real_file("trace-2.1.2.json.gz"));
    assert_eq!(totals(&trace), [194_216_960, 331_944_960, 364_904_448, 364_904_448].map(Some));
    // That profiler gives only the first line of `train`.
    assert_eq!(findings(&trace), [("leak_suspected", Some(16))]);
    assert_eq!(totals(&report(real_file("timeline-2.1.2.json.gz")))[1], Some(331_943_184));
}

#[test]
fn each_block_has_the_line_of_its_call_and_older_ones_have_none() {
    let report = report(json!({"traceEvents": step()}).to_string());
    let sites = report.processes[0].sites.iter();
    let sites: Vec<_> =
        sites.map(|it| (it.frame.line, it.before_tracing, it.bytes_at_peak)).collect();
    assert_eq!(sites, [(Some(6), false, 2048), (None, true, 1024), (Some(5), false, 512)]);
}

#[test]
fn a_timeline_shows_growth_only_over_several_steps() {
    let timeline = |steps: i64| {
        let levels = (0..steps)
            .flat_map(|step| (0..20).chain((0..20).rev()).map(move |it| (10 * step + it) << 22));
        let sizes = Vec::from_iter(levels.map(|it| [0, 0, 0, 0, 0, it, 0, 0, 0]));
        report(
            json!([Vec::from_iter((1_700_000_000_000_000_u64..).take(sizes.len())), sizes])
                .to_string(),
        )
    };
    assert_eq!(findings(&timeline(12)), [("high_memory_growth", None)]);
    assert!(findings(&timeline(4)).is_empty() && !timeline(4).recordings[0].has_history);
}

#[test]
fn a_leak_shows_after_a_warm_up_and_under_steps_that_are_far_taller() {
    let timeline = |steps: i64, leak: i64| {
        let levels = (0..steps).flat_map(|step| {
            let floor = leak * step + if step > 0 { 150 } else { 0 };
            (0..20).chain((0..20).rev()).map(move |it| (floor + 20 * it) << 20)
        });
        let sizes = Vec::from_iter(levels.map(|it| [0, 0, 0, 0, 0, it, 0, 0, 0]));
        let times = Vec::from_iter((1_700_000_000_000_000_u64..).take(sizes.len()));
        report(json!([times, sizes]).to_string())
    };
    for steps in 5..40 {
        assert_eq!(findings(&timeline(steps, 16)), [("high_memory_growth", None)], "{steps}");
        assert!(findings(&timeline(steps, 0)).is_empty(), "{steps}");
    }
}

#[test]
fn what_has_no_memory_is_refused_with_its_cause() {
    assert_refused(json!({"traceEvents": step()[..2]}).to_string(), "profile_memory=True");
    assert_refused(r#"{"traceEvents": [{"name": "[memory]", "ts": 1}]}"#, "lacks its address");
    assert_refused(r#"{"traceEvents": [{"name": "#, "cut off at line 1");
    assert_refused("[[], []]", "the timeline is empty");
    assert_refused("[[1, 2], [3, 4]]", "not a memory timeline");
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn the_order_of_a_traces_events_does_not_matter(events in Just(step()).prop_shuffle()) {
        prop_assert_eq!(totals(&report(json!(events).to_string())), [3072, 3584, 4096, 4096].map(Some));
    }

    #[test]
    fn a_damaged_trace_is_refused_or_adds_up(bytes in damaged(json!({"traceEvents": step()}).to_string().into())) {
        if let Ok(report) = try_report(bytes) {
            let [allocated, peak, ..] = totals(&report);
            prop_assert!(allocated <= peak);
        }
    }

    #[test]
    fn both_forms_of_a_timeline_give_its_peak(sizes in prop::collection::vec((0..8_usize, 1..1_i64 << 40), 1..20)) {
        let changes = sizes.iter().copied().chain(sizes.iter().map(|&(category, size)| (category, -size)));
        let (mut raw, mut times, mut states, mut state) = (Vec::new(), Vec::new(), Vec::new(), [0; 9]);
        for (time, (category, size)) in (1_700_000_000_000_000_i64..).zip(changes) {
            state[category + 1] += size;
            raw.push([time * 1000, 2, size, category as i64]);
            times.push(time);
            states.push(state);
        }
        let peak = sizes.iter().map(|it| it.1 as u64).sum();
        for form in [json!(raw), json!([times, states])] {
            prop_assert_eq!(totals(&report(form.to_string())), [Some(0), Some(peak), None, None]);
        }
    }
}
