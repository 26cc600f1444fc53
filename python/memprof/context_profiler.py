"""The global profiler, and the decorator and context manager that use it."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast, overload

from . import _devices
from .profiler import GPUMemoryProfiler
from .records import ProfileResult

_Function = TypeVar("_Function", bound=Callable[..., Any])
_profiler: GPUMemoryProfiler | None = None


def get_global_profiler(device: object = None) -> GPUMemoryProfiler:
    global _profiler
    _profiler = _profiler or GPUMemoryProfiler(device)
    if _devices.parse(device) not in (None, _profiler.device):
        message = f"the global profiler measures {_profiler.device}, not {device}. Pass profiler="
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _profiler


def set_global_profiler(profiler: GPUMemoryProfiler | None) -> None:
    global _profiler
    _profiler = profiler


@overload
def profile_function(func: _Function) -> _Function: ...
@overload
def profile_function(
    *, name: str | None = None, device: object = None, profiler: GPUMemoryProfiler | None = None
) -> Callable[[_Function], _Function]: ...
def profile_function(
    func: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    device: object = None,
    profiler: GPUMemoryProfiler | None = None,
) -> Any:
    """Decorates `func` to profile each call. The function still returns its own value."""
    if func is None:
        return functools.partial(profile_function, name=name, device=device, profiler=profiler)
    return wrap(func, name, lambda name: profile_context(name, device, profiler))


def wrap(
    func: _Function,
    name: str | None,
    context: Callable[[str], contextlib.AbstractContextManager[object]],
) -> _Function:
    @functools.wraps(func, updated=())
    def profiled(*args: Any, **kwargs: Any) -> Any:
        with context(name or str(getattr(func, "__name__", func))):
            return func(*args, **kwargs)

    return cast(_Function, profiled)


@contextlib.contextmanager
def profile_context(
    name: str = "context", device: object = None, profiler: GPUMemoryProfiler | None = None
) -> Iterator[GPUMemoryProfiler]:
    profiler = profiler or get_global_profiler(device)
    with profiler.profile_context(name):
        yield profiler


def start_monitoring(interval: float = 0.1, device: object = None) -> None:
    get_global_profiler(device).start_monitoring(interval)


def stop_monitoring() -> None:
    if _profiler:
        _profiler.stop_monitoring()


def get_summary() -> dict[str, Any]:
    return get_global_profiler().get_summary()


def clear_results() -> None:
    if _profiler:
        _profiler.clear_results()


def get_profile_results(limit: int | None = None) -> list[ProfileResult]:
    return _profiler.results[-(limit or 0) :] if _profiler else []
