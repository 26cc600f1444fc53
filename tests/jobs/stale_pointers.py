"""Builds graphs and containers whose uninitialized bytes all point to a decoy.

It needs `stale_pointers.c` preloaded. Nothing but its own variable holds each decoy.
"""

import collections
import ctypes
import gc

import torch
from kit import pause
from torch import nn
from torch.utils.checkpoint import checkpoint


def trainable(*shape):
    return torch.zeros(*shape or (8, 8), requires_grad=True)


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x + 1)
        return x.sum()


def produce():
    pending = trainable()
    yield max(1, 2, 3, len(pending))


def graphs():
    yield Custom.apply(trainable())
    yield nn.TransformerEncoderLayer(8, 2, 8)(trainable(2, 2, 8))
    yield nn.Sequential(nn.Conv2d(1, 1, 3), nn.BatchNorm2d(1), nn.Upsample(4))(
        trainable(2, 1, 8, 8)
    )
    yield nn.functional.cross_entropy(trainable().clamp(min=0), torch.zeros(8, dtype=torch.long))
    yield trainable().as_strided((2, 2), (1, 1))[[0]].div(2).std()
    yield checkpoint(torch.cos, trainable() * 3, use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        yield trainable().cos()
    for is_used_up in [False, True]:
        sliced = trainable() + 1
        sliced[:2].mul_(trainable(2, 8))
        sliced.register_hook(lambda gradient: gradient)
        if is_used_up:
            sliced.sum().backward()
        yield sliced


def build(decoy_address):
    ctypes.c_void_p.in_dll(ctypes.CDLL(None), "stale_pointer").value = decoy_address
    future, producer = torch.futures.Future(), produce()
    future.set_result(trainable())
    next(producer)
    others = [future, producer, collections.deque([trainable()]), trainable().to_sparse()]
    return [*graphs(), *others, nn.parallel.DistributedDataParallel(nn.Linear(8, 8))]


def hooks_around_a_tensor():
    """A graph whose three pointers to Python objects span a tensor, as a vector's would."""
    functions, tensors = zip(*[(lambda _: unpack, torch.zeros(1024)) for _ in range(2000)])
    tensor = sorted(tensors, key=id)[-100]
    pack = max((it for it in functions if id(it) < id(tensor)), key=id)
    unpack = min((it for it in functions if id(it) > id(tensor)), key=id)
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return trainable().cos(), tensor


torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
warm_up = build(None)
tensor, wrapper, node = torch.zeros(1024), torch.zeros(1024), trainable(1024).sin().grad_fn
node_address = ctypes.c_void_p.from_address(id(node) + 16).value
built = [build(address) for address in [tensor._cdata, id(wrapper), node_address, None]]
hooked, neighbor = hooks_around_a_tensor()
gc.collect()
pause()
