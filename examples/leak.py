#!/usr/bin/env python3
"""A pretend training job that leaks a little GPU memory at every step.

It needs only the NVIDIA driver, runs for about two seconds and peaks under 1 GiB.
"""

import ctypes
import sys
import time
from ctypes import POINTER, c_size_t, c_uint64, c_void_p

MIB = 1024 * 1024
LAYERS = 4
STEPS = 60
SECONDS_PER_PASS = 0.016

Buffer = c_uint64


def check(status: int) -> None:
    if status != 0:
        sys.exit(f"leak.py: the NVIDIA driver returned error {status}")


try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError as error:
    sys.exit(f"leak.py: cannot load the NVIDIA driver: {error}")
allocate, free = driver.cuMemAlloc_v2, driver.cuMemFree_v2
allocate.argtypes = [POINTER(Buffer), c_size_t]


def use_first_gpu() -> None:
    context = c_void_p()
    check(driver.cuInit(0))
    check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    check(driver.cuCtxSetCurrent(context))


def load_weights() -> list[Buffer]:
    weights = [Buffer() for _ in range(LAYERS)]
    for layer in weights:
        check(allocate(layer, 48 * MIB))
    return weights


def forward() -> list[Buffer]:
    activations = [Buffer() for _ in range(LAYERS)]
    for activation in activations:
        check(allocate(activation, 24 * MIB))
    time.sleep(SECONDS_PER_PASS)
    return activations


def backward(activations: list[Buffer]) -> None:
    gradients = Buffer()
    check(allocate(gradients, 64 * MIB))
    time.sleep(SECONDS_PER_PASS)
    for buffer in [*activations, gradients]:
        check(free(buffer))


def record_loss(history: list[Buffer]) -> None:
    history.append(Buffer())
    check(allocate(history[-1], 2 * MIB))  # The leak.


def main() -> None:
    use_first_gpu()
    weights = load_weights()
    history: list[Buffer] = []
    for step in range(1, STEPS + 1):
        activations = forward()
        record_loss(history)
        backward(activations)
        if step % 20 == 0:
            print(f"step {step}/{STEPS}", flush=True)
    for layer in weights:
        check(free(layer))


if __name__ == "__main__":
    main()
