"""The benchmarks' output: each figure beside its target."""

import statistics


def heading(text):
    print(f"\n{text}", flush=True)


def row(name, figure, target="", holds=None):
    verdict = "" if holds is None else "holds" if holds else "MISSED"
    print(f"  {name:42} {figure:28} {verdict:7}{target}".rstrip(), flush=True)


def spread(values, form="{:.2f}"):
    """The median, and the middle half."""
    low, middle, high = map(form.format, statistics.quantiles(values, n=4))
    return f"{middle} ({low} to {high})"
