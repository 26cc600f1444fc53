"""Holds tensors in several ways, on the CPU. It imports little, as an emulator runs it."""

import threading

import torch
from kit import MIB, pause, report


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        raise KeyError("through the hook")


def fill():
    cache["key"] = torch.ones(5 * MIB, dtype=torch.uint8)  # In a thread.


torch.set_num_threads(1)
model, history, cache = torch.nn.Linear(512, 512, bias=False), [], {}
for _ in range(3):
    with torch.profiler.record_function("evaluate"):
        history.append(torch.zeros(1024, 512, dtype=torch.bfloat16))  # The history.
model(torch.ones(8, 512)).sum().backward()  # The gradient.
loss = model(torch.ones(2048, 512)).sum()  # The graph saves its input.

try:
    Failing.apply(torch.ones(1, requires_grad=True)).backward()
except KeyError as error:
    report(error=error.args[0], thread=threading.get_native_id())
thread = threading.Thread(target=fill)
thread.start()
thread.join()
pause()  # Paused.
