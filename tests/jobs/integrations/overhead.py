"""Prints a small Llama's step time under the Trainer with the callback, over that without it."""

import statistics
import subprocess
import sys
import time

ROUNDS, WARM_UP_STEPS, STEPS = 7, 20, 300


def mean_step_seconds(logging_steps, has_callback):
    import torch
    import transformers

    from memprof.transformers import MemprofCallback

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            times.append(time.perf_counter())

    torch.backends.cuda.enable_cudnn_sdp(False)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
    config = transformers.LlamaConfig(**sizes, vocab_size=12000, num_hidden_layers=8)
    arguments = transformers.TrainingArguments(
        "out", max_steps=WARM_UP_STEPS + STEPS + 1, logging_steps=logging_steps, bf16=True,
        save_strategy="no", disable_tqdm=True, report_to=[],
    )  # fmt: skip
    samples = [dict.fromkeys(["input_ids", "labels"], torch.zeros(256, dtype=torch.long))] * 4096
    model, times = transformers.LlamaForCausalLM(config), []
    callbacks = [Clock, MemprofCallback][: 1 + has_callback]
    transformers.Trainer(model, arguments, train_dataset=samples, callbacks=callbacks).train()
    return (times[-1] - times[WARM_UP_STEPS]) / STEPS


def in_a_new_process(*arguments):
    command = [sys.executable, __file__, *map(str, arguments)]
    return float(subprocess.check_output(command, text=True).split()[-1])


if sys.argv[1:]:
    print(mean_step_seconds(*map(int, sys.argv[1:])))
else:
    for interval in [1, 50]:
        pairs = [[in_a_new_process(interval, it) for it in (0, 1)] for _ in range(ROUNDS)]
        ratios, plain = sorted(b / a for a, b in pairs), statistics.median(a for a, _ in pairs)
        print(
            f"logging_steps={interval}: {statistics.median(ratios):.2f}"
            f" ({ratios[0]:.2f} to {ratios[-1]:.2f}) times {plain * 1000:.1f} ms"
        )
