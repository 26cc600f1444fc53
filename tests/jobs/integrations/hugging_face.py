"""Trains `workload` under the Hugging Face Trainer, with a log every 3 steps and one evaluation."""

import copy
import os
import pickle

import torch
import workload
from transformers import Trainer, TrainerCallback, TrainingArguments

from memprof.transformers import MemprofCallback


class Model(workload.Network):
    def forward(self, x, labels):
        return {"loss": super().forward(x)}


class Oracle(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        workload.note("train", state.global_step)
        pickle.loads(pickle.dumps(copy.deepcopy(callback)))
        control.should_training_stop |= workload.is_leak_reported()

    def on_evaluate(self, args, state, control, metrics, **_):
        workload.note("eval", state.global_step)
        self.metrics = list(metrics)


arguments = TrainingArguments(
    "out", max_steps=workload.STEPS, gradient_accumulation_steps=2, logging_steps=3,
    eval_strategy="steps", eval_steps=4, save_strategy="no", disable_tqdm=True,
    ddp_find_unused_parameters=True,
    report_to=workload.options.logger, ddp_backend="gloo" if "RANK" in os.environ else None,
)  # fmt: skip
samples = [{"x": torch.ones(64, 16), "labels": torch.zeros(1)}] * 256
callback, oracle = MemprofCallback(), Oracle()
trainer = Trainer(
    Model(),
    arguments,
    train_dataset=samples,
    eval_dataset=samples[:16],
    callbacks=[callback, oracle],
)
# The simulator's copies to the host give zeros, which this would take for the tensors' sizes.
trainer.accelerator.pad_across_processes = lambda tensor, **_: tensor
if batches := workload.options.evaluate:
    returned = trainer.evaluate(samples[: batches * arguments.eval_batch_size])
else:
    returned = trainer.train().metrics
workload.finish(
    steps=trainer.state.global_step,
    history=trainer.state.log_history[:10],
    returned=[*returned, *oracle.metrics],
)
