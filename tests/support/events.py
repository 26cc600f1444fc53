"""Lists each allocation of a recording with its stack, using the `allocations` example."""

import json

from . import EXAMPLES


def allocations(lab):
    listing = lab.call(EXAMPLES / "allocations", lab.recording).stdout
    return [json.loads(line) for line in listing.splitlines()]


def python_frames(stack):
    return [[f["file"], f["function"], f["line"]] for f in stack if f["library"] is None]


def line_of(path, marker):
    lines = path.read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(marker)]
    return number
