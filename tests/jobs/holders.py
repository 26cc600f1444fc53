"""Keeps tensors in every kind of holder, and gives its own account of them.

It reports the path, the count, the dtype and the shape of each. Then it runs each line of its
input, and reports how many bytes that has freed.
"""

import builtins
import collections
import contextvars
import ctypes
import functools
import gc
import sys
import threading
import types
import weakref

import numpy
import torch
from kit import report
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICE = sys.argv[1]
EXPECTED = {}


def allocated():
    if DEVICE == "cuda":
        return torch.cuda.memory_allocated()
    return ctypes.c_size_t.in_dll(ctypes.CDLL(None), "host_bytes").value


def named(path, tensor):
    count = EXPECTED.get(path, [0])[0] + 1
    EXPECTED[path] = [count, str(tensor.dtype).split(".")[1], list(tensor.shape)]
    return tensor


def fresh(rows=300, dtype=torch.float32):
    return torch.zeros(rows, 384, dtype=dtype, device=DEVICE)


def at(path, rows=300, dtype=torch.float32):
    return named(path, fresh(rows, dtype))


def trainable(rows=300):
    return fresh(rows).requires_grad_()


def linears(*widths):
    return nn.Sequential(*[nn.Linear(width, width, device=DEVICE) for width in widths])


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(256, 256, device=DEVICE)
        self.register_buffer("scale", torch.ones(256, device=DEVICE))

    def forward(self, x):
        return self.mix(x).tanh() * self.scale


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(Stage() for _ in range(3))

    def forward(self, x):
        return functools.reduce(lambda x, stage: stage(x), self.stages, x).mean()


class Logger:
    def __init__(self):
        self.losses = []


network, logger = Network(), Logger()
adam = torch.optim.Adam(network.parameters())
network(torch.zeros(8, 256, device=DEVICE)).backward()
adam.step()
for _ in range(20):
    logger.losses.append(named("logger.losses[*]", network(torch.zeros(90, 256, device=DEVICE))))
# The loop leaves its variable on a layer, which the model must still name.
for stage in network.stages:
    named("network.stages[*].mix.weight", stage.mix.weight)
    named("network.stages[*].mix.bias.grad", stage.mix.bias.grad)
    named("network.stages[*].scale", stage.scale)
stale_optimizer = torch.optim.SGD(linears(400).parameters(), lr=1)
EXPECTED["stale_optimizer.param_groups[0]['params'][*]"] = [2, "float32", None]
EXPECTED["adam.state[*]['exp_avg']"] = [6, "float32", None]


def add_hook(module):
    reference = linears(500, 500)
    handle = module.register_forward_hook(lambda *_: reference and None)
    for layer in reference:
        path = f"probe._forward_hooks[{handle.id}] → <lambda> → reference[*].weight"
        named(path, layer.weight)


probe = nn.Identity()
add_hook(probe)


def evaluate():
    scores = at("sys.last_traceback → evaluate → scores", 900)
    raise KeyError(len(scores))


try:
    (lambda: evaluate())()
except KeyError:
    sys.last_traceback = sys.exc_info()[2]


@functools.lru_cache(maxsize=16)
def mask(length):
    return at("mask → lru_cache[*]", dtype=torch.bool)


@functools.cache
def positions(length):
    return at(f"positions → lru_cache[{length}]", dtype=torch.int64)


mask(1), mask(2), positions(77)

corner = named("corner", fresh(2000)[0, 0])
row = named("row", fresh(1000).detach()[5])


class Slotted:
    __slots__ = ("first", "second")


class Registry:
    default = at("Registry.default")

    def method(self):
        pass


def with_defaults(first=None, *, b=None):
    pass


with_defaults.__defaults__ = (at("with_defaults.__defaults__[0]"),)
with_defaults.__kwdefaults__ = {"b": at("with_defaults.__kwdefaults__['b']")}


def produce():
    pending = at("producer → produce → pending")
    yield len(pending)


slotted = Slotted()
slotted.second = at("slotted.second", dtype=torch.bfloat16)
window = collections.deque(range(150), maxlen=150)
window.append(at("window[149]"))
unique = {at("unique[*]")}
bound = functools.partial(print, at("bound.args[0]"), end=at("bound.keywords['end']"))
method = Registry().method
method.__self__.state = at("method.__self__.state")
producer = produce()
next(producer)
pair = collections.namedtuple("Pair", "left right")(None, at("pair[1]"))
space = types.SimpleNamespace(item=at("space.item"))
grouped = collections.defaultdict(list, train=[at("grouped['train'][0]")])
by_tensor = collections.OrderedDict({at("by_tensor.keys()[*]"): None})
if sys.version_info >= (3, 15):
    frozen = builtins.frozendict(table=at("frozen['table']"))
local = threading.local()
local.scratch = at("local.scratch")
variable = contextvars.ContextVar("variable")
variable.set(at("<context> → variable"))
iterator = iter([at("iterator → list[0]")])
objects = numpy.empty(3, object)
objects[2] = at("objects[2]")
storage = fresh().untyped_storage()
EXPECTED["storage"] = [1, None, None]
carrier = torch.empty(0)
carrier.cargo = at("carrier.cargo")
deep = named("deep", fresh().view(2, 3, 5, 2, 5, 4, 96).clone())
strong = at("strong")
a_weak = weakref.ref(strong)
future = torch.futures.Future()
future.set_result(at("future"))


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(fresh(700))
        context.extra = fresh(800)
        return x.sum()


def in_place():
    x = trainable() + 1
    x[:7].mul_(trainable()[:7].exp())
    return x.sum()


def with_tensor_hook():
    captured, x = fresh(1100), trainable() * 3
    x.register_hook(lambda gradient: gradient * captured)
    return x.sum()


custom = named("custom", Custom.apply(trainable()))
recomputed = named(
    "recomputed", checkpoint(lambda x: x.cos().sum(), trainable() * 3, use_reentrant=False)
)
with torch.autograd.graph.saved_tensors_hooks(lambda it: [it.detach()], lambda it: it[0]):
    packed = named("packed", (trainable() * 3).cos().sum())
sliced = named("sliced", in_place())
hooked = named("hooked", with_tensor_hook())
gathered = named(
    "gathered",
    trainable()[fresh(dtype=torch.long)[:, 0].clone(), fresh(dtype=torch.long)[:, 0].clone()].sum(),
)
used_up = named("used_up", trainable().exp().sum())
used_up.backward()
node_only = trainable(600).sin().grad_fn
EXPECTED["node_only"] = [0, None, None]

gc.collect()
gc.freeze()
gc.disable()


class Tree:
    pass


def make_garbage():
    trunk, branch = Tree(), Tree()
    trunk.branches, branch.trunk = [branch], trunk
    branch.fruit = at("a reference cycle that awaits gc: Tree.trunk → Tree.branches[*]", 1500)


def serve():
    held = [at("serve → held[0]")]
    report(expected=EXPECTED, allocated=allocated())
    gc.unfreeze()
    for line in sys.stdin:
        before = allocated()
        exec(line, globals(), {"held": held})
        gc.collect()
        report(freed=before - allocated())


make_garbage()
serve()
