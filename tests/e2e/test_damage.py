"""Every command reads past a damaged part of a recording, and says what is missing."""

import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from support import MIB, TESTS

WARNING = "The recording is damaged"


def flip(path, offset):
    contents = bytearray(path.read_bytes())
    contents[offset] ^= 1
    path.write_bytes(contents)


def flip_in_chunk(path, order):
    """Damages the first chunk in that SQL order, and returns its number of events."""
    with closing(sqlite3.connect(path)) as database:
        query = f"SELECT events, data FROM chunks ORDER BY {order}"
        events, data = database.execute(query).fetchone()
    flip(path, path.read_bytes().rindex(data[20:60]))
    return events


def fixture(lab, version=2):
    """A PyTorch job that ends in an OOM."""
    source = TESTS.parent / f"memprof/tests/format-{version}.memprof"
    return shutil.copyfile(source, lab.recording)


def test_a_killed_recording_is_whole_until_a_bit_flips_and_then_keeps_its_later_events(lab):
    job = lab.start_paused(
        *lab.python("""
            cuda = Cuda()
            for _ in range(3):
                cuda.allocate(64 * MIB)
                pause()
            """)
    )
    tracker = lab.track("--pid", job.pid)
    used = lab.dump("--pid", job.pid).device()["used_bytes"]
    for step in range(3):
        if step:
            job.resume()
            job.wait_for_pause()
        lab.wait_for_sample(used + step * 64 * MIB)
    tracker.finish(signal.SIGKILL)
    intact = lab.analyze()
    assert not intact.summary["recordings"][0]["closed"] and intact.summary["lost_events"] == 0
    assert WARNING not in lab.memprof("analyze", lab.recording).stdout

    missing = flip_in_chunk(lab.recording, "position")
    damaged = lab.analyze()
    assert damaged.summary["lost_events"] == missing
    assert damaged.device()["used_bytes"] == used + 128 * MIB
    assert WARNING in lab.memprof("analyze", lab.recording).stdout


@pytest.mark.parametrize("version", [1, 2])
def test_the_oom_survives_damage_before_it(lab, version):
    missing = flip_in_chunk(fixture(lab, version), "position")
    summary = lab.analyze().summary
    assert summary["lost_events"] == missing
    assert "out_of_memory" in [finding["kind"] for finding in summary["findings"]]


@pytest.mark.parametrize(
    ("command", "output"), [("export", "a.parquet"), ("export", "a.pftrace"), ("plot", "a.svg")]
)
def test_a_command_that_writes_a_file_warns_once(lab, command, output):
    missing = flip_in_chunk(fixture(lab), "position")
    warnings = lab.memprof(command, lab.recording, "-o", output).stderr
    assert warnings.count(WARNING) == 1 and (lab.dir / output).stat().st_size
    assert f"{lab.recording}: {WARNING}: {missing:,} events are missing between" in warnings


@pytest.mark.parametrize(("offset", "code"), [(0, 1), (63, 0), (70, 0)])
def test_a_directory_does_not_hide_a_recording_with_a_damaged_header(lab, offset, code):
    directory = lab.dir / "recordings"
    directory.mkdir()
    for name in ["intact", "broken"]:
        shutil.copyfile(fixture(lab), directory / name)
    flip(directory / "broken", offset)
    message = lab.memprof("analyze", directory, code=code).stderr
    assert "broken" in message and "is damaged" in message and "copy the original" in message
