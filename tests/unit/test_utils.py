"""Byte formatting and system information."""

import pytest

from fakes import FakeMemprof
from memprof import convert_bytes, format_bytes, get_gpu_info, get_system_info

DEVICES = [
    {"device": "gpu:0", "name": "A100", "total_bytes": 4000},
    {"device": "gpu:1", "name": "H100", "total_bytes": 8000},
    {"device": "cpu", "name": "host", "total_bytes": 64_000},
]


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (0.5, "0.50 B"),
        (1023, "1023.00 B"),
        (1024, "1.00 KB"),
        (-1536, "-1.50 KB"),
        (5 << 30, "5.00 GB"),
        (1 << 60, "1024.00 PB"),
    ],
)
def test_sizes_are_formatted_in_powers_of_1024(size: float, text: str) -> None:
    assert format_bytes(size) == text


def test_the_precision_is_the_number_of_decimals() -> None:
    assert format_bytes(1300, precision=1) == "1.3 KB"


def test_units_convert_in_either_direction_and_case() -> None:
    assert (convert_bytes(3, "gb", "KB"), convert_bytes(512, "B", "kb")) == (3_145_728, 0.5)
    with pytest.raises(ValueError, match="the units are B, KB"):
        convert_bytes(1, "GiB", "B")


@pytest.mark.parametrize(("first", "gpus"), [(0, 2), (2, 0)])
def test_the_host_is_not_counted_as_a_gpu(fake: FakeMemprof, first: int, gpus: int) -> None:
    fake.respond("info", {"devices": DEVICES[first:]})
    info = get_system_info()

    assert (info["cuda_device_count"], info["cuda_available"]) == (gpus, gpus > 0)


def test_gpu_info_maps_a_cuda_ordinal_to_the_nodes_gpu(fake: FakeMemprof) -> None:
    fake.respond("info", {"devices": DEVICES})
    fake.set_node(gpus=1, first_gpu=1)
    fake.set_memory("cuda:0", allocated=100, reserved=200, used=500)

    assert get_gpu_info() == {
        "device_id": 0,
        "device_name": "H100",
        "total_memory": 8000,
        "allocated_memory": 100,
        "reserved_memory": 200,
    }


def test_gpu_info_without_a_gpu_is_an_error_entry(fake: FakeMemprof) -> None:
    fake.respond("info", {"devices": DEVICES[2:]})
    fake.set_node(gpus=0)

    assert get_gpu_info() == {"error": "there is no such GPU here"}
