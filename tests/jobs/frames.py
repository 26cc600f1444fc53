"""Allocates from every kind of frame, and reports the stacks that Python itself saw.

Each allocation has a unique size, which identifies it to the test.
"""

import asyncio
import itertools
import os
import sys
import threading
import time
from ctypes import byref, c_size_t, c_uint64

from kit import Cuda, report

cuda = Cuda()
allocate = cuda.library.cuMemAlloc_v2
sizes = itertools.count(1000)
expected = {}


def request():
    """The arguments for an allocation on the caller's line."""
    size, frame, stack = next(sizes), sys._getframe(1), []
    while frame:
        stack.append([frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno])
        frame = frame.f_back
    expected[size] = stack
    return byref(c_uint64()), c_size_t(size)


def generator():
    yield allocate(*request())
    yield allocate(*request())


def delegating():
    yield from generator()


async def coroutine():
    await asyncio.sleep(0)
    allocate(*request())


async def awaiting():
    await asyncio.gather(coroutine())


def größe():
    allocate(*request())


def 层():
    größe()


def 𠀀():
    层()


class Layer:
    def __init__(self, allocates):
        if allocates:
            allocate(*request())

    def __call__(self, depth):
        return self(depth - 1) if depth else allocate(*request())


def specialized():
    # Once this is warm, newer interpreters put a frame of their own under `__init__`.
    for turn in range(200):
        Layer(turn == 199)


def recurse(depth):
    return recurse(depth - 1) if depth else allocate(*request())


def on_thread():
    cuda.use(0)
    # The main thread takes the GIL while this one is in the driver.
    sorted([0], key=lambda _: allocate(*request()))


def spin(thread):
    while thread.is_alive():
        time.sleep(0)


def far_into_a_long_function():
    padding = "    x = [\n" + "        len(str(0)),\n" * 3000 + "    ]\n" + "\n" * 400
    exec(compile(f"def long():\n{padding}    allocate(*request())\nlong()", "lång.py", "exec"))


def short_lived_code():
    """Each function is freed before the next is made, so they share one address."""
    for number in range(30):
        source = "\n" * number + f"def made_{number:02}(): allocate(*request())\nmade_{number:02}()"
        exec(compile(source, f"made_{number:02}.py", "exec"), globals(), {})


allocate(*request())
list(delegating())
asyncio.run(awaiting())
𠀀()
Layer(False)(25)
specialized()
recurse(100)
far_into_a_long_function()
short_lived_code()
thread = threading.Thread(target=on_thread)
thread.start()
spin(thread)
report(stacks=expected)

if os.fork() == 0:
    expected.clear()
    cuda.use(0)
    层()
    report(stacks=expected)
    os._exit(0)
os.wait()
