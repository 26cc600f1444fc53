"""The global profiler, and the decorator and context manager that use it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from memprof.context_profiler import wrap

from .profiler import TFMemoryProfiler

_profiler: TFMemoryProfiler | None = None


def get_global_profiler() -> TFMemoryProfiler:
    global _profiler
    _profiler = _profiler or TFMemoryProfiler()
    return _profiler


def set_global_profiler(profiler: TFMemoryProfiler | None) -> None:
    global _profiler
    _profiler = profiler


def profile_context(
    name: str = "context", profiler: TFMemoryProfiler | None = None
) -> contextlib.AbstractContextManager[None]:
    return (profiler or get_global_profiler()).profile_context(name)


def profile_function(
    func: Callable[..., Any] | None = None,
    *,
    profiler: TFMemoryProfiler | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    if func is None:
        return functools.partial(profile_function, profiler=profiler, name=name)
    return wrap(func, name, lambda name: profile_context(name, profiler))
