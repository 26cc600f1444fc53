//! No report says that a device held more than its total.

use proptest::prelude::*;
use serde_json::Value;

use super::*;
use crate::analysis::{DeviceTotals, Sums, optimize};
use crate::testing::CONTEXT_BYTES;

const CAPACITY: u64 = 8 * GIB;
/// These add up over time, or are what was asked for and refused.
const NOT_HELD: [&str; 6] =
    ["functions", "ranges", "phases", "steps", "requested_bytes", "last_refused_bytes"];

/// Processes that start, allocate, free and exit at random on one GPU, which refuses what does not
/// fit. The sampler runs at random too, so it misses peaks.
fn simulate(level: Level, steps: Vec<(u8, usize, u64)>) -> Trace {
    let mut trace = Trace::new(level, 1, CAPACITY);
    let (mut running, mut next_pid) = (Vec::<(u32, Vec<u64>)>::new(), 100);
    for (action, index, sixteenths) in steps {
        let size = sixteenths * CAPACITY / 16;
        let used: u64 = running.iter().map(|it| CAPACITY - trace.select(it.0).free_bytes()).sum();
        trace.advance(if sixteenths % 2 == 0 { MILLISECOND } else { SECOND });
        if running.is_empty() || action == 0 && used + CONTEXT_BYTES <= CAPACITY {
            next_pid += 1;
            trace.spawn(next_pid, "python job.py").load_torch().open_context();
            running.push((next_pid, Vec::new()));
            continue;
        }
        let index = index % running.len();
        let (pid, blocks) = &mut running[index];
        trace.select(*pid).at(&[("job.py", sixteenths as u32, "main")]);
        match action {
            1..=3 if used + size <= CAPACITY => blocks.push(trace.alloc(size)),
            1..=3 => drop(trace.oom(size)),
            4 => blocks.pop().into_iter().for_each(|block| _ = trace.free(block)),
            5 => blocks.drain(..).for_each(|block| _ = trace.free(block).empty_cache()),
            6 => drop((trace.exit(), running.remove(index))),
            7 => drop(trace.poll()),
            _ => drop(trace.sample()),
        }
    }
    trace.close();
    trace
}

/// The paths of the byte counts and shares in `value` that exceed the GPU.
fn excesses(path: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Object(fields) if fields.get("device").is_some_and(|it| it == "cpu") => Vec::new(),
        Value::Object(fields) => (fields.iter().filter(|it| !NOT_HELD.contains(&it.0.as_str())))
            .flat_map(|(name, field)| excesses(&format!("{path}.{name}"), field))
            .collect(),
        Value::Array(items) => items.iter().flat_map(|item| excesses(path, item)).collect(),
        _ if path.ends_with("_bytes") && value.as_u64() > Some(CAPACITY) => {
            vec![format!("{path} = {value}")]
        }
        _ if path.ends_with("share_in_use") && value.as_f64() > Some(1.0) => {
            vec![format!("{path} = {value}")]
        }
        _ => Vec::new(),
    }
}

proptest! {
    #![proptest_config(crate::seeded(400))]

    #[test]
    fn no_device_holds_more_than_its_total(
        level in prop::sample::select(&Level::ALL[..]),
        steps in prop::collection::vec((0..10_u8, 0..4_usize, 1..16_u64), 1..60),
    ) {
        let trace = simulate(level, steps);
        let (ledger, mut summary) = (trace.ledger(), trace.summary());
        summary.optimization = Some(optimize(&summary));
        prop_assert_eq!(excesses("", &serde_json::to_value(&summary).unwrap()), [""; 0]);

        for state in summary.findings.iter().filter_map(|it| it.post_mortem.as_ref()) {
            let others = state.other_processes.iter().map(|other| other.used_bytes);
            let own = [state.allocated_bytes, state.idle_cache_bytes, Some(state.unattributed_bytes), state.free_bytes];
            prop_assert!(others.chain(own).flatten().sum::<u64>() <= CAPACITY, "{state:?}");
        }
        let totals = DeviceTotals::new(&ledger, Some(crate::analysis::DeviceName::Gpu(0)), true);
        let sums = totals.history(7).into_iter().chain([totals.current(), totals.highest_since(0)]);
        let all = sums.flat_map(|Sums { allocated, reserved, used }| [allocated, reserved, used]);
        prop_assert!(all.chain([totals.peak()]).all(|bytes| bytes <= CAPACITY));
    }
}

#[test]
fn processes_that_never_overlapped_are_never_added_up() {
    let mut trace = Trace::new(Level::Tensor, 1, CAPACITY);
    for pid in 1..=3 {
        trace
            .advance(MILLISECOND)
            .spawn(pid, "python job.py")
            .load_torch()
            .alloc(u64::from(pid) * GIB);
        trace.sample().advance(MILLISECOND).exit();
    }
    let ledger = trace.advance(1000 * SECOND).close().ledger();
    let totals = DeviceTotals::new(&ledger, None, true);
    let sums = [totals.current(), totals.highest_since(0), totals.history(1)[0]];
    assert_eq!((totals.peak(), sums.map(|it| it.allocated)), (3 * GIB, [3 * GIB; 3]));
    let share = trace.summary().recordings[0].peak_share_in_use.unwrap();
    assert_eq!((share * CAPACITY as f64) as u64, 3 * GIB + CONTEXT_BYTES);
}
