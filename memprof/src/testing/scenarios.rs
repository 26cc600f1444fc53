//! Ready-made traces: one PyTorch process at level `tensor`, on one GPU of 8 GiB.

use super::{GIB, MIB, MILLISECOND, SECOND, Trace};
use crate::model::Level;

pub const PID: u32 = 4242;

const MODULE_CALL: (&str, u32, &str) =
    ("/venv/site-packages/torch/nn/modules/module.py", 1750, "_call_impl");

/// Trains 1 GiB of weights for 40 steps of 100 ms. `train.py:31` keeps 16 MiB of each step.
pub fn leaking_job() -> Trace {
    let mut trace = job_with_weights();
    for step in 0..40 {
        trace.advance(20 * MILLISECOND);
        trace.at(&[("model.py", 8, "forward"), MODULE_CALL, ("train.py", 27, "main")]);
        let activations = trace.alloc(512 * MIB);
        let mut gradients = 0;
        trace.advance(20 * MILLISECOND).at(&[("train.py", 28, "main")]).backward(|trace| {
            gradients = trace.alloc(GIB);
            trace.advance(20 * MILLISECOND).free(activations);
        });
        trace.at(&[("train.py", 29, "main")]).optimizer_step(|trace| {
            if step == 0 {
                trace.alloc(2 * GIB);
            }
            trace.advance(20 * MILLISECOND);
        });
        trace.at(&[("train.py", 31, "main")]).alloc(16 * MIB);
        trace.advance(20 * MILLISECOND).free(gradients).sample().sample_host(2 * GIB, GIB);
    }
    trace.block_table().exit().close();
    trace
}

/// Holds 1 GiB of weights and 3 × 2 GiB from `train.py:20`. Fails to get 1 GiB at `train.py:22`.
pub fn out_of_memory_job() -> Trace {
    let mut trace = job_with_weights();
    for _ in 0..3 {
        trace.advance(SECOND).at(&[("train.py", 20, "main")]).alloc(2 * GIB);
        trace.sample().sample_host(2 * GIB, GIB);
    }
    trace.advance(SECOND).at(&[("train.py", 22, "main")]).oom(GIB);
    trace.block_table().sample().advance(100 * MILLISECOND).exit().close();
    trace
}

fn job_with_weights() -> Trace {
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(PID, "python train.py --epochs 3").load_torch().sample_host(2 * GIB, GIB);
    trace.advance(SECOND).at(&[("train.py", 12, "main")]).open_context().alloc(GIB);
    trace.sample();
    trace
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{Cause, Kind};

    fn findings(trace: Trace) -> Vec<(Kind, Option<Cause>, String)> {
        let findings = trace.summary().findings.into_iter();
        findings.map(|it| (it.kind, it.cause, it.site.unwrap().location())).collect()
    }

    #[test]
    fn each_scenario_has_its_fault_and_no_other() {
        assert_eq!(
            findings(leaking_job()),
            [(Kind::LeakSuspected, None, "train.py:31 in main".into())]
        );
        assert_eq!(
            findings(out_of_memory_job()),
            [(Kind::OutOfMemory, Some(Cause::LiveTensors), "train.py:20 in main".into())]
        );
    }
}
