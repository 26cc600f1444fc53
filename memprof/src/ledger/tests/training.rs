//! Steps, passes, phases, roles and ranges.

use super::*;
use crate::testing::{GIB, MILLISECOND, Trace};

const MAIN: (&str, u32, &str) = ("train.py", 9, "main");
const MODULE_CALL: (&str, u32, &str) = ("/v/site-packages/torch/nn/module.py", 1, "_call_impl");

fn job() -> Trace {
    let mut trace = Trace::new(Level::Tensor, 1, GIB);
    trace.spawn(7, "python train.py").load_torch().at(&[MAIN]);
    trace
}

/// Allocates in the model's layer at `line`.
fn forward(trace: &mut Trace, line: u32, size: u64) -> u64 {
    let address = trace.at(&[("model.py", line, "forward"), MODULE_CALL, MAIN]).alloc(size);
    trace.at(&[MAIN]);
    address
}

fn steps_and_passes(trace: &Trace) -> (u32, u32) {
    let ledger = trace.ledger();
    (process(&ledger).training.step, process(&ledger).training.passes)
}

#[test]
fn a_step_ends_with_the_optimizer_however_many_backward_passes_it_has() {
    let mut trace = job();
    assert_eq!(steps_and_passes(&trace), (0, 0));
    for _ in 0..3 {
        trace.backward(|_| ()).backward(|_| ()).optimizer_step(|_| ());
    }
    assert_eq!(steps_and_passes(&trace), (4, 6));
}

#[test]
fn several_optimizers_or_nested_ones_after_a_backward_pass_end_one_step() {
    let mut trace = job();
    trace.backward(|_| ()).range("Optimizer.zero_grad#Adam.zero_grad", |_| ());
    assert_eq!(steps_and_passes(&trace).0, 1);
    trace.optimizer_step(|trace| _ = trace.optimizer_step(|_| ())).optimizer_step(|_| ());
    assert_eq!(steps_and_passes(&trace).0, 2);
}

#[test]
fn an_inference_loop_has_one_pass_for_each_call_of_the_model() {
    let mut trace = job();
    for _ in 0..5 {
        forward(&mut trace, 1, 10);
        forward(&mut trace, 2, 10);
    }
    assert_eq!(steps_and_passes(&trace), (1, 5));
}

#[test]
fn each_allocation_counts_under_its_phase() {
    let mut trace = job();
    trace.alloc(1);
    trace.range("enumerate(DataLoader)#_Iter.__next__", |trace| _ = trace.alloc(2));
    forward(&mut trace, 1, 4);
    trace.backward(|trace| _ = trace.alloc(8)).alloc(16);
    trace.optimizer_step(|trace| {
        trace.alloc(32);
        // A closure, as L-BFGS takes.
        forward(trace, 1, 64);
    });
    let ledger = trace.ledger();
    let bytes = |phase| account(&ledger).pool.tensors.stats(&AttributionKey::Phase(phase));
    let phases = {
        use Phase::*;
        [Setup, DataLoading, Forward, Backward, Other, Optimizer]
    };
    assert_eq!(phases.map(|phase| bytes(phase).unwrap().allocated), [1, 2, 4 + 64, 8, 16, 32]);
}

#[test]
fn a_job_that_is_attached_to_late_has_no_setup() {
    let library = Library::Torch;
    let ledger = fold_kinds([
        Fact::Library { library, path: "libc10.so".into(), late: true }.into(),
        alloc(1, 5),
    ]);
    let has = |phase| account(&ledger).pool.tensors.stats(&AttributionKey::Phase(phase)).is_some();
    assert_eq!([Phase::Setup, Phase::Forward].map(has), [false, true]);
}

/// 1,000 bytes of weights. Each step has 300 of activations and 200 of gradients, and the first
/// adds 40 of optimizer state.
fn train(steps: u32) -> Ledger {
    let mut trace = job();
    trace.alloc(1000);
    for step in 0..steps {
        let (activations, mut gradients) = (forward(&mut trace, 1, 300), 0);
        trace.backward(|trace| {
            gradients = trace.alloc(200);
            trace.free(activations);
        });
        trace.optimizer_step(|trace| {
            if step == 0 {
                trace.alloc(40);
            }
            trace.free(gradients);
        });
    }
    trace.ledger()
}

#[test]
fn each_step_has_a_row_with_its_allocations_peak_and_end() {
    let ledger = train(2);
    let rows = account(&ledger).pool.tensors.steps().iter();
    let rows = rows.map(|row| (row.first, row.allocated, row.peak, row.end));
    assert_eq!(
        Vec::from_iter(rows),
        [(0, 1000, 1000, 1000), (1, 540, 1500, 1040), (2, 500, 1540, 1040)]
    );
}

#[test]
fn a_long_run_merges_its_steps_and_keeps_setup_apart() {
    let ledger = train(1500);
    let rows = account(&ledger).pool.tensors.steps();
    let row = |index: usize| (rows[index].first, rows[index].last, rows[index].allocated);
    assert_eq!(rows.len(), 751);
    assert_eq!([0, 1, 750].map(row), [(0, 0, 1000), (1, 2, 1040), (1499, 1500, 1000)]);
}

#[test]
fn the_peak_is_split_by_role() {
    let ledger = train(3);
    let expected = Roles {
        parameters: 1000,
        gradients: 200,
        optimizer_state: 40,
        activations: 300,
        ..Roles::default()
    };
    assert_eq!(account(&ledger).pool.tensors.roles_at_peak(&process(&ledger).training), expected);
}

#[test]
fn a_block_counts_under_each_range_around_it_and_recursion_counts_once() {
    let mut trace = job();
    trace.range("outer", |trace| {
        trace.advance(MILLISECOND).alloc(1);
        trace.range("inner", |trace| {
            trace.range("outer", |trace| _ = trace.advance(4 * MILLISECOND).alloc(20));
        });
    });
    let ledger = trace.ledger();
    let ranges = process(&ledger).training.ranges.iter().map(|(&id, times)| {
        let stats = account(&ledger).pool.tensors.stats(&AttributionKey::Range(id)).unwrap();
        (ledger.stacks.range_name(id), times.calls, times.time / MILLISECOND, stats.allocated)
    });
    assert_eq!(Vec::from_iter(ranges), [("outer", 2, 5, 21), ("inner", 1, 4, 20)]);
}
