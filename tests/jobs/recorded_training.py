"""Trains with PyTorch's own recorder on, and reports its history and what the model holds."""

import threading

import torch
from kit import report, torch_bytes
from torch import nn
from torch.utils.data import DataLoader

STEPS, BATCH, WIDTH = 6, 512, 1024
leaked = []


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2  # custom backward


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(4)])

    def forward(self, batch):
        return Doubling.apply(self.layers(batch))


def to_gpu(samples):
    return torch.stack(samples).cuda()


def train():
    for batch in DataLoader(torch.ones(STEPS * BATCH, WIDTH), BATCH, collate_fn=to_gpu):
        optimizer.zero_grad()
        loss = model(batch).sum()
        loss.backward()  # backward call
        optimizer.step()
        with torch.profiler.record_function("logging é"):
            leaked.append(torch_bytes(4096))  # leak
            torch_bytes(1024)


def total(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor.is_cuda)


torch.cuda.memory._record_memory_history(stacks="python")
model = Model().cuda()
optimizer = torch.optim.Adam(model.parameters())
train()
thread = threading.Thread(target=lambda: torch_bytes(777))
thread.start()
thread.join()

history = torch.cuda.memory._snapshot()["device_traces"][0]
report(
    history=[
        [entry["addr"], [[f["filename"], f["name"], f["line"]] for f in entry["frames"]]]
        for entry in history
        if entry["action"] == "alloc"
    ],
    parameters=total(model.parameters()),
    gradients=total(parameter.grad for parameter in model.parameters()),
    optimizer_state=total(t for state in optimizer.state.values() for t in state.values()),
)
