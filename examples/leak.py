#!/usr/bin/env python3
"""A pretend training job that leaks a little GPU memory at every step.

It needs only the NVIDIA driver, runs for about two seconds and peaks under 1 GiB.
"""

import ctypes
import sys
import time

MIB = 1024 * 1024
LAYERS = 4
STEPS = 60
SECONDS_PER_PASS = 0.016


class Gpu:
    """The first GPU, through the CUDA driver API."""

    def __init__(self) -> None:
        try:
            self.driver = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            sys.exit(f"leak.py: cannot load the NVIDIA driver: {error}")
        device = ctypes.c_int()
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(device), 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)

    def call(self, function: str, *arguments: object) -> None:
        """Call the driver, and exit with its explanation if the call fails."""
        status = self.driver[function](*arguments)
        if status != 0:
            text = ctypes.c_char_p()
            self.driver.cuGetErrorString(status, ctypes.byref(text))
            reason = text.value.decode() if text.value else "unknown error"
            sys.exit(f"leak.py: {function} failed: {reason} (CUDA error {status})")

    def allocate(self, size: int) -> int:
        pointer = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
        return pointer.value

    def free(self, pointer: int) -> None:
        self.call("cuMemFree_v2", ctypes.c_uint64(pointer))


def load_weights(gpu: Gpu) -> list[int]:
    return [gpu.allocate(48 * MIB) for _ in range(LAYERS)]


def forward(gpu: Gpu) -> list[int]:
    activations = [gpu.allocate(24 * MIB) for _ in range(LAYERS)]
    time.sleep(SECONDS_PER_PASS)
    return activations


def backward(gpu: Gpu, activations: list[int]) -> None:
    gradients = gpu.allocate(64 * MIB)
    time.sleep(SECONDS_PER_PASS)
    for activation in activations:
        gpu.free(activation)
    gpu.free(gradients)


def record_loss(gpu: Gpu, history: list[int]) -> None:
    history.append(gpu.allocate(2 * MIB))  # The leak: nothing ever frees this buffer.


def main() -> None:
    gpu = Gpu()
    weights = load_weights(gpu)
    history: list[int] = []
    for step in range(1, STEPS + 1):
        activations = forward(gpu)
        record_loss(gpu, history)
        backward(gpu, activations)
        if step % 20 == 0:
            print(f"step {step}/{STEPS}", flush=True)
    for layer in weights:
        gpu.free(layer)


if __name__ == "__main__":
    main()
