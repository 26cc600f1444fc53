//! The analyses, on hand-made traces. Expected sizes are in MiB.

mod attribution;
mod breakdown;
mod budget;
mod capacity;
mod compare;
mod device_totals;
mod devices;
mod holders;
mod jobs;
mod node;
mod optimize;
mod plot_data;

use crate::model::Level;
use crate::testing::{GIB, MIB, MILLISECOND, SECOND, Trace};

fn mib(bytes: u64) -> u64 {
    assert_eq!(bytes % MIB, 0, "{bytes} is not a whole number of MiB");
    bytes / MIB
}

/// A PyTorch process, PID 100, that has allocated nothing yet, on a GPU of 8 GiB.
fn torch_job(level: Level) -> Trace {
    let mut trace = Trace::new(level, 1, 8 * GIB);
    trace.spawn(100, "python train.py").load_torch();
    trace
}

/// Ten steps with no leak. The peak is in the backward pass: 1 GiB of weights, 2 GiB of optimizer
/// state, the activations, and 1 GiB of gradients.
fn training_job(activation_bytes: u64) -> Trace {
    let mut trace = torch_job(Level::Tensor);
    trace.at(&[("train.py", 12, "main")]).alloc(GIB);
    let module_call = ("/venv/site-packages/torch/nn/modules/module.py", 1750, "_call_impl");
    for step in 0..10 {
        trace.advance(500 * MILLISECOND);
        trace.at(&[("model.py", 8, "forward"), module_call, ("train.py", 27, "main")]);
        let (activations, mut gradients) = (trace.alloc(activation_bytes), 0);
        trace.at(&[("train.py", 28, "main")]).backward(|trace| {
            gradients = trace.alloc(GIB);
            trace.advance(500 * MILLISECOND).free(activations);
        });
        trace.at(&[("train.py", 29, "main")]).optimizer_step(|trace| {
            if step == 0 {
                trace.alloc(2 * GIB);
            }
        });
        trace.free(gradients).sample();
    }
    trace
}
