"""Device names, and the choice of a default device."""

from __future__ import annotations

import pytest

from fakes import FakeCuda
from memprof import _devices


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (0, "cuda:0"),
        ("cuda:3", "cuda:3"),
        ("/GPU:1", "cuda:1"),
        ("/device:GPU:12", "cuda:12"),
        ("cpu", "cpu"),
        ("/CPU:0", "cpu"),
        ("cuda", None),
        (None, None),
    ],
)
def test_pytorch_and_tensorflow_names_are_parsed(device: object, name: str | None) -> None:
    assert _devices.parse(device) == name


@pytest.mark.parametrize("device", [-1, 100, "", "mps", "cuda:", "cuda:0,1", "cpu:1", 1.5])
def test_a_bad_name_is_rejected_with_examples(device: object) -> None:
    with pytest.raises(ValueError, match=r"is not a device\. Give 0, 'cuda:0'"):
        _devices.parse(device)


@pytest.mark.parametrize(
    ("requested", "in_use", "has_gpus", "chosen"),
    [
        (None, ["cpu", "cuda:2"], True, "cuda:2"),
        (None, ["cpu"], True, "cuda:0"),
        (None, ["cpu"], False, "cpu"),
        ("cuda:0", ["cpu"], False, "cpu"),
        ("cuda:1", ["cpu"], False, "cuda:1"),
        ("cuda:1", ["cuda:2"], True, "cuda:1"),
        ("cpu", ["cuda:2"], True, "cpu"),
    ],
)
def test_the_default_is_the_gpu_in_use_or_else_the_host(
    requested: str | None, in_use: list[str], has_gpus: bool, chosen: str
) -> None:
    assert _devices.choose(requested, in_use, has_gpus) == chosen


@pytest.mark.parametrize(("visible", "chosen"), [("", "cpu"), ("-1", "cpu"), ("1", "cuda:0")])
def test_hiding_every_gpu_selects_the_host(
    monkeypatch: pytest.MonkeyPatch, visible: str, chosen: str
) -> None:
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert _devices.choose(None, ["cpu"], has_gpus=True) == chosen


@pytest.mark.parametrize(("initialized", "chosen"), [(True, "cuda:1"), (False, "cuda:0")])
def test_pytorchs_current_device_decides_between_gpus_once_cuda_is_initialized(
    cuda: FakeCuda, initialized: bool, chosen: str
) -> None:
    cuda.current, cuda.initialized = 1, initialized

    assert _devices.choose(None, ["cuda:0", "cuda:1"], has_gpus=True) == chosen
