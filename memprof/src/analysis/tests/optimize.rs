//! The expected scores follow the formulas in `docs/findings.md`.

use super::*;
use crate::analysis::optimize;
use crate::testing::scenarios::{leaking_job, out_of_memory_job};

fn scores(trace: &Trace) -> [Option<f64>; 5] {
    let it = optimize(&trace.summary()).scores;
    [it.memory_efficiency, it.allocation_pattern, it.peak_usage, it.memory_growth, it.overall]
}

/// Each recommendation's saving, and its action up to the first punctuation.
fn savings(trace: &Trace) -> Vec<(u64, String)> {
    let recommendations = optimize(&trace.summary()).recommendations;
    let first_clause = |action: &str| action.split([',', ':']).next().unwrap().to_owned();
    assert!(recommendations.iter().all(|it| !it.is_measured));
    recommendations.iter().map(|it| (mib(it.saves_bytes), first_clause(&it.action))).collect()
}

#[test]
fn a_healthy_job_loses_points_only_for_a_nearly_full_gpu() {
    // 6 GiB and a context of 300 MiB leave 21.3% of 8 GiB free, and 10 × 21.3 / 30 is 7.1.
    assert_eq!(scores(&training_job(2 * GIB)), [10.0, 10.0, 7.1, 10.0, 9.3].map(Some));
}

#[test]
fn memory_efficiency_is_peak_allocated_over_peak_reserved() {
    let mut trace = torch_job(Level::Tensor);
    trace.reserve(4 * GIB);
    assert_eq!(scores(trace.temporary(3 * GIB))[0], Some(7.5));
}

#[test]
fn a_leak_caps_the_growth_score_at_3_and_the_overall_score_at_4() {
    // About 640 MiB leaked, of a peak of 5,232 MiB.
    let [.., growth, overall] = scores(&leaking_job());
    assert_eq!((growth, overall), (Some(2.6), Some(4.0)));
}

#[test]
fn an_oom_scores_0_for_peak_usage_and_caps_the_overall_score() {
    let [_, _, peak_usage, _, overall] = scores(&out_of_memory_job());
    assert_eq!((peak_usage, overall), (Some(0.0), Some(4.0)));
}

#[test]
fn no_data_gives_no_score() {
    assert_eq!(scores(&Trace::new(Level::Tensor, 1, GIB)), [None; 5]);
}

#[test]
fn without_a_replay_no_rule_of_thumb_is_offered() {
    assert_eq!(savings(&training_job(2 * GIB)), []);
}

#[test]
fn expandable_segments_are_recommended_only_if_the_block_table_shows_that_they_are_off() {
    let mut trace = torch_job(Level::Tensor);
    trace.reserve(2 * GIB);
    trace.alloc(1536 * MIB);
    assert_eq!(savings(&trace), []);
    assert_eq!(
        savings(trace.block_table()),
        [(512, "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments".into())]
    );
}

#[test]
fn without_a_replay_a_leak_is_an_estimated_saving_at_its_site() {
    let summary = leaking_job().summary();
    let recommendations = optimize(&summary).recommendations;
    let estimated = recommendations.iter().filter(|it| !it.is_measured);
    assert_eq!(
        estimated
            .filter_map(|it| Some((it.saves_bytes, it.site.as_ref()?.line)))
            .collect::<Vec<_>>(),
        [(summary.findings[0].wasted_bytes, Some(31))]
    );
}
