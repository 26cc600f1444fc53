"""Sizes as the command line takes and prints them."""

from __future__ import annotations

import re

_PREFIXES = "KMGT"


def parse(value: object) -> int:
    """Takes a number of bytes, or text in which a GiB is 2**30 bytes and a GB 10**9."""
    if isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < 2**64:
        return int(value)
    match = re.fullmatch(rf"(\d+\.?\d*|\.\d+) *(?:([{_PREFIXES}])(I?))?B?", str(value).upper())
    if not match:
        raise ValueError(f"{value!r} is not a size. Give bytes, or text such as '500 MiB'")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1]}iB" if power else f"{size} B"
