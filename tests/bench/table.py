"""The benchmarks' output: each measurement beside its target."""

import math
import statistics


def heading(text):
    print(f"\n{text}", flush=True)


def row(name, value, target="", holds=None):
    verdict = "" if holds is None else "holds" if holds else "MISSED"
    print(f"  {name:42} {value:28} {verdict:7}{target}".rstrip(), flush=True)


def interval(values):
    """Returns a distribution-free 95% confidence interval for the median."""
    ranked, count = sorted(values), len(values)
    probabilities = [math.comb(count, below) / 2**count for below in range(count)]
    outside = sum(sum(probabilities[: rank + 1]) <= 0.025 for rank in range(1, count))
    return ranked[outside], ranked[-1 - outside]


def spread(values, digits=2):
    low, high = interval(values)
    return f"{statistics.median(values):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
