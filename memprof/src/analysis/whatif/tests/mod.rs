//! The replay, on hand-made traces. Sizes are in MiB. `tests/e2e/test_whatif.py` compares it with
//! the real allocator.

mod advice;
mod allocator;
mod batch;
mod question;
mod settings;

use super::{Run, Scenario, WhatIf, outline, what_if};
use crate::export::Sink;
use crate::ledger::Ledger;
use crate::model::{Event, Level};
use crate::testing::{GIB, MIB, TORCH_POOL, Trace};

const MODULE_CALL: (&str, u32, &str) =
    ("/venv/site-packages/torch/nn/modules/module.py", 1750, "_call_impl");

/// A job on a GPU of 8 GiB, whose requests are recorded.
fn job() -> Trace {
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(100, "python train.py").load_torch().with_requests("");
    trace.at(&[("train.py", 1, "main")]).open_context().sample();
    trace
}

/// The driver refuses the pool twice, before and after it has emptied its cache.
fn run_out(trace: &mut Trace, size: u64) -> &mut Trace {
    trace.driver_oom(TORCH_POOL, "cudaMalloc", size).oom(size).sample()
}

fn player(events: &[Event]) -> impl Fn(&mut Sink) -> anyhow::Result<()> {
    move |sink| {
        events.iter().for_each(sink);
        Ok(())
    }
}

fn on_card(mebibytes: u64) -> Scenario {
    Scenario { capacity: Some(mebibytes * MIB), alloc_conf: None }
}

fn try_ask(runs: &[(Vec<Event>, Option<u64>)], scenario: &Scenario) -> anyhow::Result<WhatIf> {
    let ledgers: Vec<_> = runs.iter().map(|it| outline(&player(&it.0)).unwrap()).collect();
    let plays: Vec<_> = runs.iter().map(|it| player(&it.0)).collect();
    let run = |index: usize| Run {
        path: "a.memprof".as_ref(),
        ledger: &ledgers[index],
        play: &plays[index],
        batch: runs[index].1,
    };
    what_if(&(0..runs.len()).map(run).collect::<Vec<_>>(), scenario, &|_, _| {})
}

fn ask(trace: &Trace, scenario: &Scenario) -> WhatIf {
    try_ask(&[(trace.events(), None)], scenario).unwrap()
}

/// Four layers of 100 MiB, trained for three steps. The fields say how.
#[derive(Clone, Copy, Default)]
struct Training {
    /// What each layer saves for the backward pass, and then its output.
    saved: u64,
    output: u64,
    /// A constant block in each forward pass.
    workspace: u64,
    zeroes_gradients_late: bool,
    keeps_last_output: bool,
    has_foreach: bool,
    is_checkpointed: bool,
    /// The forward pass runs out of memory in this layer, counted from 1.
    fails_in_layer: u64,
}

impl Training {
    const LAYERS: u64 = 4;
    const WEIGHT: u64 = 100 * MIB;

    fn with_batch(batch: u64) -> Self {
        Self { saved: 30 * batch, output: 10 * batch, ..Self::default() }
    }

    fn trace(self) -> Trace {
        let mut trace = job();
        self.run(&mut trace, 3);
        trace
    }

    fn run(self, trace: &mut Trace, steps: u32) {
        let layers = 0..Self::LAYERS;
        layers.clone().for_each(|_| _ = trace.at(&[("train.py", 2, "main")]).alloc(Self::WEIGHT));
        let (mut gradients, mut stale) = (Vec::new(), None);
        for step in 0..steps {
            let mut blocks = self.forward(trace);
            stale.take().into_iter().for_each(|it| _ = trace.free(it));
            stale = blocks.pop_if(|_| self.keeps_last_output);
            gradients.drain(..).for_each(|it| _ = trace.free(it));
            trace.at(&[("train.py", 11, "main")]).backward(|trace| {
                for layer in blocks.chunks(2).rev() {
                    gradients.push(trace.alloc(Self::WEIGHT));
                    layer.iter().rev().for_each(|&it| _ = trace.free(it));
                }
            });
            trace.at(&[("train.py", 12, "main")]).optimizer_step(|trace| {
                layers.clone().filter(|_| step == 0).for_each(|_| _ = trace.alloc(Self::WEIGHT));
                trace.at(&[("/v/site-packages/torch/optim/adam.py", 9, "_multi_tensor_adam")]);
                let temporaries = layers.clone().filter(|_| self.has_foreach);
                let temporaries: Vec<_> = temporaries.map(|_| trace.alloc(Self::WEIGHT)).collect();
                temporaries.into_iter().for_each(|it| _ = trace.free(it));
            });
            if !self.zeroes_gradients_late {
                gradients.drain(..).for_each(|it| _ = trace.free(it));
            }
            trace.sample();
        }
    }

    /// Returns each layer's two blocks.
    fn forward(self, trace: &mut Trace) -> Vec<u64> {
        let caller = match self.is_checkpointed {
            true => ("/venv/site-packages/torch/utils/checkpoint.py", 5, "checkpoint"),
            false => ("model.py", 20, "forward"),
        };
        let mut blocks = Vec::new();
        for layer in 1..=Self::LAYERS {
            for (line, size) in [(5, self.saved), (6, self.output)] {
                let callers = [MODULE_CALL, caller, MODULE_CALL, ("train.py", 10, "main")];
                trace.at(&[&[("model.py", line, "forward")], &callers[..]].concat());
                if layer == self.fails_in_layer {
                    run_out(trace.in_module(layer), size * MIB);
                    return blocks;
                }
                blocks.push(trace.in_module(layer).alloc(size * MIB));
            }
        }
        if self.workspace > 0 {
            let workspace =
                trace.at(&[("model.py", 21, "forward"), MODULE_CALL]).alloc(self.workspace * MIB);
            trace.temporary(20 * MIB).free(workspace);
        }
        blocks
    }
}
