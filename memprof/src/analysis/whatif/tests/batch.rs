use proptest::prelude::*;

use super::*;
use crate::analysis::whatif::BatchBasis;
use crate::analysis::whatif::batch::alignment::{Item, align};
use crate::analysis::whatif::batch::growth::Growth;
use crate::model::Device;
use crate::view;

fn largest(runs: &[(Training, u64)]) -> WhatIf {
    let runs: Vec<_> = runs.iter().map(|(it, batch)| (it.trace().events(), Some(*batch))).collect();
    try_ask(
        &runs,
        &Scenario { alloc_conf: Some("expandable_segments:True".into()), ..on_card(20_000) },
    )
    .unwrap()
}

fn summary(answer: &WhatIf) -> (Option<u64>, BatchBasis) {
    (answer.largest_batch, answer.batch.as_ref().unwrap().basis)
}

#[test]
fn one_run_scales_the_activations_and_not_the_gradients_or_the_state() {
    // 19,700 of room, less 900 of weights, state and the first gradient, at 160 a sample.
    let answer = largest(&[(Training::with_batch(4), 4)]);
    assert_eq!(summary(&answer), (Some(117), BatchBasis::Estimate));
}

#[test]
fn two_runs_tell_a_constant_from_a_square_in_either_order() {
    let run = |batch| {
        (
            Training { saved: 10 * batch * batch, workspace: 600, ..Training::with_batch(batch) },
            batch,
        )
    };
    // 4 × (10 × 20² + 10 × 20) + 800 + 620 is 18,220, and a batch of 21 needs 19,900.
    for runs in [[run(2), run(3)], [run(3), run(2)]] {
        let answer = largest(&runs);
        assert_eq!(answer.largest_batch, Some(20));
        assert_eq!(answer.batch.unwrap().recorded, 3);
    }
}

#[test]
fn sizes_that_the_batch_does_not_explain_make_it_an_estimate() {
    let answer = largest(&[(Training::with_batch(4), 4), (Training::with_batch(6), 11)]);
    assert_eq!(summary(&answer).1, BatchBasis::Estimate);
    assert!(answer.caveats[0].contains("wrong values of --batch"), "{:?}", answer.caveats);
}

#[test]
fn a_death_in_the_first_forward_pass_gives_an_upper_bound_and_the_command() {
    let mut trace = job();
    trace.alloc(1000 * MIB);
    trace.at(&[("model.py", 5, "forward"), MODULE_CALL]).alloc(6400 * MIB);
    run_out(trace.at(&[("model.py", 6, "forward"), MODULE_CALL]), 3200 * MIB);
    let answer = try_ask(&[(trace.events(), Some(32))], &Scenario::default()).unwrap();
    assert_eq!(summary(&answer), (Some(22), BatchBasis::UpperBound));
    insta::assert_snapshot!(view::what_if(&answer));
}

#[test]
fn two_runs_of_one_size_are_an_error() {
    let run = |batch| (Training::with_batch(4).trace().events(), Some(batch));
    let error = |runs: &[_]| try_ask(runs, &Scenario::default()).unwrap_err().to_string();
    assert!(error(&[run(4), run(4)]).contains("different batch sizes"));
    assert!(error(&[run(4), run(7)]).contains("no request grows"));
}

#[test]
fn a_shifted_sequence_lies_on_a_line() {
    let growth = Growth::between((127 * 4000, 128), (63 * 4000, 64));
    assert_eq!(growth.size_at(127 * 4000, 128, 4096), 4095 * 4000);
}

proptest! {
    #![proptest_config(crate::seeded(100))]

    /// Every request has one key, as in a backward pass, and each run has some of its own.
    #[test]
    fn alignment_finds_each_power_past_extra_requests(
        requests in prop::collection::vec((0..3_u32, 0..20_u8), 1..300),
    ) {
        let (mut own, mut other, mut expected) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (power, only_in)) in (0..).zip(requests) {
            // No ratio of two of these is a power of 7/4.
            let item = |batch: u64| Item { key: 0, size: (28 * index + 1) * batch.pow(power) };
            own.extend((only_in != 0).then(|| item(7)));
            other.extend((only_in != 1).then(|| item(4)));
            expected.extend((only_in != 0).then_some((only_in != 1).then_some(Growth::Power(power))));
        }
        let found = align(&own, 7, &other, 4).1;
        prop_assert!(found.iter().zip(expected).all(|(&it, power)| power.is_none_or(|power| it == power)));
    }
}

#[test]
fn swapped_batches_and_another_job_are_errors() {
    let run = |size, batch| (Training::with_batch(size).trace().events(), Some(batch));
    let error = |runs: &[_]| try_ask(runs, &Scenario::default()).unwrap_err().to_string();
    assert!(error(&[run(4, 7), run(7, 4)]).contains("in the order of the files"));
    let mut other = job();
    other.at(&[("serve.py", 3, "answer")]).temporary(GIB);
    assert!(error(&[(other.events(), Some(4)), run(7, 7)]).contains("different code"));
}

#[test]
fn the_gpu_that_fills_first_decides_though_its_peak_is_lower() {
    let run = |batch: u64| {
        let mut trace = Trace::new(Level::Tensor, 2, 8 * GIB);
        trace.spawn(100, "python train.py").load_torch().with_requests("");
        trace.at(&[("train.py", 1, "main")]).alloc(4 * GIB);
        trace.temporary(10 * batch * MIB).on(Device::Gpu(1)).temporary(100 * batch * MIB);
        (trace.sample().events(), Some(batch))
    };
    let answer = try_ask(&[run(2), run(3)], &Scenario::default()).unwrap();
    assert_eq!((answer.largest_batch, answer.device.to_string()), (Some(78), "gpu:1".into()));
}
